"""What Neuron Inverter's convolutions learn at half the rate is worth at the full one. Prints JSON.

python benchmarks/transfer.py TRACES

TRACES is from `coarsefine simulate neuron --sampling-rate 8000`. Each short run has a new top, so
the runs differ only in the bottom that they start from. A bottom from the full rate is the control.
"""

import json
import sys

import h5py
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import coarsefine as cf
from coarsefine.comparison.study import TUNING_SEED
from coarsefine.models.neuron_inverter import NeuronInverter

LONG, SHORT = 800, 200


def traces(split: str, factor: int) -> tuple[Tensor, Tensor]:
    with h5py.File(sys.argv[1]) as file:
        x, y = (torch.tensor(file[f"{split}_{name}"][:]) for name in ("frames", "unitStar_par"))
    return F.avg_pool1d(x.float().mT, factor), y.float()


def trained(factor: int, steps: int, bottom: dict | None = None) -> tuple[nn.Module, float]:
    train, val = traces("train", factor), traces("val", factor)
    torch.manual_seed(TUNING_SEED + steps)
    model = NeuronInverter(train[0].shape[1], train[0].shape[2:], train[1].shape[1])
    if bottom is not None:
        model.features.load_state_dict(bottom)
    recipe = {"optimizer": "adamw", "lr": 5e-4, "batch_size": 64, "seed": TUNING_SEED}
    run = cf.fit(model, train, val, method="plain", steps=steps, progress=False, **recipe)
    return model, round(run.metrics["mse"], 5)


def stretched(kernel: Tensor) -> Tensor:
    """Return the middle of the kernel at twice its length, which is what fits the same layer."""
    taps = kernel.shape[-1]
    return F.interpolate(kernel, 2 * taps, mode="linear")[..., taps // 2 : taps // 2 + taps]


torch.set_num_threads(1)
(coarse, coarse_error), (fine, fine_error) = trained(2, LONG), trained(1, LONG)
copied = coarse.features.state_dict()
bottoms = {
    "untrained": None,
    "from half the rate": copied,
    "that, stretched": {name: stretched(x) if x.ndim == 3 else x for name, x in copied.items()},
    "from the full rate": fine.features.state_dict(),
}
found = {
    f"{LONG} steps, scored at their own rate": {"half": coarse_error, "full": fine_error},
    f"{SHORT} steps at the full rate": {
        name: trained(1, SHORT, bottom)[1] for name, bottom in bottoms.items()
    },
}
print(json.dumps(found, indent=2))
