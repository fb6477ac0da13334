"""The optimizer, learning rate, batch size and averaging that the library chooses."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from helpers import bright_or_dark, class_folders, dense, events, fit, pooled
from torch import nn

from coarsefine.surgery.weights import sign_of_training

DATA = bright_or_dark(8, (8, 8))


def unnormalised():
    torch.manual_seed(0)
    body = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    body += nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU()
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))


def with_one_norm(norm=nn.BatchNorm1d):
    """Eight layers with weights, and a norm between the two halves."""
    top = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.ReLU())]
    *bottom, last = unnormalised()
    return nn.Sequential(*bottom, norm(32), *top, last)


def with_wide_head():
    *body, _, flatten, _ = pooled()
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(32), flatten, nn.Linear(6 * 32**2, 2))


def trained_without_norm():
    fit(model := unnormalised(), DATA, steps=40, lr=0.02, method="plain", evaluations=1)
    return model


def trained_with_norm():
    (model := pooled())[1].running_var.fill_(2)
    return model


def mostly_a_table():
    (model := pooled()).table = nn.Parameter(torch.ones(20, 20, 3))
    model.register_forward_hook(lambda _, inputs, outputs: outputs + model.table.mean())
    return model


def constant_rate(optimizer):
    return torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)


def chosen(model, folder, **options):
    fit(model, DATA, DATA, steps=2, method="plain", out=folder, **options)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    return config, " ".join(events(folder, "start")[0]["reasons"])


@pytest.mark.parametrize(
    ("make_model", "options", "optimizer", "lr", "reason"),
    [
        (pooled, {}, "muon", 1e-2, "from scratch"),
        (unnormalised, {}, "muon", 4e-3, "no normalisation"),
        (with_one_norm, {}, "muon", 1e-3, "few normalisation"),
        (partial(with_one_norm, nn.LayerNorm), {}, "muon", 4e-3, "few normalisation"),
        (with_wide_head, {}, "muon", 4e-3, "6,144 inputs"),
        (pooled, {"lr": 0.5}, "adamw", 0.5, "you set lr"),
        (pooled, {"weight_decay": 0}, "adamw", 1e-3, "you set weight_decay"),
        (pooled, {"scheduler": constant_rate}, "adamw", 1e-3, "you set scheduler"),
        (pooled, {"optimizer": "muon", "lr": 0.5}, "muon", 0.5, "as given"),
        (pooled, {"batch_size": 1}, "adamw", 1e-3, "batch of one"),
        (pooled, {"batch_size": 1, "accumulate": 4}, "muon", 1e-2, "from scratch"),
        (trained_with_norm, {}, "adamw", 1e-3, "pretrained"),
        (trained_without_norm, {}, "adamw", 2e-4, "without batch norm"),
        (trained_without_norm, {"optimizer": "adamw"}, "adamw", 2e-4, "as given"),
        (trained_without_norm, {"pretrained": False}, "muon", 4e-3, "the option pretrained"),
        (unnormalised, {"pretrained": True}, "adamw", 2e-4, "the option pretrained"),
        (mostly_a_table, {}, "adamw", 1e-3, "hold only 6%"),
    ],
)
def test_the_choice_is_stored_and_explained(tmp_path, make_model, options, optimizer, lr, reason):
    config, reasons = chosen(make_model(), tmp_path, **options)
    identity = torch.load(tmp_path / "checkpoint.pt")["identity"]
    assert (config["optimizer"], config["lr"]) == (optimizer, lr)
    assert (identity["optimizer"].lower(), identity["lr"]) == (optimizer, lr)
    assert reason in reasons


@pytest.mark.parametrize(
    ("options", "average"),
    [
        ({}, False),
        ({"stop_at": 0.9}, True),
        ({"stop_at": 0.9, "average": False}, False),
        ({"stop_at": 0.9, "optimizer": torch.optim.SGD}, False),
        ({"stop_at": 0.9, "optimizer": "muon", "scheduler": constant_rate}, False),
    ],
)
def test_weights_are_averaged_if_the_run_may_end_early(tmp_path, options, average):
    assert bool(chosen(pooled(), tmp_path, **options)[0]["average"]) == average


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.kaiming_normal_,
        nn.init.xavier_uniform_,
        nn.init.trunc_normal_,
        nn.init.orthogonal_,
        nn.init.dirac_,
        nn.init.zeros_,
        nn.init.ones_,
    ],
)
def test_no_initialiser_looks_like_training(initialise):
    for channels in (16, 200):
        layers = [nn.Conv2d(channels, channels, 3) for _ in range(4)]
        for layer in layers:
            initialise(layer.weight)
        assert sign_of_training(nn.Sequential(*layers)) is None


@pytest.mark.parametrize(
    ("options", "size"),
    [({"steps": 1}, 32), ({"epochs": 11}, 8), ({"epochs": 1}, 5), ({"steps": 1, "lr": 0.1}, 5)],
)
def test_large_samples_get_a_real_batch_if_the_budget_affords_it(run, options, size):
    x, y = bright_or_dark(44, (300, 300))
    np.savez("d.npz", x=x, y=y)
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    [stage] = json.loads(run(f"plan d.npz --method plain --json {flags}"))["stages"]
    assert stage["stage"]["batch_size"] == size


def test_label_maps_keep_a_small_batch():
    images = bright_or_dark(8, (256, 256))[0]
    run = fit(dense(outputs=2), (images, (images[:, 0] > 0).long()), steps=1, method="plain")
    assert run.summary["batch_size"] == 2


@pytest.mark.parametrize(
    ("flags", "name", "lr"),
    [("", "muon", 1e-2), ("--optimizer adamw", "adamw", 3e-3), ("--weight-decay 0", "adamw", 3e-3)],
)
def test_a_stored_config_repeats_the_choice(run, tmp_path, flags, name, lr):
    class_folders(tmp_path / "data", size=(8, 8))
    run(f"train data --steps 2 --method plain --out a {flags}")
    run("train data --config a/config.yaml --out b")
    for folder in "ab":
        identity = torch.load(tmp_path / folder / "checkpoint.pt")["identity"]
        assert (identity["optimizer"].lower(), identity["lr"]) == (name, lr)


def test_a_config_from_before_there_was_a_choice_keeps_adamw(run, tmp_path):
    class_folders(tmp_path / "data", size=(8, 8))
    (tmp_path / "config.yaml").write_text("format_version: 1\nsteps: 2\nlr: null\nmethod: plain")
    run("train data --config config.yaml --out r")
    identity = torch.load(tmp_path / "r" / "checkpoint.pt")["identity"]
    assert (identity["optimizer"], identity["lr"]) == ("AdamW", 3e-3)
