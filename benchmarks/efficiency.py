"""Each level's share of the matrix-multiply peak, and the gain over a stock loop. Prints JSON.

python benchmarks/efficiency.py IMAGENETTE

The stock loop decodes with a DataLoader at every step, and leaves everything else as torch has it.
Steps are in float32. On a CPU that has bfloat16 they are also timed in that.
"""

import json
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import coarsefine as cf
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runtime.devices import has_bfloat16

BATCH, STEPS, ROUNDS = 32, 20, 3
torch.set_num_threads(1)
files = sorted(Path(sys.argv[1]).glob("train/*/*"))
classes = sorted({file.parent for file in files})


class Photos(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return len(files)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        x = torch.tensor(np.array(Image.open(files[row]).convert("RGB"))).permute(2, 0, 1) / 255
        return x.flip(-1) if torch.rand(()) < 0.5 else x, classes.index(files[row].parent)


def stock_step() -> float:
    optimizer = torch.optim.AdamW((model := work.model(0)).parameters())
    for step, (x, y) in enumerate(islice(DataLoader(Photos(), BATCH, True), STEPS + 2)):
        if step == 1:
            start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (STEPS + 1)


def peak() -> float:
    matrix, best = torch.randn(1024, 1024), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * 1024**3 / best


def operations(edge: int) -> int:
    with FlopCounterMode(display=False) as counter:
        work.model(0)(torch.zeros(BATCH, 3, edge, edge)).sum().backward()
    return counter.get_total_flops()


def our_steps(**settings: bool) -> dict[int, float]:
    config = TrainConfig.of(
        work.recipe,
        method=cf.Progressive([4, 8 / 3, 2, 8 / 5, 4 / 3]),
        steps=6 * STEPS,
        evaluations=1,
        tuning=replace(tuning, **settings),
        progress=False,
    )
    with RunOutput(config) as output:
        run = train_model(work.model(0), data, config, output)
    stages = run.summary["stages"]
    compiling.append(run.summary["phases"].get("compiling", 0))
    return {s["grid"][0]: (s["seconds"] - s["resampling_seconds"]) / s["steps"] for s in stages}


tuning, compiling = cf.Tuning(layout="channels-last", compile=False, mixed_precision=False), []
recipe = Recipe(batch_size=BATCH, optimizer="adamw", tuning=tuning)
work = assemble(Path(sys.argv[1]), ModelOptions(), recipe, ReadOptions()).workload
data = replace(work.data, train=tuple(part[::10] for part in work.data.train), val=None)
stock = median(stock_step() for _ in range(ROUNDS))  # First, since a run tunes the allocator.
ways = {"step": {}, "compiled": {"compile": True}}
if has_bfloat16(torch.device("cpu")):
    ways["bfloat16"] = {"mixed_precision": True}
rounds = [(peak(), {way: our_steps(**ways[way]) for way in ways}) for _ in range(ROUNDS)]
best, levels = max(top for top, _ in rounds), {}
for edge in rounds[0][1]["step"]:
    level = {f"{way}_seconds": median(steps[way][edge] for _, steps in rounds) for way in ways}
    levels[edge] = level | {"share_of_peak": operations(edge) / level["step_seconds"] / best}
found = {"peak_gflops": best / 1e9, "levels": levels, "first_compiling_seconds": compiling[1]}
gain = stock / levels[max(levels)]["step_seconds"]
print(json.dumps(found | {"stock_step_seconds": stock, "gain_over_stock": gain}, indent=2))
