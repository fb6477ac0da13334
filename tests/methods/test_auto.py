"""What `auto` chooses."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers import dense, events, fit, grids, pooled, stripes, waves
from torch import nn

from coarsefine.config.budget import Budget
from coarsefine.grids.level import Level
from coarsefine.methods.auto import _with_larger_batch
from coarsefine.plan import Stage


def test_a_ladder_that_saves_little_is_only_for_smooth_inputs():
    smooth, labels = waves(16, (256,)), torch.arange(16) % 2
    assert grids(fit(pooled(1), (smooth, labels), steps=20))[0] == (64,)
    assert grids(fit(pooled(1), (smooth + torch.randn_like(smooth), labels), steps=20)) == [(256,)]


def test_a_field_of_fine_detail_gets_windows_and_a_smooth_one_grids():
    smooth = waves(16, (64, 64))
    noisy = smooth + 0.3 * torch.randn_like(smooth)
    detail = fit(dense(outputs=1), (noisy, smooth), steps=10)
    assert [stage["window"] for stage in detail.summary["stages"]] == [(16, 16), (24, 24), (32, 32)]
    broad = fit(dense(outputs=1), (smooth, smooth.roll(9, -1).square()), steps=20)
    assert grids(broad)[0] == (16, 16)
    assert not any(stage["window"] for stage in broad.summary["stages"])


@pytest.mark.parametrize(("dilation", "first"), [(1, 16), (48, 32)])
def test_windows_grow_with_what_the_model_sees(tmp_path, dilation, first):
    model = nn.Conv2d(1, 1, 3, padding=dilation, dilation=dilation)
    nn.init.zeros_(model.weight)
    run = fit(model, waves(4, (128, 128)), task="denoise", steps=10, out=tmp_path)
    assert run.summary["stages"][0]["window"] == [first, first]
    assert f"sees {2 * dilation + 1} cells" in " ".join(events(tmp_path, "start")[0]["reasons"])


def test_a_model_that_sees_everything_ends_on_whole_samples():
    model = nn.Sequential(*dense(outputs=1), nn.InstanceNorm2d(1))
    run = fit(model, waves(4, (64, 64)), task="denoise", steps=20)
    assert [stage["window"] for stage in run.summary["stages"]][-2:] == [(32, 32), None]


def test_a_pretrained_model_is_spared_the_grids_that_it_does_not_recognise(tmp_path):
    (checked := pooled())(stripes(8, 0)[0])
    assert min(grids(fit(checked, stripes(64, 0), steps=20))) == (8, 8)
    fit(model := pooled(), stripes(64, 0), method="plain", steps=150, lr=1e-2)
    run = fit(model, stripes(64, 2), stripes(64, 3), steps=40, out=tmp_path)
    assert min(grids(run)) > (16, 16)
    assert "correlation of only" in " ".join(events(tmp_path, "start")[0]["reasons"])
    assert run.metrics["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("overhead", "exchange", "given", "size"),
    [
        (0.1, 0, False, 32),
        (5, 0, False, 64),
        (0.1, 5, False, 64),
        (99, 0, False, 128),
        (99, 0, True, 32),
    ],
)
def test_a_batch_grows_only_where_that_is_nearly_free(overhead, exchange, given, size):
    probe = SimpleNamespace(
        budget=Budget("seconds", 60),
        batch_is_given=given,
        full=Level((32, 32)),
        work=lambda level: math.prod(level.grid),
        pass_seconds=lambda level: overhead + exchange + math.prod(level.grid) / 64,
        epoch_size=10_000,
        data_ranks=1,
        reasons=[],
    )
    assert _with_larger_batch(probe, Stage(Level((8, 8)), 0.1, 32)).batch_size == size
