"""Noise keeps its variance, axes can be kept, and weights on the grid follow the level."""

import pytest
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, fit, pooled, waves
from torch import nn

import coarsefine as cf
from coarsefine.methods import METHODS

CLEAN = waves(16, (64, 64))
NOISE = torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))
QUICK = {"steps": 6, "batch_size": 4, "evaluations": 1}
COARSE = QUICK | {"method": cf.Progressive([4])}


def pairs_seen(data, **options):
    def loss(outputs, targets, batch):
        if targets.shape[-1] == 16:
            seen.append((batch.inputs, targets))
        return F.mse_loss(outputs, targets)

    seen = []
    fit(dense(outputs=1), data, loss=loss, **COARSE, **options)
    return map(torch.cat, zip(*seen, strict=True))


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return len(CLEAN)

    def __getitem__(self, row):
        return CLEAN[row] + 0.3 * (noise := torch.randn(1, 64, 64)), noise


@pytest.mark.parametrize("data", [Drawn(), (CLEAN + 0.3 * NOISE, NOISE)])
def test_noise_keeps_its_variance_and_its_relation_to_the_noisy_image(data):
    noisy, noise = pairs_seen(data)
    assert noise.std() == pytest.approx(1, abs=0.05) and (noisy - 0.3 * noise).abs().max() <= 1.001


def test_the_noise_between_a_pair_keeps_its_variance_unless_kinds_says_otherwise():
    noisy, clean = pairs_seen(data := (CLEAN + 0.3 * NOISE, CLEAN))
    assert (noisy - clean).std() == pytest.approx(0.3, abs=0.02)
    noisy, clean = pairs_seen(data, kinds={"inputs[0]": "field", "targets[0]": "field"})
    assert (noisy - clean).std() < 0.1
    noisy, _ = pairs_seen((NOISE, CLEAN), kinds={"inputs[0]": "noise"})
    assert noisy.std() == pytest.approx(1, abs=0.05)


def test_sparse_peaks_are_no_noise():
    peaks = (NOISE > 2.5).float()
    _, coarse = pairs_seen((CLEAN, peaks))
    assert 0 < coarse.max() < 0.5


@pytest.mark.filterwarnings("ignore:One process runs", "ignore:The 2 stages are uneven")
@pytest.mark.parametrize("method", METHODS)
def test_a_kept_axis_is_neither_coarsened_nor_cropped(method):
    seen, model = set(), pooled()
    model[0].register_forward_pre_hook(
        lambda _, x: seen.add(x[0].shape[2:]) if x[0].ndim == 4 else None
    )
    run = fit(model, bright_or_dark(8, (40, 64)), keep_axes=0, method=method, **QUICK)
    assert {
        stage["window"][0] if stage["window"] else stage["grid"][0]
        for stage in run.summary["stages"]
    } == {40}
    assert {rows for rows, _ in seen} == {40} and (
        len(seen) > 1 or method in ("plain", "layer-parallel")
    )


def test_a_kept_axis_holds_in_patches_and_on_a_coarse_grid():
    data, options = (CLEAN, (CLEAN[:, 0] > 0).long()), QUICK | {"keep_axes": [-1]}
    assert fit(dense(), data, patch=16, **options).summary["patch"] == [16, 64]
    assert fit(dense(), data, resolution=2, **options).summary["resolution"]["factors"] == [2, 1]
    assert cf.plan(dense(), data, resolution="auto", **options)["grids"][1]["grid"] == [32, 64]


def test_rollouts_are_fields_and_keypoints_are_not():
    rollout = nn.Sequential(dense(outputs=6), nn.Unflatten(1, (3, 2)))
    run = fit(rollout, (CLEAN, CLEAN[:, None].repeat(1, 3, 2, 1, 1)), **COARSE)
    assert run.summary["data"]["task"]["kind"] == "field" and run.summary["stages"][0]["grid"] == (
        16,
        16,
    )
    keypoints = nn.Sequential(pooled(outputs=34), nn.Unflatten(1, (17, 2)))
    run = fit(keypoints, (CLEAN, torch.rand(16, 17, 2)), **COARSE)
    assert run.summary["data"]["task"]["kind"] == "regress"


@pytest.mark.parametrize("options", [COARSE, QUICK | {"resolution": 4}])
def test_weights_by_latitude_follow_the_level(options):
    def loss(outputs, targets):
        weights = cf.to_level(torch.arange(64.0)[:, None])
        seen[len(weights)] = weights
        return (weights * (outputs - targets).square()).mean()

    seen = {}
    fit(dense(outputs=1), (CLEAN, CLEAN), loss=loss, **options)
    assert seen[16].equal(torch.arange(1.5, 64, 4)[:, None]) and 64 in seen
    with pytest.raises(cf.CoarsefineError, match="further target"):
        fit(dense(outputs=1), (CLEAN, CLEAN), loss=loss, method=cf.Windows(16), **QUICK)


@pytest.mark.parametrize("targets", [CLEAN, NOISE - CLEAN, 0.8 * NOISE - 0.6 * CLEAN])
def test_a_diffusions_inputs_keep_their_noise_whatever_it_predicts(targets):
    noisy, _ = pairs_seen((0.6 * CLEAN + 0.8 * NOISE, targets))
    assert float(noisy.var()) == pytest.approx(0.36 * float(CLEAN.var()) + 0.64, rel=0.15)


@pytest.mark.parametrize("shape", [(4, 4), (3, 2)])
def test_the_model_tells_a_tiny_map_from_keypoints(shape):
    data = CLEAN, torch.rand(16, *shape)
    points = nn.Sequential(pooled(outputs=shape[0] * shape[1]), nn.Unflatten(1, shape))
    maps = nn.Sequential(
        nn.Conv2d(1, 1, 1), nn.AvgPool2d([64 // n for n in shape]), nn.Flatten(1, 2)
    )
    for model, kind in (points, "regress"), (maps, "field"):
        assert fit(model, data, method="plain", **QUICK).summary["data"]["task"]["kind"] == kind
