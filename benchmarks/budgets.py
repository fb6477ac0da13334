"""The quality of the defaults as their budget grows 30-fold, beside the best at full resolution.

The figures come from the scoreboard's stored runs. With --data it first makes those that are
missing, with one seed.
"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from benchmarks.records import MissingRunError, markdown_table
from benchmarks.run_setup import SEEDS, Setup
from benchmarks.scoreboard.runs import Job, Runs
from benchmarks.scoreboard.workloads import TINY_SECONDS, WORKLOADS

SHORTEST_SECONDS = {"atrium": 15, "camvid": 15, "darcy-flow": 5}
MULTIPLES = (1, 3, 10, 30)
FLAG = "budgets"
"""It keeps these runs apart from those that the scoreboard's ratios rest on."""


def add_arguments(parser: ArgumentParser) -> None:
    names = list(SHORTEST_SECONDS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)


def run(setup: Setup, args: Namespace) -> dict:
    return {name: figures(name, setup) for name in args.workloads}


def figures(name: str, setup: Setup) -> dict:
    workload = WORKLOADS[name]
    runs = Runs(name, workload, setup, ["seconds"] if setup.data else [])
    shortest, curve = setup.size(SHORTEST_SECONDS[name], tiny=TINY_SECONDS), []
    for multiple in setup.size(MULTIPLES, tiny=MULTIPLES[:2]):
        job = Job("product", SEEDS[0], flags=FLAG, seconds=shortest * multiple)
        with suppress(MissingRunError):
            result = runs.result(job)
            curve.append({"seconds": job.seconds, "quality": result.quality, "grid": result.grid})
    stored = runs.stored().items()
    full = [result.quality for job, result in stored if job.steps and result.grid == "full"]
    best = (min if workload.metric == "mse" else max)(full, default=None)
    return {"title": workload.title, "metric": workload.metric, "curve": curve, "best_full": best}


def markdown(found: dict) -> str:
    rows = []
    for one in found.values():
        cells = ["{quality:.3g} in {seconds:g} s ({grid})".format(**run) for run in one["curve"]]
        best = "not run" if one["best_full"] is None else f"{one['best_full']:.3g}"
        cells += ["not run"] * (len(MULTIPLES) - len(cells))
        rows.append([f"{one['title']}, {one['metric']}", *cells, best])
    budgets = [f"{multiple}× the budget" for multiple in MULTIPLES]
    return markdown_table(["Workload", *budgets, "The best at full resolution"], rows)
