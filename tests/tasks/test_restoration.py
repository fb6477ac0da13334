import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import dense, fit, restorer, waves
from scipy.ndimage import gaussian_filter
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

import coarsefine as cf
from coarsefine.tasks.restoration.metrics import psnr, ssim
from coarsefine.tasks.restoration.pairs import choose_corruption

GRIDS = [(50,), (21, 26), (13, 12, 15)]


def corruption(kind, dtype=np.float32, **options):
    clean = np.linspace(0, 1 if dtype == np.float32 else 255, 64).astype(dtype).reshape(1, 1, 8, 8)
    return choose_corruption(cf.Restoration(kind, **options), clean, clean)


def identity():
    model = nn.Conv2d(1, 1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    return model


@pytest.mark.parametrize("grid", GRIDS)
def test_the_blur_is_scipys(grid):
    x = torch.randn(2, 2, *grid, dtype=torch.float64)
    expected = gaussian_filter(x.numpy(), 2.0, truncate=3, axes=range(2, x.ndim))
    np.testing.assert_allclose(corruption("deblur").degrade(x), expected, atol=1e-12)


def test_noise_has_its_deviation_and_eight_bits_saturate():
    x = torch.full((4, 1, 128, 128), 128.0)
    noisy = corruption("denoise", np.uint8, noise=0.05).corrupt(x)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((128, 12.75), rel=0.01)
    assert corruption("denoise", np.uint8).corrupt(x - 128).min() == 0
    assert corruption("denoise").corrupt(x - 128).min() < -0.3


@pytest.mark.parametrize("grid", GRIDS)
def test_holes_take_their_share_everywhere(grid):
    holed = corruption("inpaint", missing=0.3, hole=3).corrupt(torch.ones(2000, 2, *grid))
    assert torch.equal(holed[:, 0], holed[:, 1])
    assert (holed.mean(0) - 0.7).abs().max() < 0.05
    # Neighbours lie in different cubes one time in three.
    assert holed.diff().abs().mean().item() == pytest.approx(2 * 0.3 * 0.7 / 3, rel=0.05)


def test_psnr_and_ssim_are_torchmetrics():
    y = waves(3, (40, 36)).double().repeat(1, 2, 1, 1) / 2 + 0.5
    x = y + 0.1 * torch.randn_like(y)
    theirs = peak_signal_noise_ratio(x, y, 1.0, dim=(1, 2, 3), reduction="none")
    torch.testing.assert_close(psnr(x, y), theirs, check_dtype=False, rtol=1e-6, atol=0)
    _, cells = structural_similarity_index_measure(x, y, data_range=1.0, return_full_image=True)
    torch.testing.assert_close(ssim(x, y), cells[..., 5:-5, 5:-5].mean((1, 2, 3)))


@pytest.mark.parametrize("grid", [*GRIDS, (4, 30)])
def test_ssim_of_constants_has_a_closed_form(grid):
    x = torch.ones(1, 1, *grid, dtype=torch.float64)
    assert ssim(0.2 * x, 0.6 * x).item() == pytest.approx((0.24 + 1e-4) / (0.4 + 1e-4))


def test_every_run_is_scored_on_the_same_noise_and_trains_on_fresh():
    x, seen, model = waves(1) / 2 + 0.5, [], identity()
    model.register_forward_hook(lambda _, x, y: seen.append(x[0]) if y.requires_grad else None)
    val, options = (
        waves(12, seed=1) / 2 + 0.5,
        {"task": "denoise", "steps": 2, "lr": 1e-12, "method": "plain"},
    )
    one, other = (
        fit(model, x, val, **options),
        fit(identity(), val, val.flip(0), seed=1, batch_size=5, **options),
    )
    assert one.metrics == pytest.approx(other.metrics, rel=1e-5)
    assert one.metrics["psnr"] == pytest.approx(-20 * math.log10(0.1), abs=0.2)
    assert (seen[-1] - seen[-2]).std().item() == pytest.approx(0.1 * 2**0.5, rel=0.1)


def test_measured_pairs_are_left_as_they_are():
    y = waves(4) / 2 + 0.5
    run = fit(identity(), (y + 0.01, y), task="denoise", steps=1, lr=1e-12, loss=F.l1_loss)
    assert list(run.metrics) == ["psnr", "ssim", "loss"]
    assert run.metrics["psnr"] == pytest.approx(40, abs=0.01)


FORMS = {
    "numpy": lambda x: x.numpy(),
    "doubled": lambda x: (x, x.clone()),
    "list": list,
    "dataset": TensorDataset,
    "loader": lambda x: DataLoader(x, 2),
    "own collation": lambda x: DataLoader(x, 2, collate_fn=lambda b: default_collate(b)),
}


@pytest.mark.parametrize("form", FORMS)
def test_clean_samples_come_in_any_form(form):
    x, task = waves(6, (17, 16)), cf.Restoration("super-resolve", blur=1, noise=0.01)
    options = {"task": task, "steps": 1, "lr": 1e-12, "method": "plain"}
    runs = [
        fit(nn.Sequential(identity(), nn.Upsample(scale_factor=2)), data, data, **options)
        for data in (x, FORMS[form](x))
    ]
    assert runs[0].summary["data"]["input_shape"] == [1, 8, 8]
    assert runs[1].metrics == pytest.approx(runs[0].metrics, rel=1e-5)


@pytest.mark.parametrize("method", [cf.Progressive([2, 1], restriction="mean"), "full-multiscale"])
def test_a_coarse_stage_has_a_blur_of_the_same_width_in_cells(method):
    seen = {}

    def note(inputs, targets):
        seen[inputs.shape[-1]] = inputs.clone(), targets.clone()
        return inputs, targets

    task = cf.Restoration("deblur", noise=0)
    fit(identity(), waves(4, (32, 32)), task=task, method=method, steps=8, augment=note)
    assert {16, 32} <= set(seen)
    for inputs, targets in seen.values():
        expected = gaussian_filter(targets.numpy(), 2.0, truncate=3, axes=(2, 3))
        np.testing.assert_allclose(inputs, expected, atol=1e-5)


def test_a_coarse_stage_is_scaled_by_the_same_filter():
    seen = {}

    def note(inputs, targets):
        seen[inputs.shape[-1]] = inputs.clone(), targets.clone()
        return inputs, targets

    model = nn.Sequential(identity(), nn.Upsample(scale_factor=2))
    options = {"task": "super-resolve", "method": "full-multiscale", "steps": 8, "augment": note}
    fit(model, torch.rand(4, 1, 64, 64), **options)
    assert {16, 32} <= set(seen)
    for inputs, targets in seen.values():
        expected = F.interpolate(targets, scale_factor=0.5, mode="bilinear", antialias=True)
        torch.testing.assert_close(inputs, expected)


@pytest.mark.parametrize(
    ("task", "name", "grid", "method"),
    [
        ("denoise", "restoration-unet", (12, 12, 12), "mge"),
        ("denoise", "mesh-free", (24, 24), "full-multiscale"),
        (cf.Restoration("deblur", blur=4, noise=0.1), "restoration-resnet", (32,), "plain"),
        ("inpaint", "restoration-unet", (48, 48), "auto"),
        (cf.Restoration("super-resolve", scale=4), "espcn", (32, 32), cf.Windows(6)),
    ],
)
def test_each_task_is_learned(task, name, grid, method):
    x, options = waves(16, grid), {"task": task, "batch_size": 2}
    model = restorer(name, len(grid), 4 if name == "espcn" else 1)
    before = fit(model, x, steps=1, lr=1e-12, method="plain", **options).metrics
    after = fit(model, x, steps=60, lr=2e-3, method=method, **options).metrics
    assert after["psnr"] > before["psnr"] + 1


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        (
            waves(4),
            lambda: "super-resolve",
            "input of 1×16×16 into 1×16×16, which does not match a target of 1×32×32.*Pad",
        ),
        (
            (waves(4), waves(4) + 1),
            lambda: cf.Restoration("denoise", noise=0.2),
            "inputs of its own",
        ),
        ((waves(4), torch.arange(4)), lambda: "denoise", "give clean samples alone"),
        (waves(4), lambda: cf.Restoration("denoise", noise=25), "give 0.098"),
        (waves(4), lambda: cf.Restoration("denoise", noise=0), "Nothing would be corrupted"),
        (waves(4), lambda: cf.Restoration("inpaint", missing=25), "a share, below 1"),
        (waves(4), lambda: cf.Restoration("super-resolve", scale=64), "lower scale"),
        (waves(4), lambda: cf.Restoration("deblur", value_range=(1, 0)), "value_range"),
        (waves(4), lambda: cf.Restoration("sharpen"), "denoise, deblur"),
        ((waves(4),) * 2, lambda: "denoize", "Did you mean 'denoise'"),
    ],
)
def test_bad_tasks_are_refused(data, task, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(dense(outputs=1), data, task=task(), steps=1)


def test_clean_training_data_needs_clean_validation_data():
    with pytest.raises(cf.CoarsefineError, match="val holds pairs"):
        fit(dense(outputs=1), waves(4), (waves(4), -waves(4)), task="denoise", steps=1)


@pytest.mark.parametrize("has_lists", [True, False])
def test_clean_inputs_with_their_targets_are_blurred_like_an_array(has_lists):
    x = waves(4, (32, 32))
    forms = x, (list(x), list(x)) if has_lists else ((x,), x)
    one, other = (fit(identity(), data, data, task="deblur", steps=1, lr=1e-9) for data in forms)
    assert one.metrics == pytest.approx(other.metrics, rel=1e-4)


@pytest.mark.parametrize("form", ["tuple", "dict", "items"])
def test_several_inputs_are_refused(form):
    x, t = waves(4, (32, 32)), torch.rand(4)
    items = [((image, number), image) for image, number in zip(x, t, strict=True)]
    data = {"tuple": ((x, t), x), "dict": ({"x": x, "t": t}, x), "items": items}[form]
    with pytest.raises(cf.CoarsefineError, match="one input and one target, but train has 3"):
        fit(identity(), data, task="denoise", steps=1)
