"""The table and the plot of a comparison, from its JSON."""

import math
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from coarsefine.report.formatting import number
from coarsefine.report.plots import COLOURS, GREY, png, styled
from coarsefine.report.tables import table_lines

BOUND_PREFIXES = {"measured": "", "at least": "at least ", "at most": "at most "}
WORK_UNIT_METHODS = ("mge", "full-multiscale")
"""The methods whose paper counts work units."""


def _speedup_text(entry: dict[str, Any]) -> str:
    return f"{BOUND_PREFIXES[entry['kind']]}{entry['speedup']:.1f}×"


def _with_seeds(entry: dict[str, Any]) -> str:
    seeds = sorted(entry["seeds"], key=lambda seed: seed["speedup"])
    spread = f" (seeds: {_speedup_text(seeds[0])} to {_speedup_text(seeds[-1])})"
    return _speedup_text(entry) + (spread if len(seeds) > 1 else "")


def comparison_table(data: dict[str, Any]) -> str:
    """Return the text of compare.txt: each arm's quality, the speed-ups and the notes."""
    headings = "Arm", "lr", "Batch", "Time", "Seeds", f"{data['metric']}: median (range)"
    rows = []
    for name, arm in data["arms"].items():
        setting = name, f"{arm['lr']:.3g}", str(arm["batch_size"])
        for point in arm["budgets"]:
            values = point["values"]
            spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
            quality = number(point["median"]) + spread
            rows.append((*setting, f"{point['seconds']:.1f} s", str(len(values)), quality))
            setting = "", "", ""  # Only an arm's first row shows it.
    lines = [*table_lines(headings, rows), ""]
    for entry in data["speedups"]:
        line = f"Speed-up of {entry['method']} over {entry['over']}: {_with_seeds(entry)}"
        method = data["arms"][entry["method"]]["method"]["name"]
        if method in WORK_UNIT_METHODS and "in_work_units" in entry:
            line += f"; in work units {_speedup_text(entry['in_work_units'])}"
        lines.append(line)
    for name, total in data["total_gain"].items():
        levels = _speedup_text(data["method_gain"][name])
        expert = data["expert_gain"][name]
        lines.append(
            f"Total gain of {name}, over {total['over']}: {_with_seeds(total)}. "
            f"Method gain, over the same optimizer: {levels}. "
            f"Against an expert, over {expert['over']}: {_speedup_text(expert)}"
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in data["notes"])]) + "\n"


def comparison_plot(data: dict[str, Any]) -> bytes:
    """Return a PNG of quality against time, with a dot for each run and arrows for speed-ups."""
    with styled():
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="training time (s, log scale)", ylabel=data["metric"])
        colours = cycle(COLOURS)
        baseline = data["speedups"][0]["over"]
        gains = {entry["method"]: entry for entry in data["speedups"] if entry["over"] == baseline}
        for name, arm in data["arms"].items():
            colour = GREY if name == baseline else next(colours)
            points = arm["budgets"]
            times = [point["seconds"] for point in points]
            medians = [point["median"] for point in points]
            label = f"{name}: {_speedup_text(gains[name])}" if name in gains else name
            axes.plot(times, medians, "o-", color=colour, label=label)
            for point in points:
                seeds = [point["seconds"]] * len(point["values"])
                axes.plot(seeds, point["values"], ".", color=colour, alpha=0.4)
            if name in gains and math.isfinite(medians[0]):
                tail = times[0], medians[0]
                tip = times[0] * gains[name]["speedup"], medians[0]
                arrow = {"arrowstyle": "->", "color": colour, "linestyle": ":"}
                axes.annotate("", tip, tail, arrowprops=arrow)
        budgets = sorted({p["budget"] for arm in data["arms"].values() for p in arm["budgets"]})
        axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.margins(y=0.1)
        figure.legend(loc="outside upper center", ncols=min(4, len(data["arms"])))
        return png(figure)
