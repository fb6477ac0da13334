"""Both gains on one accelerator, on generated data: letters at 256², and ellipsoids at 128³.

It is `coarsefine compare` with one seed, so its figures are a first look and no scoreboard rows.
The volumes are raced with resolution="auto". Only --tiny runs without a GPU.

`make gpu` gives it 420 s. In each race, three arms have four tries and one measured trial of 4 s,
and the two baselines up to three more, of 26 s together. That makes at most 42 trials, which train
for 224 s. Generating the data takes about 20 s, which leaves 4 s for each trial's start and score.
No search is widened, since a baseline that found a better setting would be measured all over again.
"""

from argparse import Namespace
from functools import partial

import torch

import coarsefine as cf
from benchmarks.internals import (
    LETTERS,
    ResNet,
    choose_device,
    device_name,
    layer_sizes,
    letters,
)
from benchmarks.run_setup import MissingRequirementError, Setup

KEPT = "total_gain", "method_gain", "notes"


def images(count: int, edge: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the demo's pictures with more contrast, each with the number of its letter."""
    pictures, masks = letters(count, edge, seed, contrast=160)
    return pictures, masks.flatten(1).amax(1).long() - 1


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


class Scaled(ResNet):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward((inputs - 100) / 50)


def race(make_data, count: int, edge: int, outputs: int, seconds: float, **options) -> dict:
    train, val = make_data(count, edge, 0), make_data(max(8, count // 8), edge, 1)
    _, channels, *grid = train[0].shape
    model = partial(Scaled, len(grid), channels, [outputs], **layer_sizes(grid))
    data = cf.compare(model, train, val, methods=["auto"], seconds=seconds, seeds=1, **options).data
    setting = {"grid": grid, "seconds": seconds, "resolution": data["setup"]["resolution"]}
    return {**setting, **{key: data.get(key) for key in KEPT}}


def run(setup: Setup, args: Namespace) -> dict:
    device = choose_device(None, torch.device("cpu"))
    if device.type == "cpu" and not setup.tiny:
        raise MissingRequirementError("a GPU, and torch finds none. --tiny runs on any device")
    sizes = [(4000, 256, len(LETTERS), 4.0), (512, 128, 3, 4.0)]
    options = {"device": device, "widening": 0, "expert": False, "ladder": [0.5, 2, 4]}
    if setup.tiny:
        sizes = [(32, 32, len(LETTERS), 0.1), (16, 16, 3, 0.1)]
        options |= {"tries": [], "ladder": [2]}
    races = []
    for make_data, size, resolution in zip((images, volumes), sizes, ("full", "auto"), strict=True):
        races.append(race(make_data, *size, resolution=resolution, **options))
        print(races[-1], flush=True)
    return {"device": device_name(device), "torch": str(torch.__version__), "races": races}
