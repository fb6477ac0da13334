"""Mesh-free convolution against a Fourier layer and an ordinary convolution. Prints JSON.

python benchmarks/fourier.py

Each network trains on Darcy flow of 32×32, and is scored there and on the same flows at 64×64.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
from flows import flows, relative_error
from operators import LAYERS, Operator

import coarsefine as cf
from coarsefine.comparison.study import TUNING_SEED

STEPS, BATCH, RATES = 800, 8, (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def trained(layer: str, lr: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    model = Operator(layer)
    recipe = {"optimizer": "adamw", "lr": lr, "batch_size": BATCH, "steps": STEPS, "seed": seed}
    try:
        cf.fit(model, train, method="plain", progress=False, **recipe)
    except cf.DivergedError:
        return dict.fromkeys(scored, float("inf"))
    with torch.no_grad():
        return {
            grid: relative_error(F.mse_loss(model(x), y).item(), y)
            for grid, (x, y) in scored.items()
        }


torch.set_num_threads(1)
fine_train, fine_val = flows(64)
halved = partial(F.avg_pool2d, kernel_size=2)
train = tuple(map(halved, fine_train))
scored = {"32×32": tuple(map(halved, fine_val)), "64×64": fine_val}
found = {}
for layer in LAYERS:
    tries = {lr: trained(layer, lr, TUNING_SEED)["32×32"] for lr in RATES}
    best = min(tries, key=tries.get)
    found[layer] = {
        "weights": sum(weight.numel() for weight in Operator(layer).parameters()),
        "error_by_lr": tries,
        "errors": [trained(layer, best, seed) for seed in range(3)],
    }
print(json.dumps(found, indent=2, ensure_ascii=False))
