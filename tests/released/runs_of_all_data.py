"""The runs in tests/fixtures/data-1, one for each kind of data, and how to repeat their calls.

That folder has `data/`, each run in `unfinished/` and in `finished/`, and in `predicted/` what the
release that wrote them predicted. Never regenerate it.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import coarsefine as cf
from coarsefine.cli.main import main

STORED = Path(__file__).parents[1] / "fixtures" / "data-1"
COMMANDS = {
    "patches": ("patches --patch 16", "patches/images"),
    "volumes": ("volumes", "volumes/imagesTr"),
    "denoise": ("photos --task denoise --patch 16", "photos"),
    "groups": ("groups.npz --group patient --split-seed 16", "groups.npz"),
    "copies": ("copies.npz", "copies.npz"),
    "fields": ("fields.npz", "fields.npz"),
    "four-bands": ("bands", "bands"),
    "masks-among-samples": ("lesions --size 12", "lesions"),
    "turned": ("turned", "turned/images"),
    "objects": ("objects", "objects/images"),
    "colours": ("colours", "colours/images"),
}
"""For each run of the command, its arguments and what it is to predict."""


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, field, speed=None):
        hidden = self.first(field).tanh()
        return self.last(hidden if speed is None else hidden * speed[..., None, None])


def local(outputs):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, outputs, 3, 1, 1))


def fields(data):
    with np.load(data / "fields.npz") as arrays:
        inputs = torch.from_numpy(arrays["x"])
    return inputs, torch.cat([inputs, -inputs], 1)


def fit_structured(data, **options):
    inputs, targets = fields(data)
    speeds = torch.arange(len(inputs))[:, None] / 16
    return cf.fit(Conditioned(), ({"field": inputs, "speed": speeds}, targets), **options)


def fit_patches(data, **options):
    inputs = [sample[:, n % 4 :] for n, sample in enumerate(fields(data)[0])]
    pairs = [(sample, (sample[0] > 0).long()) for sample in inputs]
    return cf.fit(local(2), pairs[:8], pairs[8:], patch=8, **options)


def fit_restoration(data, **options):
    clean = fields(data)[0]
    return cf.fit(local(1), clean[:8], clean[8:], task="inpaint", patch=8, **options)


CALLS = {
    "fit-structured": (fit_structured, Conditioned),
    "fit-patches": (fit_patches, lambda: local(2)),
    "fit-restoration": (fit_restoration, lambda: local(1)),
}
"""For each run of `fit`, its call and what makes its model."""
NAMES = [*COMMANDS, *CALLS]


def train(name, data, out, *flags, **options):
    """Starts the run or resumes it. Returns the command's exit status."""
    if name in CALLS:
        CALLS[name][0](data, out=out, device="cpu", progress=False, resume=True, **options)
        return 0
    path, *arguments = COMMANDS[name][0].split()
    return main(["train", str(data / path), *arguments, f"--out={out}", "--resume", *flags])


def predict(name, data, run):
    """Returns all of a finished run's predictions as one vector."""
    if name in CALLS:
        predictor, inputs = cf.load(run, CALLS[name][1](), "cpu"), fields(data)[0]
    else:
        predictor, inputs = cf.load(run, device="cpu"), data / COMMANDS[name][1]
    has_classes = name not in ("denoise", "fields", "fit-structured", "fit-restoration")
    return torch.cat([one.flatten().float() for one in predictor(inputs, has_classes)]).numpy()
