"""One rank against two, each with one thread, on simulated boxes."""

from argparse import Namespace
from functools import partial
from statistics import median

import coarsefine as cf
from benchmarks.internals import Loaded, world
from benchmarks.parallel.training import train, workload
from benchmarks.run_setup import Setup

ARMS = {
    "plain, one rank": (cf.Plain(), 1, 20),
    "plain, two ranks": (cf.Plain(), 2, 20),
    "mrmf, one rank": (cf.MRMF(), 1, 300),
    "mrmf, two ranks in turn": (cf.MRMF(concurrent=False), 2, 300),
    "mrmf, two ranks at once": (cf.MRMF(), 2, 300),
    "published, two ranks in turn": (cf.MRMF(fusion="published", concurrent=False), 2, 300),
    "published, two ranks at once": (cf.MRMF(fusion="published"), 2, 300),
}
"""Each arm's method, ranks and steps."""


def measure(work: Loaded, method: object, ranks: int, steps: int, seed: int) -> dict[str, float]:
    """Throughput counts everything on the clock but the probe, which a short run would inflate."""
    trained = partial(train, work, seed, method=method, steps=steps)
    summary = world().run_on_leader(partial(trained, threads=1)) if ranks == 1 else trained()
    phases = summary["phases"]
    seconds = summary["seconds"] - phases["probing"]
    samples = work.recipe.batch_size * steps
    return {"samples_a_second": samples / seconds, "seconds": seconds, **phases}


def run(setup: Setup, args: Namespace) -> dict:
    options = {"model": "cosmoflow", "loss": "mse", "val_fraction": setup.size(0.01, tiny=0.1)}
    options["batch_size"] = setup.size(16, tiny=4)
    work = workload(setup, "boxes.h5", mixed_precision=None, **options)
    runs = {name: [] for name in ARMS}
    for seed in setup.seeds:
        for name, (method, ranks, steps) in ARMS.items():
            runs[name].append(measure(work, method, ranks, setup.size(steps, tiny=6), seed))
    medians = {name: median(one["samples_a_second"] for one in runs[name]) for name in ARMS}
    return {"samples_a_second": medians, "runs": runs}
