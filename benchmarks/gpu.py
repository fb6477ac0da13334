"""Both gains on one accelerator, on generated data: letters at 256², and ellipsoids at 128³.

python benchmarks/gpu.py OUT.json           its trials train for under seven minutes in all
python benchmarks/gpu.py OUT.json --tiny    a check of the script, on any device

It is `coarsefine compare` with one seed, so its figures are a first look and no scoreboard rows.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import coarsefine as cf
from coarsefine.cli.commands.demo import LETTERS, letters
from coarsefine.grids.resample import resample
from coarsefine.models.resnet import ResNet, layer_sizes
from coarsefine.runtime.devices import choose_device, device_name


def images(count: int, edge: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    pictures, labels = letters(count, seed)
    return resample(pictures, (edge, edge)), labels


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
    return {"grid": grid, "seconds": seconds, **{key: data.get(key) for key in KEPT}}


KEPT = "total_gain", "method_gain", "notes"
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("--tiny", action="store_true")
args = parser.parse_args()

device = choose_device(None, torch.device("cpu"))
found = {"device": device_name(device), "torch": str(torch.__version__), "races": []}
sizes = [(8000, 256, len(LETTERS), 5.0), (1000, 128, 3, 5.0)]
options = {"device": device, "widening": 2, "ladder": [0.5, 2, 4]}
if args.tiny:
    sizes = [(32, 32, len(LETTERS), 0.3), (16, 16, 3, 0.3)]
    options |= {"tries": [], "ladder": [2]}
for make_data, size in zip((images, volumes), sizes, strict=True):
    found["races"].append(race(make_data, *size, **options))
    args.out.write_text(json.dumps(found, indent=2))
print(args.out.read_text())
