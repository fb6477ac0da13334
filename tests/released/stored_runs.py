"""Resumes the unfinished runs in tests/fixtures/methods-1, which release 0.1.0 wrote.

That folder has `data/`, the run folders in `runs/`, and in `finished/` the weights that the
release reached on resuming each. Never regenerate it.
"""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import coarsefine as cf
from coarsefine.cli.main import main
from coarsefine.grids.resample import resample

STORED = Path(__file__).parents[1] / "fixtures" / "methods-1"
COMMAND_DATA = {
    "auto": "classes",
    "auto-denoise": "photos",
    "plain": "signals.npz",
    "progressive": "masks",
    "mrt": "signals.npz",
    "mrmf": "classes",
    "mge": "photos",
    "full-multiscale": "photos",
    "windows": "photos",
    "streaming": "classes",
    "augmented-lagrangian": "signals.npz",
}
"""The runs that the command started, and the data of each."""


def classifier():
    """For 32×32. A bias before batch norm would have only rounding noise for a gradient."""
    body = nn.Conv2d(1, 2, 3, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.AvgPool2d(4)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(32, 2))


def restorer():
    return nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 3, padding=1))


def pictures(data):
    """Training and validation pairs. The division is exact, so the checksums hold on any CPU."""
    with np.load(data / "pictures.npz") as arrays:
        inputs, labels = torch.from_numpy(arrays["x"]) / 256, torch.from_numpy(arrays["y"])
    return (inputs[:36], labels[:36]), (inputs[36:], labels[36:])


def fit_classes(data, **options):
    return cf.fit(classifier(), *pictures(data), steps=70, **options)


def fit_denoise(data, **options):
    (train, _), (val, _) = pictures(data)
    return cf.fit(restorer(), train, val, task="denoise", steps=20, **options)


def fit_own_optimizer(data, **options):
    return cf.fit(
        classifier(),
        *pictures(data),
        method="progressive",
        epochs=20,
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, steps
        ),
        **options,
    )


PYTHON_CALLS = {
    "fit-classes": fit_classes,
    "fit-denoise": fit_denoise,
    "fit-own-optimizer": fit_own_optimizer,
}
"""The runs that `fit` started. Resuming one repeats its call."""
NAMES = [*COMMAND_DATA, *PYTHON_CALLS]


def resume(name, scratch, stored=STORED):
    """Copies a run into `scratch` and finishes it as a user would. Returns its folder."""
    out = Path(shutil.copytree(stored / "runs" / name, scratch / name))
    if name in PYTHON_CALLS:
        PYTHON_CALLS[name](stored / "data", out=out, resume=True, device="cpu", progress=False)
    else:
        data = stored / "data" / COMMAND_DATA[name]
        assert main(["train", str(data), "--out", str(out), "--resume"]) == 0
    return out


def events(folder, kind):
    lines = (folder / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def assert_resumes_as_released(name, scratch, stored=STORED):
    """Returns the finished run's folder. Other CPU instructions move its weights by about 1e-6.

    The release decimated coarse label maps, so its weights are reached only with that rule.
    """
    with patch("coarsefine.grids.resample._alternate", partial(resample, rule="decimate")):
        out = resume(name, scratch, stored)
    [resumed], [end] = events(out, "resume"), events(out, "end")
    assert 0 < resumed["step"] < end["steps"]
    expected = load_file(STORED / "finished" / f"{name}.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=2e-5, atol=2e-5)
    return out
