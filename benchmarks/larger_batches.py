"""Whether the batches that fill a GPU keep the quality: Imagenette at equal epochs. Prints JSON.

python benchmarks/larger_batches.py IMAGENETTE
"""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import coarsefine as cf
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.methods.common.filling import MOST_LR_FACTOR
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model

EPOCHS, SEEDS = 6, (0, 1)
BATCHES = {"32 throughout": [32] * 6, "filled": [128, 128, 128, 64, 32, 32]}


class WithBatches:
    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes

    def plan(self, probe) -> cf.Plan:
        return cf.Plan(
            replace(stage, batch_size=size, lr_factor=min(MOST_LR_FACTOR, math.sqrt(size / 32)))
            for stage, size in zip(cf.Progressive().plan(probe), self.sizes, strict=True)
        )


work = assemble(Path(sys.argv[1]), ModelOptions(), Recipe(), ReadOptions()).workload
found = {name: [] for name in BATCHES}
for seed in SEEDS:
    for name, sizes in BATCHES.items():
        options = {"method": WithBatches(sizes), "epochs": EPOCHS, "seed": seed, "evaluations": 1}
        config = TrainConfig.of(work.recipe, tuning=cf.Tuning(threads=1), **options)
        with RunOutput(config) as output:
            run = train_model(work.model(seed), work.data, config, output)
        found[name].append({"accuracy": round(run.metrics["accuracy"], 4), "steps": run.steps})
print(json.dumps(found, indent=2))
