"""A resumed run takes its settings and its preprocessing from what it stored."""

from dataclasses import replace

import pytest
from stored_runs import NAMES, assert_resumes_as_released

from coarsefine import models
from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.config.restoration import INTACT, RESTORATIONS
from coarsefine.config.training import CommandDefaults
from coarsefine.data.standardise import Standardiser

CHANGED = {
    "optim.optimizers.DEFAULT_WEIGHT_DECAY": 0.3,
    "optim.optimizers.BETAS": (0.5, 0.9),
    "optim.optimizers.RESTORATION_BETAS": (0.5, 0.9),
    "planning.recipe.LATE_DECAY": (0.9, 0.2),
    "planning.batch_size.WINDOWS": 3,
    "planning.batch_size._size_by_cells": lambda problem: 3,
    "methods.counts_windows": lambda method, problem, *_: not problem.objective.spec.is_restoration,
}


@pytest.fixture
def other_defaults(monkeypatch):
    """Changes every default that decides what a run computes."""
    for name, value in CHANGED.items():
        monkeypatch.setattr(f"coarsefine.{name}", value)
    for name, info in OPTIMIZERS.items():
        monkeypatch.setitem(OPTIMIZERS, name, replace(info, lr=20 * info.lr))
    command = {"RESNET_LR": 0.1, "LABEL_SMOOTHING": 0.3, "FLIP": False, "SHIFT": 0.25}
    for name, value in command.items():
        monkeypatch.setattr(CommandDefaults, name, value)
    monkeypatch.setitem(RESTORATIONS, "denoise", {"noise": 0.3})
    monkeypatch.setitem(RESTORATIONS, "inpaint", {"missing": 0.5})
    monkeypatch.setitem(RESTORATIONS, "super-resolve", {"scale": 4})
    monkeypatch.setitem(INTACT, "hole", 2)

    def measure(values):
        channels = values.shape[1]
        return Standardiser((1.0,) * channels, (7.0,) * channels)

    def design(*arguments, usual=models.design):
        found = usual(*arguments)
        return found | {"options": found["options"] | {"in_channels": 5}}

    monkeypatch.setattr(Standardiser, "measure", measure)
    monkeypatch.setattr(models, "design", design)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_ends_as_released_under_other_defaults(name, other_defaults, tmp_path):
    assert_resumes_as_released(name, tmp_path)
