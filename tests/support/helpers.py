"""Small models and data sets that the tests share."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

import coarsefine as cf
from coarsefine import models
from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.io.loading import load

CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORM = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
POOL = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d}


def fit(*args, **options):
    """On the CPU wherever the tests run, since many of them compare exact values."""
    return cf.fit(*args, **{"progress": False, "device": "cpu", **options})


def fit_by_cells(model, data, seconds, monkeypatch, out, **options):
    """Fit on a clock by which a forward pass takes a second for every 10,000 cells."""
    now = [0.0]

    def advance(_, args):
        now[0] += args[0].numel() / 10_000

    model.register_forward_pre_hook(advance)
    monkeypatch.setattr("coarsefine.runtime.clock.now", lambda: now[0])
    run = fit(model, data, seconds=seconds, evaluations=1, out=out, **options)
    return run, events(out, "start")[0]["plan"]


def time_steps_by(clock, monkeypatch):
    """Make the planner time its steps by a scripted `clock`. The run's own clock stays real."""

    def seconds_of(work, device, repeats=1):
        start = clock()
        work()
        return clock() - start

    monkeypatch.setattr("coarsefine.executors.replica.seconds_of", seconds_of)


def read(path, **options):
    return load(path, ReadOptions(**options), Store())


def pooled(dims=2, outputs=2, channels=1, seed=0):
    torch.manual_seed(seed)
    body = CONV[dims](channels, 6, 3, padding=1), NORM[dims](6), nn.ReLU()
    return nn.Sequential(*body, POOL[dims](1), nn.Flatten(), nn.Linear(6, outputs))


def flat(edge=32, seed=0):
    """Batch norm, dropout, and a head whose size depends on the grid."""
    torch.manual_seed(seed)
    body = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(4)
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.1), nn.Linear(edge**2 // 4, 2))


def dense(dims=2, outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(CONV[dims](1, 8, 3, padding=1), nn.ReLU(), CONV[dims](8, outputs, 1))


def bright_or_dark(count=48, grid=(32, 32), seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    noise = torch.randn(count, 1, *grid, generator=generator)
    return 0.3 * noise + (2.0 * labels - 1).view(-1, *[1] * (len(grid) + 1)), labels


def waves(count=24, grid=(32, 32), seed=0):
    """Smooth inputs between -1 and 1."""
    generator = torch.Generator().manual_seed(seed)
    axes = torch.meshgrid(*((torch.arange(n) + 0.5) / n for n in grid), indexing="ij")
    slopes = 3 * torch.randn(count, len(grid), generator=generator)
    phases = 6 * torch.rand(count, *[1] * len(grid), generator=generator)
    return (torch.tensordot(slopes, torch.stack(axes), 1) + phases).sin()[:, None]


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_same(a, b):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def grids(run):
    return [tuple(stage["grid"]) for stage in run.summary["stages"]]


def events(folder, kind):
    lines = (folder / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def save(path, cells, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(cells).save(path, **options)


def class_folders(root, names=("dark", "light"), count=8, size=(32, 32), seed=0):
    rng = np.random.default_rng(seed)
    for label, name in enumerate(names):
        for number in range(count):
            cells = rng.integers(0, 100, (*size, 3)) + 150 * label // max(1, len(names) - 1)
            save(root / name / f"{number}.png", cells.astype(np.uint8))
    return root


def mask_folders(root, count=8, size=(24, 32), foreground=1):
    for number, wave in enumerate(waves(count, size)[:, 0].numpy()):
        save(root / "images" / f"{number}.png", (127 * wave + 128).astype(np.uint8))
        save(root / "masks" / f"{number}.png", np.where(wave > 0, foreground, 0).astype(np.uint8))
    return root


def stripes(count, seed):
    """Stripes one cell wide, across or down. Every coarser grid averages them away."""
    generator = torch.Generator().manual_seed(seed)
    labels, line = torch.arange(count) % 2, (-1.0) ** torch.arange(32)
    pattern = torch.where(labels[:, None, None] == 1, line[:, None], line[None])
    signs = torch.randn(count, 1, 1, generator=generator).sign()
    images = 0.5 * signs * pattern + torch.randn(count, 32, 32, generator=generator)
    return images[:, None], labels


def small():
    torch.manual_seed(0)
    body = nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.AvgPool2d(4), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(32, 3), nn.Tanh(), nn.Linear(3, 2))


def restorer(name, dims, scale=1, **options):
    frame = {"dims": dims, "in_channels": 1, "outputs": 1, "scale": [scale] * dims}
    return models.build(name, frame | options)


def picture(size, seed=0, dtype=np.uint8, colour=False):
    cells = waves(3, size, seed)[:, 0].movedim(0, -1).numpy() / 2 + 0.5
    top = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    return (top * (cells if colour else cells[..., 0])).astype(dtype)
