"""The scoreboard's figures as data, as a table and as a plot."""

import math
from contextlib import suppress
from dataclasses import astuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.internals import COLOURS, GREY, Bounds, median, png, styled
from benchmarks.records import MissingRunError, markdown_table, spread
from benchmarks.scoreboard.race import Race

GAINS = {
    "total_gain": "total gain",
    "method_gain": "method gain",
    "expert_gain": "against an expert",
}


def figures(race: Race) -> dict:
    """Return all that a workload's stored runs give. A figure needs every seed."""
    workload, seeds = race.workload, race.seeds
    found = {"title": workload.title, "metric": workload.metric, "target": workload.target}
    with suppress(MissingRunError):
        found["convergence"] = race.convergence()
    for arm in workload.baselines:
        with suppress(MissingRunError):
            found[arm] = {"setting": race.best_setting(arm)._asdict(), "edges": race.edges(arm)}
            found[arm]["steps"] = over_seeds([race.steps_to_target(arm, seed) for seed in seeds])
    for arm in (*workload.baselines, "product"):
        with suppress(MissingRunError):
            seconds = over_seeds([race.seconds_to_target(arm, seed) for seed in seeds])
            found.setdefault(arm, {})["seconds"] = seconds
        if workload.is_noisy:
            with suppress(MissingRunError):
                losses = spread([race.loss_at_equal_time(arm, seed) for seed in seeds])
                found.setdefault("losses", {})[arm] = losses
    same = "same-optimizer" if workload.optimizer == "muon" else "adamw"
    for gain, baseline in {"total_gain": "adamw", "method_gain": same, "peer_gain": "timm"}.items():
        if baseline in workload.baselines:
            with suppress(MissingRunError):
                found[gain] = over_seeds([race.gain(baseline, seed) for seed in seeds])
    if "method_gain" in found:
        found["method_baseline"], found["grids"] = same, race.final_grids()
        found["commits"] = race.commits()
    if "method_gain" in found and "expert" in workload.baselines:
        with suppress(MissingRunError):
            found["expert_gain"] = over_seeds(
                [_over_best(race, [same, "expert"], s) for s in seeds]
            )
    return found


def _over_best(race: Race, baselines: list[str], seed: int) -> Bounds:
    """Return the gain over whichever of the baselines is fastest."""
    gains = [race.gain(baseline, seed) for baseline in baselines]
    return Bounds(min(gain.low for gain in gains), min(gain.high for gain in gains))


def markdown(found: dict) -> str:
    rows = []
    for row in _measured(found):
        arms = row["method_baseline"], "product"
        times = [bounds_text(row[arm]["seconds"]["median"], 0) + " s" for arm in arms]
        gains = [with_seeds(row[gain]) if gain in row else "not measured" for gain in GAINS]
        target, grids = f"{row['metric']} {row['target']:g}", "; ".join(row["grids"])
        rows.append([row["title"], target, *times, grids, *gains, ", ".join(row["commits"])])
    header = ["Workload", "Target", "Full resolution", "coarsefine", "Its last grid"]
    header += [label.capitalize() for label in GAINS.values()]
    lines = [markdown_table([*header, "Commit"], rows), ""]
    for gain, label in GAINS.items():
        if medians := [row[gain]["median"] for row in _measured(found) if gain in row]:
            mean = bounds_text(geometric_mean(medians), 1)
            lines.append(f"Geometric mean, {label}, over {len(medians)} rows: {mean}×")
    missing = [n for n, row in found.items() if "method_gain" not in row and "losses" not in row]
    if missing:
        lines.append(f"\nNot yet measured: {', '.join(missing)}.")
    for name, row in found.items():
        for arm, losses in row.get("losses", {}).items():
            text = "{median:.3f} ({least:.3f} to {most:.3f})".format(**losses)
            lines.append(f"\n{name}: at equal time, {arm} has a held-out loss of {text}.")
        if "peer_gain" in row:
            seconds = bounds_text(row["timm"]["seconds"]["median"], 0)
            lines.append(f"\n{name}: {with_seeds(row['peer_gain'])} over timm's {seconds} s.")
        for arm in ("adamw", "same-optimizer", "expert", "timm"):
            for edge in row.get(arm, {}).get("edges", []):
                lines.append(f"{name}: {arm} did best at the {edge} tried. Add a try beyond it.")
    return "\n".join(lines)


def plot(found: dict) -> bytes:
    rows = _measured(found)
    with styled():
        figure = Figure(figsize=(7.5, 1.2 + 0.7 * len(rows)), layout="constrained")
        axes = figure.subplots()
        bars = zip(GAINS.items(), (-0.27, 0, 0.27), COLOURS, strict=False)
        for (gain, label), offset, colour in bars:
            shown = {number + offset: row for number, row in enumerate(rows) if gain in row}
            medians = [row[gain]["median"][0] for row in shown.values()]
            axes.barh(list(shown), medians, 0.25, color=colour, alpha=0.6, label=label)
            for place, row in shown.items():
                seeds = [low for low, high in row[gain]["seeds"] if low == high]
                axes.plot(seeds, [place] * len(seeds), ".", color="black")
                text = bounds_text(row[gain]["median"], 1) + "×"
                at = max(1, row[gain]["median"][0], *seeds), place
                axes.annotate(text, at, (6, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.axvline(1, color=GREY, linestyle=":")
        axes.set_xlabel("speed-up to the target\n(a dot for each seed with more than a bound)")
        figure.legend(loc="outside upper center", ncols=3)
        return png(figure)


def geometric_mean(gains: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the bounds on the mean of gains, each of which has a lower and an upper bound."""
    low, high = (math.prod(side) ** (1 / len(gains)) for side in zip(*gains, strict=True))
    return low, high


def _measured(found: dict) -> list[dict]:
    return [row for row in found.values() if "method_gain" in row]


def over_seeds(values: list[Bounds]) -> dict:
    return {"median": astuple(median(values)), "seeds": [astuple(value) for value in values]}


def bounds_text(bounds: tuple[float, float], digits: int) -> str:
    """Return a measured value, or else its bounds, rounded outwards."""
    low, high = bounds
    if low == high:
        return f"{low:.{digits}f}"
    below, above = (
        f"{rounded(value * 10**digits) / 10**digits:.{digits}f}"
        for rounded, value in ((np.floor, low), (np.ceil, high))
    )
    if high == math.inf:
        return f"at least {below}" if low else "unknown"
    return f"between {below} and {above}" if low else f"at most {above}"


def with_seeds(gain: dict) -> str:
    seeds = ", ".join(bounds_text(seed, 1) for seed in sorted(gain["seeds"]))
    for words, sign in {"at least ": "≥", "at most ": "≤", "between ": "", " and ": "–"}.items():
        seeds = seeds.replace(words, sign)  # A cell of the table is narrow.
    return f"**{bounds_text(gain['median'], 1)}×** ({seeds})"
