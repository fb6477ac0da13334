"""The defaults against hand-set patches on each grid, at equal time, on images of over 1,000 px.

No rule of the planner was made on these data sets. The runs need the machine to themselves.
"""

from argparse import Namespace
from pathlib import Path

import coarsefine as cf
from benchmarks import internals
from benchmarks.run_setup import SEEDS, Setup
from benchmarks.scoreboard.runs import grid_text, one_core
from benchmarks.scoreboard.workloads import TINY_SECONDS

METRICS = {"vessels": "dice", "weeds": "mean_iou"}
FACTORS = (2, 4, 8)
SECONDS = 30
BY_HAND = {"method": "plain", "optimizer": "muon", "patch": 48, "batch_size": 8}


def run(setup: Setup, args: Namespace) -> dict:
    return {name: race(setup.dataset(name), metric, setup) for name, metric in METRICS.items()}


def race(path: Path, metric: str, setup: Setup) -> dict:
    work, seconds = internals.load_workload(path), setup.size(SECONDS, tiny=TINY_SECONDS)
    arms = {f"1/{f}": BY_HAND | {"resolution": f} for f in setup.size(FACTORS, tiny=FACTORS[:1])}
    found = {"metric": metric}
    for name, options in {"defaults": {}, **arms}.items():
        with one_core():
            tuning = cf.Tuning(threads=1)
            trained = internals.train(work, SEEDS[0], seconds=seconds, tuning=tuning, **options)
        found[name] = round(trained.metrics[metric], 3)
        if not options:
            found["grid"] = grid_text(trained.summary["resolution"])
    return found
