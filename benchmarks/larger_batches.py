"""Whether the batches that fill a GPU keep the quality: Imagenette at equal epochs."""

import math
from argparse import Namespace
from dataclasses import replace

import coarsefine as cf
from benchmarks.internals import load_workload, train
from benchmarks.run_setup import Setup

MOST_LR_FACTOR = 2.0
EPOCHS, SEEDS = 6, (0, 1)
BATCHES = {"32 throughout": [32] * 6, "filled": [128, 128, 128, 64, 32, 32]}


class WithBatches:
    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes

    def plan(self, probe) -> cf.Plan:
        return cf.Plan(
            replace(stage, batch_size=size, lr_factor=self._lr_factor(size))
            for stage, size in zip(cf.Progressive().plan(probe), self.sizes, strict=True)
        )

    def _lr_factor(self, size: int) -> float:
        return min(MOST_LR_FACTOR, math.sqrt(size / self.sizes[-1]))


def run(setup: Setup, args: Namespace) -> dict:
    work, found = load_workload(setup.dataset("imagenette128")), {name: [] for name in BATCHES}
    seeds, epochs, divisor = setup.size((SEEDS, EPOCHS, 1), tiny=(SEEDS[:1], 2, 16))
    for seed in seeds:
        for name, sizes in BATCHES.items():
            method = WithBatches([size // divisor for size in sizes])
            done = train(work, seed, method=method, epochs=epochs, tuning=cf.Tuning(threads=1))
            found[name].append(
                {"accuracy": round(done.metrics["accuracy"], 4), "steps": done.steps}
            )
    return found
