"""Mesh-free convolution against a Fourier layer and an ordinary convolution.

Each network trains on Darcy flow of 32×32, and is scored there and on the same flows at 64×64.
"""

from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F

import coarsefine as cf
from benchmarks.flows import Pair, flows, relative_error
from benchmarks.internals import TUNING_SEED
from benchmarks.operators import LAYERS, Operator
from benchmarks.run_setup import Setup

STEPS, BATCH, RATES = 800, 8, (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def trained(
    train: Pair, scored: dict[str, Pair], steps: int, layer: str, lr: float, seed: int
) -> dict[str, float]:
    """Train a network, and return its relative error on each of the `scored` grids."""
    torch.manual_seed(seed)
    model = Operator(layer)
    recipe = {"optimizer": "adamw", "lr": lr, "batch_size": BATCH, "steps": steps, "seed": seed}
    try:
        cf.fit(model, train, method="plain", progress=False, **recipe)
    except cf.DivergedError:
        return dict.fromkeys(scored, float("inf"))
    with torch.no_grad():
        return {
            grid: relative_error(F.mse_loss(model(x), y).item(), y)
            for grid, (x, y) in scored.items()
        }


def run(setup: Setup, args: Namespace) -> dict:
    torch.set_num_threads(1)
    edge, steps, rates = setup.size((32, STEPS, RATES), tiny=(16, 2, RATES[:1]))
    fine_train, fine_val = flows(2 * edge, setup.tiny)
    train, val = (tuple(F.avg_pool2d(x, 2) for x in pair) for pair in (fine_train, fine_val))
    own_grid = f"{edge}×{edge}"
    errors = partial(trained, train, {own_grid: val, f"{2 * edge}×{2 * edge}": fine_val}, steps)
    found = {}
    for layer in LAYERS:
        tries = {lr: errors(layer, lr, TUNING_SEED)[own_grid] for lr in rates}
        best = min(tries, key=tries.get)
        found[layer] = {
            "weights": sum(weight.numel() for weight in Operator(layer).parameters()),
            "error_by_lr": tries,
            "errors": [errors(layer, best, seed) for seed in setup.seeds],
        }
    return found
