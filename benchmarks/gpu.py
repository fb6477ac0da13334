"""Both gains on one accelerator, on generated data: label maps of 512², and volumes of 128³.

It is `coarsefine compare` with one seed and no tuning, so its figures are a first look and no
scoreboard rows. Only --tiny runs without a GPU.

In each race, three arms have one trial of 8 s, and each baseline one more, of 4 or 32 s. So both
races together train for at most 176 s.
"""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from benchmarks.internals import choose_device, command, device_name, letters
from benchmarks.run_setup import MissingRequirementError, Setup

KEPT = "total_gain", "method_gain", "notes"


def outlines(count: int, edge: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the demo's pictures with more contrast. Each of their letters is a class."""
    return letters(count, edge, seed, contrast=80)


def volumes(count: int, edge: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return noisy ellipsoids at random places, and the lengths of their axes."""
    torch.manual_seed(seed)
    axes, centres = 0.1 + 0.2 * torch.rand(count, 3), 0.35 + 0.3 * torch.rand(count, 3)
    line, cells = (torch.arange(edge) + 0.5) / edge, torch.empty(count, 1, *[edge] * 3).byte()
    noise = torch.randint(160, (2 * edge,) * 3, dtype=torch.uint8)
    for row in range(count):
        z, y, x = ((line - centres[row, :, None]) / axes[row, :, None]).square()
        inside = z[:, None, None] + y[:, None] + x < 1
        a, b, c = torch.randint(edge, (3,)).tolist()
        cells[row, 0] = noise[a : a + edge, b : b + edge, c : c + edge] + 40 * inside.byte()
    return cells, (axes - 0.2) / 0.06


def race(make_data, count: int, edge: int, seconds: float) -> dict:
    (x_train, y_train), (x_val, y_val) = make_data(count, edge, 0), make_data(count // 8, edge, 1)
    options = f"--methods auto --seconds {seconds} --seeds 1 --tries [] --ladder 0.5 4 --no-expert"
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch) / "data.npz", Path(scratch) / "race"
        np.savez(data, x_train=x_train, y_train=y_train, x_val=x_val, y_val=y_val)
        if status := command(["compare", str(data), f"--out={out}", *options.split()]):
            raise SystemExit(status)
        found = json.loads((out / "compare.json").read_text("utf-8"))
    metric = found["metric"]
    return {
        "grid": list(x_train.shape[2:]),
        "trials": [
            {
                "arm": one["arm"],
                "seconds": one["seconds"],
                metric: (one["metrics"] or {}).get(metric),
            }
            for one in found["trials"]
        ],
        **{key: found.get(key) for key in KEPT},
    }


def run(setup: Setup, args: Namespace) -> dict:
    device = choose_device(None, torch.device("cpu"))
    if device.type == "cpu" and not setup.tiny:
        raise MissingRequirementError("a GPU, and torch finds none. --tiny runs on any device")
    races = [
        race(outlines, *setup.size((800, 512, 8), tiny=(64, 32, 0.05))),
        race(volumes, *setup.size((400, 128, 8), tiny=(32, 16, 0.05))),
    ]
    return {"device": device_name(device), "torch": str(torch.__version__), "races": races}
