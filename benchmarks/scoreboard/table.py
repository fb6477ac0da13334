"""The scoreboard's figures as data, as a table and as a plot."""

import math
from contextlib import suppress

from matplotlib.figure import Figure
from race import SEEDS, Race
from runs import MissingRunError

from coarsefine.comparison.speedup import Bounds, median
from coarsefine.report.plots import COLOURS, GREY, png, styled

GAINS = {"total_gain": "total gain", "method_gain": "method gain"}


def figures(race: Race) -> dict:
    """Return all that a workload's stored runs give. A figure needs every seed."""
    workload = race.workload
    found = {"title": workload.title, "metric": workload.metric, "target": workload.target}
    with suppress(MissingRunError):
        found["adamw_by_steps"] = race.convergence()
    for arm in workload.baselines:
        with suppress(MissingRunError):
            found[arm] = {"setting": race.best_setting(arm)._asdict(), "edges": race.edges(arm)}
            found[arm]["steps"] = _over_seeds([race.steps_to_target(arm, seed) for seed in SEEDS])
    for arm in (*workload.baselines, "product"):
        with suppress(MissingRunError):
            seconds = _over_seeds([race.seconds_to_target(arm, seed) for seed in SEEDS])
            found.setdefault(arm, {})["seconds"] = seconds
    same = "same-optimizer" if workload.optimizer == "muon" else "adamw"
    for gain, baseline in {"total_gain": "adamw", "method_gain": same, "peer_gain": "timm"}.items():
        if baseline in workload.baselines:
            with suppress(MissingRunError):
                found[gain] = _over_seeds([race.gain(baseline, seed) for seed in SEEDS])
    return found


def markdown(found: dict) -> str:
    lines = [
        "| Workload | Target | AdamW | coarsefine | Total gain | Method gain |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for row in _measured(found):
        times = [_text(row[arm]["seconds"]["median"], ".0f") + " s" for arm in ("adamw", "product")]
        gains = [_with_range(row[gain]) for gain in GAINS]
        cells = row["title"], f"{row['metric']} {row['target']:g}", *times, *gains
        lines.append(f"| {' | '.join(cells)} |")
    if missing := [name for name, row in found.items() if row not in _measured(found)]:
        lines.append(f"\nNot yet measured: {', '.join(missing)}.")
    for name, row in found.items():
        if "peer_gain" in row:
            seconds = _text(row["timm"]["seconds"]["median"], ".0f")
            lines.append(f"\n{name}: {_with_range(row['peer_gain'])} over timm's {seconds} s.")
        for arm in ("adamw", "same-optimizer", "timm"):
            for edge in row.get(arm, {}).get("edges", []):
                lines.append(f"{name}: {arm} did best at the {edge} tried. Add a try beyond it.")
    return "\n".join(lines)


def plot(found: dict) -> bytes:
    rows = _measured(found)
    with styled():
        figure = Figure(figsize=(7.5, 1.2 + 0.7 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for (gain, label), offset, colour in zip(GAINS.items(), (-0.2, 0.2), COLOURS, strict=False):
            places = [number + offset for number in range(len(rows))]
            medians = [row[gain]["median"][0] for row in rows]
            axes.barh(places, medians, 0.36, color=colour, alpha=0.6, label=label)
            for place, row in zip(places, rows, strict=True):
                seeds = [value for value, _ in row[gain]["seeds"] if math.isfinite(value)]
                axes.plot(seeds, [place] * len(seeds), ".", color="black")
                text, at = _text(row[gain]["median"], ".1f") + "×", (max(1, *seeds), place)
                axes.annotate(text, at, (6, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.axvline(1, color=GREY, linestyle=":")
        axes.set_xlabel("speed-up to the target; a dot for each seed")
        figure.legend(loc="outside upper center", ncols=2)
        return png(figure)


def _measured(found: dict) -> list[dict]:
    return [row for row in found.values() if GAINS.keys() <= row.keys()]


def _over_seeds(values: list[Bounds]) -> dict:
    return {"median": median(values).figure(), "seeds": [value.figure() for value in values]}


def _text(figure: tuple[float, str], style: str) -> str:
    value, kind = figure
    if not math.isfinite(value):
        return "unknown"
    return f"{value:{style}}" if kind == "measured" else f"{kind} {value:{style}}"


def _with_range(gain: dict) -> str:
    least, most = (_text(pick(gain["seeds"]), ".1f") for pick in (min, max))
    return f"**{_text(gain['median'], '.1f')}×** ({least} to {most})"
