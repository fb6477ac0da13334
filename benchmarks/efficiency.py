"""Each level's share of the matrix-multiply peak, and the gain over a stock loop.

The stock loop decodes with a DataLoader at every step, and leaves everything else as torch has it.
Steps are in float32. On a CPU that has bfloat16 they are also timed in that.
"""

import time
from argparse import Namespace
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import coarsefine as cf
from benchmarks.internals import Loaded, cpu_has_bfloat16, load_workload, train, with_data
from benchmarks.run_setup import Setup

BATCH, STEPS, ROUNDS = 32, 20, 3
FACTORS = (4, 8 / 3, 2, 8 / 5, 4 / 3)
EAGER = cf.Tuning(layout="channels-last", compile=False, mixed_precision=False)


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("train/*/*"))
        self.classes = sorted({file.parent for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        file = self.files[row]
        x = torch.tensor(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1) / 255
        return x.flip(-1) if torch.rand(()) < 0.5 else x, self.classes.index(file.parent)


def stock_step(model: nn.Module, loader: DataLoader, steps: int) -> float:
    """Return the seconds of a step in a plain PyTorch loop."""
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (x, y) in enumerate(islice(loader, steps + 2)):
        if step == 1:
            start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (steps + 1)


def peak(edge: int) -> float:
    """Return the floating-point operations a second of the fastest matrix multiplication."""
    matrix, best = torch.randn(edge, edge), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * edge**3 / best


def operations(model: nn.Module, batch_size: int, edge: int) -> int:
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(batch_size, 3, edge, edge)).sum().backward()
    return counter.get_total_flops()


def our_steps(work: Loaded, tuning: cf.Tuning, steps: int) -> dict:
    """Return the seconds of a step at each edge, and those spent on compiling."""
    summary = train(work, 0, method=cf.Progressive(FACTORS), steps=6 * steps, tuning=tuning).summary
    seconds = {
        stage["grid"][0]: (stage["seconds"] - stage["resampling_seconds"]) / stage["steps"]
        for stage in summary["stages"]
    }
    return {"edges": seconds, "compiling": summary["phases"].get("compiling", 0)}


def run(setup: Setup, args: Namespace) -> dict:
    torch.set_num_threads(1)
    batch_size, steps, rounds = setup.size((BATCH, STEPS, ROUNDS), tiny=(2, 3, 1))
    folder = setup.dataset("imagenette128")
    work = load_workload(folder, batch_size=batch_size, optimizer="adamw")
    work = with_data(work, train=tuple(part[::10] for part in work.data.train), val=None)
    # The stock loop goes first, since a run tunes the allocator.
    loader = DataLoader(Photos(folder), batch_size, shuffle=True)
    stock = median(stock_step(work.model(0), loader, steps) for _ in range(rounds))

    ways = {"step": EAGER}
    if not setup.tiny:  # Compiling takes over a minute at any size.
        ways["compiled"] = replace(EAGER, compile=True)
    if cpu_has_bfloat16():
        ways["bfloat16"] = replace(EAGER, mixed_precision=True)
    best, timed = 0.0, {way: [] for way in ways}
    for _ in range(rounds):
        best = max(best, peak(setup.size(1024, tiny=128)))
        for way, tuning in ways.items():
            timed[way].append(our_steps(work, tuning, steps))

    levels = {}
    for edge in timed["step"][0]["edges"]:
        level = {f"{way}_seconds": median(t["edges"][edge] for t in timed[way]) for way in ways}
        rate = operations(work.model(0), batch_size, edge) / level["step_seconds"]
        levels[edge] = level | {"share_of_peak": rate / best}
    found = {"peak_gflops": best / 1e9, "levels": levels}
    if "compiled" in timed:
        found["first_compiling_seconds"] = timed["compiled"][0]["compiling"]
    gain = stock / levels[max(levels)]["step_seconds"]
    return found | {"stock_step_seconds": stock, "gain_over_stock": gain}
