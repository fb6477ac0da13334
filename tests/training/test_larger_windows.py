"""Sliding windows grow where that costs no quality."""

import numpy as np
import pytest
import torch
from helpers import fit, waves
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import coarsefine as cf
from coarsefine.grids.level import Level
from coarsefine.grids.sliding import Growth, SlidingWindows

IMAGES = waves(2, (256, 272))
OPTIONS = {"patch": 32, "steps": 30, "method": "plain", "evaluations": 1, "lr": 0.03}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(3, 60), min_size=1, max_size=3), st.integers(1, 3000))
def test_grown_windows_cover_a_sample_and_keep_their_limits(edges, cells):
    def apply(windows):
        sizes.add(windows.shape[2:])
        return torch.from_numpy(2 * windows)

    sizes, sample, dims = set(), np.random.default_rng(0).random((1, *edges)), len(edges)
    sliding = SlidingWindows(Level((8,) * dims), 1, growth=Growth(cells, [4] * dims))
    [(_, output)] = sliding.pieces(apply, sample)
    np.testing.assert_allclose(output, 2 * sample)
    [size] = sizes
    assert np.prod(size) <= max(cells, 8**dims) and not np.mod(size, 4).any() and min(size) >= 8


def test_a_local_model_takes_a_whole_sample_in_one_pass(tmp_path):
    def make():
        return nn.Conv2d(1, 1, 3, padding=1)

    data = IMAGES, 2 * IMAGES
    run = fit(model := make(), data, data, out=tmp_path, **OPTIONS)
    assert run.metrics["mse"] == pytest.approx(
        (model(IMAGES) - data[1]).square().mean().item(), 1e-4
    )
    torch.testing.assert_close(cf.load(tmp_path, make(), "cpu")(IMAGES), model(IMAGES))


class SizeDependent(nn.Conv2d):
    """Its outputs depend on the size of the window, as under instance norm."""

    def forward(self, x):
        return super().forward(x) * x.shape[-1] / 32


def test_a_model_that_needs_its_patches_keeps_them():
    nn.init.constant_((model := SizeDependent(1, 1, 1, bias=False)).weight, 2)
    run = fit(model, (IMAGES, 2 * IMAGES), **OPTIONS)
    assert run.summary["larger_windows"] is None


def test_a_model_with_instance_norm_gets_no_larger_windows_than_were_scored():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.InstanceNorm2d(1, affine=True))
    run = fit(model, (IMAGES, torch.ones_like(IMAGES)), **OPTIONS)
    assert run.summary["larger_windows"]["cells"] == 96**2
