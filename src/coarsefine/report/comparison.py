"""The table and the plot of a comparison, from its JSON."""

import math
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from coarsefine.report.formatting import number
from coarsefine.report.plots import COLOURS, GREY, png, styled
from coarsefine.report.tables import table_lines, text_table

SIGNS = {"measured": "", "at least": "at least ", "at most": "at most "}
COUNTED = ("mge", "full-multiscale")
"""The methods whose paper counts work units."""


def _times(entry: dict[str, Any]) -> str:
    return f"{SIGNS[entry['kind']]}{entry['speedup']:.1f}×"


def comparison_table(data: dict[str, Any]) -> str:
    table = text_table("Arm", "lr", "Batch", "Time", "Seeds", f"{data['metric']}: median (range)")
    for name, arm in data["arms"].items():
        for row, point in enumerate(arm["budgets"]):
            values = point["values"]
            spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
            table.add_row(
                *((name, f"{arm['lr']:.3g}", str(arm["batch_size"])) if row == 0 else ("",) * 3),
                f"{point['seconds']:.1f} s",
                str(len(values)),
                number(point["median"]) + spread,
            )
    lines = [*table_lines(table), ""]
    for entry in data["speedups"]:
        seeds = sorted(entry["seeds"], key=lambda seed: seed["speedup"])
        spread = f" (seeds: {_times(seeds[0])} to {_times(seeds[-1])})" if len(seeds) > 1 else ""
        if data["arms"][entry["method"]]["method"]["name"] in COUNTED and "in_work_units" in entry:
            spread += f"; in work units {_times(entry['in_work_units'])}"
        lines.append(f"Speed-up of {entry['method']} over {entry['over']}: {_times(entry)}{spread}")
    return "\n".join([*lines, *(f"Note: {note}" for note in data["notes"])]) + "\n"


def comparison_plot(data: dict[str, Any]) -> bytes:
    """Quality against time: a dot for each complete run, and an arrow for each speed-up."""
    with styled():
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="training time (s, log scale)", ylabel=data["metric"])
        colours, baseline = cycle(COLOURS), data["speedups"][0]["over"]
        gains = {entry["method"]: entry for entry in data["speedups"] if entry["over"] == baseline}
        for name, arm in data["arms"].items():
            colour, points = GREY if name == baseline else next(colours), arm["budgets"]
            times, medians = ([point[key] for point in points] for key in ("seconds", "median"))
            label = f"{name}: {_times(gains[name])}" if name in gains else name
            axes.plot(times, medians, "o-", color=colour, label=label)
            for point in points:
                seeds = [point["seconds"]] * len(point["values"])
                axes.plot(seeds, point["values"], ".", color=colour, alpha=0.4)
            if name in gains and math.isfinite(medians[0]):
                tail, tip = ((times[0] * n, medians[0]) for n in (1, gains[name]["speedup"]))
                arrow = {"arrowstyle": "->", "color": colour, "linestyle": ":"}
                axes.annotate("", tip, tail, arrowprops=arrow)
        budgets = sorted({p["budget"] for arm in data["arms"].values() for p in arm["budgets"]})
        axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.margins(y=0.1)
        figure.legend(loc="outside upper center", ncols=min(4, len(data["arms"])))
        return png(figure)
