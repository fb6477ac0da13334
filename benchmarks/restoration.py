"""The four comparisons of each restoration benchmark, as Markdown tables.

python benchmarks/restoration.py runs/{denoise,deblur,inpaint,super-resolve}
"""

import json
import sys
from pathlib import Path

from coarsefine.comparison.speedup import median, time_to_reach

TOLERANCE = 0.1
SIGNS = {"measured": "", "at least": "≥ ", "at most": "≤ "}
ROWS = [
    ("full-multiscale", "summed", "seconds"),
    ("full-multiscale", "summed", "work_units"),
    ("mge", "plain", "seconds"),
    ("windows", "plain", "seconds"),
    ("windows", "crops", "seconds"),
]


def speedup(data: dict, method: str, baseline: str, cost: str, tolerance: float) -> str:
    """The baseline's cost to end `tolerance` dB above the method, over the method's cost."""
    ratios = []
    for seed in data["arms"][method]["budgets"][0]["seeds"]:
        trials = [t for t in data["trials"] if t["seed"] == seed and t["metrics"]]
        [ours] = [t for t in trials if t["arm"] == method]
        curve = [(t[cost], t["metrics"]["psnr"]) for t in trials if t["arm"] == baseline]
        ratios.append(time_to_reach(curve, ours["metrics"]["psnr"] + tolerance).over(ours[cost]))
    value, kind = median(ratios).figure()
    ends = sorted(ratio.figure() for ratio in ratios)
    low, high = (f"{SIGNS[sign]}{end:.2f}" for end, sign in (ends[0], ends[-1]))
    return f"{SIGNS[kind]}{value:.2f}× ({low} to {high})"


def psnr(data: dict, arm: str) -> str:
    [point] = [p for p in data["arms"][arm]["budgets"] if p["budget"] == data["seconds"]]
    return f"{point['median']:.2f} ({min(point['values']):.2f} to {max(point['values']):.2f})"


def table(corner: str, rows: dict[str, list[str]]) -> None:
    print(f"| {corner} |", " | ".join(tasks), "|\n" + "| --- " * (len(tasks) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")
    print()


tasks = {Path(run).name: json.loads(Path(run, "compare.json").read_text()) for run in sys.argv[1:]}
arms = next(iter(tasks.values()))["arms"]
table("PSNR", {arm: [psnr(data, arm) for data in tasks.values()] for arm in arms})
for tolerance in (0, TOLERANCE):
    cells = {
        "{} over {}, in {}".format(*row): [speedup(d, *row, tolerance) for d in tasks.values()]
        for row in ROWS
    }
    table(f"Within {tolerance} dB", cells)
