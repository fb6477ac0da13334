"""A model that stays on a coarse grid: what the user gets back, and that all its forms agree."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import (
    NORM,
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    grids,
    mask_folders,
    pooled,
    save,
    waves,
    weights,
)
from PIL import Image
from torch import nn

import coarsefine as cf
from coarsefine.methods.auto.constants import Learning
from coarsefine.models.unet import UNet

POOL = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}
MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
GRIDS = [(64,), (32, 48), (16, 16, 24)]


def masks(count=8, grid=(64, 64), seed=0):
    x = waves(count, grid, seed)
    return x, (x[:, 0] > 0).long()


def with_lines(count, seed, edge=64):
    """Large regions of the classes 0 and 1, and a line of the class 2 that is one cell wide."""
    x, y = masks(count, (edge, edge), seed)
    for sample, column in enumerate(
        torch.randint(edge, (count,), generator=torch.manual_seed(seed))
    ):
        x[sample, 0, :, column], y[sample, :, column] = 3, 2
    return x, y


def normalised(dims=2, outputs=2):
    return dense(dims, outputs).insert(1, NORM[dims](8))


@pytest.fixture
def early_refiner(monkeypatch):
    """The model gets the grid of the largest class, and a small refiner after a few steps."""
    learning = Learning(20, 1e-5)
    for name in "LEARNS_CLASSES", "LEARNS_FIELDS":
        monkeypatch.setattr(f"coarsefine.methods.auto.constants.{name}", learning)
    monkeypatch.setattr("coarsefine.methods.auto.constants.SHARED_LAYOUT", -1)
    monkeypatch.setattr("coarsefine.training.resolution.REFINER_WIDTHS", (8,))


@pytest.mark.parametrize("method", ["auto", "plain"])
@pytest.mark.parametrize("grid", GRIDS)
def test_label_maps_are_restricted_and_interpolated_and_scored_at_full_size(grid, method):
    dims, (x, y) = len(grid), masks(4, grid, seed=1)
    model = normalised(dims)
    run = fit(model, masks(8, grid), (x, y), method=method, resolution=2, steps=30)
    assert set(grids(run)) == {tuple(edge // 2 for edge in grid)}
    by_hand = F.interpolate(model.eval()(POOL[dims](x, 2)), grid, mode=MODES[dims])
    torch.testing.assert_close(run.model.eval()(x), by_hand)
    assert run.metrics["accuracy"] == pytest.approx((by_hand.argmax(1) == y).double().mean())
    assert run.metrics["accuracy"] > 0.9


@pytest.mark.parametrize("grid", GRIDS)
def test_classes_are_predicted_from_full_size_samples(grid):
    x, y = bright_or_dark(8, grid, seed=1)
    run = fit(pooled(len(grid)), bright_or_dark(16, grid), (x, y), resolution=2, steps=30)
    assert grids(run)[-1] == tuple(edge // 2 for edge in grid)
    loss = F.cross_entropy(run.model.eval()(x), y).item()
    assert run.metrics["loss"] == pytest.approx(loss, rel=1e-4) and run.metrics["accuracy"] == 1


def test_a_periodic_field_has_no_seam():
    x = waves(4, (32, 32))
    run = fit(nn.Conv2d(1, 1, 1), (x, 2 * x), resolution=4, periodic=True, steps=3)
    torch.testing.assert_close(run.model(x.roll(8, -1)), run.model(x).roll(8, -1))


def test_a_model_of_the_users_own_stays_full_and_is_told_what_auto_would_save(tmp_path):
    run = fit(model := normalised(), masks(), steps=3, out=tmp_path)
    assert run.model is model and run.summary["resolution"] is None
    assert "With resolution 'auto' the model would stay at 1/2" in (
        tmp_path / "report.html"
    ).read_text().replace("&#39;", "'")


def test_a_built_in_network_chooses_its_grid_under_auto_alone():
    def factors(**options):
        model = UNet(2, 1, 2, widths=[4, 4], scale=[1, 1])
        resolution = fit(model, masks(), steps=3, **options).summary["resolution"]
        return resolution and resolution["factors"]

    assert factors() == [2, 2]
    assert factors(method="plain") is factors(resolution="full") is factors(resolution=1) is None


def test_the_round_trip_of_a_line_and_of_a_half_is_as_calculated(tmp_path):
    x, y = torch.randn(4, 1, 64, 64), torch.zeros(4, 64, 64, dtype=torch.long)
    y[:, :, :16], y[:, :, 40] = 1, 2
    fit(normalised(outputs=3), (x, y), steps=2, out=tmp_path)
    [start] = events(tmp_path, "start")
    assert [one["kept"] for one in start["fingerprint"]["candidates"]] == [[1, 1], [1, 0]]
    assert [(row["round_trip"], row["chosen"]) for row in start["grids"]] == [
        (1, True),
        (0.5, False),
    ]


def test_coarse_weights_do_not_load_into_the_bare_model(tmp_path):
    x, y = masks()
    run = fit(normalised(), (x, y), resolution=2, steps=10, out=tmp_path)
    with pytest.raises(RuntimeError, match="Missing key"):
        normalised().load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    expected = run.model.eval()(x)
    assert torch.equal(cf.load(tmp_path, normalised(), "cpu")(x), expected.argmax(1))
    again = fit(normalised(), (x, y), out=tmp_path, resume=True)
    torch.testing.assert_close(again.model.eval()(x), expected)


def test_a_run_that_starts_from_a_coarse_one_stays_on_its_grid_or_is_warned(tmp_path):
    fit(normalised(), masks(), resolution=4, steps=30, out=tmp_path)
    longer = fit(normalised(), masks(), init_from=tmp_path, steps=3)
    assert grids(longer) == [(16, 16)] and longer.metrics["accuracy"] > 0.9
    with pytest.warns(cf.CoarsefineWarning, match="learned at 1/4 of the edge"):
        fit(normalised(), masks(), init_from=tmp_path, resolution="full", steps=3)


def test_several_inputs_are_each_restricted_by_their_kind(tmp_path):
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = dense(outputs=1)

        def forward(self, field, gain):
            return self.body(field) * gain.view(-1, 1, 1, 1)

    inputs = {"field": waves(8, (32, 32)), "gain": torch.rand(8, 1)}
    run = fit(
        model := Conditioned(), (inputs, inputs["field"]), resolution=2, steps=3, out=tmp_path
    )
    coarse = model(F.avg_pool2d(inputs["field"], 2), inputs["gain"])
    expected = F.interpolate(coarse, (32, 32), mode="bilinear")
    torch.testing.assert_close(run.model(**inputs), expected)
    torch.testing.assert_close(cf.load(tmp_path, Conditioned(), "cpu")(inputs), expected)


def test_a_coarse_denoiser_learns_from_the_noise_that_it_will_be_given():
    seen, model = [], dense(outputs=1)
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0].std().item()))
    clean, task = torch.zeros(8, 1, 64, 64), cf.Restoration("denoise", noise=0.2)
    clean[..., 0, 0] = 1
    fit(
        model,
        clean,
        task=task,
        resolution=2,
        steps=4,
        callbacks=lambda _: seen.clear() if _["event"] == "start" else None,
    )
    assert seen == pytest.approx([0.1] * len(seen), rel=0.2)  # A mean of four cells halves it.


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (flat, {"resolution": 2}, "flattens its features.*Pool before"),
        (pooled, {"resolution": 0.5}, "'full', 'auto' or a factor of 1 or more"),
        (pooled, {"resolution": "half"}, "'full', 'auto' or a factor"),
        (pooled, {"resolution": 2, "method": "mrmf"}, "mrmf ends on the full grid"),
    ],
)
def test_what_cannot_stay_coarse_is_refused(model, options, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(model(), bright_or_dark(8), steps=3, **options)


def textures(seed):
    """Large regions that differ only in the direction of stripes one cell wide."""
    _, y = masks(16, seed=seed)
    line = (-1.0) ** torch.arange(64)
    return torch.where(y == 1, line[:, None], line[None])[:, None], y


def test_large_regions_that_differ_by_a_fine_texture_stay_on_the_full_grid():
    run = fit(
        model := normalised(),
        textures(0),
        textures(1),
        resolution="auto",
        steps=80,
        batch_size=2,
        lr=0.05,
    )
    assert run.model is model and run.metrics["accuracy"] > 0.9


def test_a_coarse_grid_that_teaches_nothing_is_given_up_for_the_full_one(tmp_path):
    def checked(seed):
        """The classes differ in the phase of a checkerboard, and so are equally rough."""
        y = torch.zeros(16, 64, 64, dtype=torch.long)
        y[::2] = 1
        line = (-1.0) ** torch.arange(64)
        phase = line[:, None] * line * (2 * y - 1)
        return torch.stack([phase, (line[:, None] * line).expand_as(phase)], 1) + torch.randn(
            16, 2, 64, 64, generator=torch.manual_seed(seed)
        ) / 10, y

    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1))
    options = {"resolution": "auto", "steps": 120, "batch_size": 4, "keep": "best", "lr": 0.1}
    run = fit(model, checked(0), checked(1), out=tmp_path, **options)
    assert grids(run) == [(32, 32), (64, 64)]
    assert run.model is model and run.metrics["accuracy"] > 0.9
    assert cf.load(tmp_path, model, "cpu").model is model


def test_a_refiner_starts_from_the_coarse_predictions_and_learns_a_thin_class(
    early_refiner, tmp_path
):
    def note(event):
        if event["event"] == "stage" and event["stage"] == 1:
            frozen.update(weights(model))

    frozen, model, (x, y) = {}, normalised(outputs=3), with_lines(4, 1)
    options = {"resolution": "auto", "steps": 240, "batch_size": 4, "evaluations": 1}
    run = fit(model, with_lines(16, 0), (x, y), callbacks=note, out=tmp_path, **options)
    assert grids(run) == [(32, 32), (64, 64)]
    assert_same(weights(model), frozen)
    coarse = F.interpolate(model.eval()(F.avg_pool2d(x, 2)), (64, 64), mode="bilinear")
    assert (coarse.argmax(1)[y == 2] == 2).float().mean() < 0.7
    assert run.metrics["dice[2]"] > 0.9
    assert torch.equal(
        cf.load(tmp_path, normalised(outputs=3), "cpu")(x), run.model.eval()(x).argmax(1)
    )
    for parameter in run.model.refiner.body.head.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(run.model(x), coarse)


@pytest.mark.parametrize("last_step", [10, 20, 25])
def test_a_run_with_a_refiner_resumes_exactly(early_refiner, last_step, tmp_path):
    def stop(event):
        if event["event"] == "evaluation" and event["step"] >= last_step:
            raise KeyboardInterrupt

    data = with_lines(8, 0), with_lines(2, 1)
    how = {"resolution": "auto", "steps": 40, "evaluations": 8, "augment": cf.Augment()}
    whole = fit(normalised(outputs=3), *data, **how)
    with pytest.raises(KeyboardInterrupt):
        fit(normalised(outputs=3), *data, out=tmp_path, checkpoint_seconds=0, callbacks=stop, **how)
    resumed = fit(normalised(outputs=3), *data, out=tmp_path, resume=True)
    assert whole.model.refiner is not None
    assert_same(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("patches", [False, True])
def test_the_command_scores_predicts_and_exports_one_model(run, early_refiner, tmp_path, patches):
    mask_folders(tmp_path / "data" / "val", 2, (96, 128))
    mask_folders(tmp_path / "data" / "train", 4, (100, 136))
    if not patches:
        mask_folders(tmp_path / "data" / "train", 4, (96, 128))
    for file in (tmp_path / "data" / "val" / "images").iterdir():
        save(file, np.asarray(Image.open(file)) // 2 * 2)  # No copy of a training image.
    cut = "--patch 24" if patches else ""
    run(f'train data --steps 50 --model-options {{"widths":[4,4]}} {cut} --out a')
    summary = json.loads((tmp_path / "a" / "summary.json").read_text())
    assert summary["resolution"]["refiner"] and bool(summary["resolution"]["tile"]) == patches
    assert json.loads(run("evaluate a data --json"))["metrics"] == pytest.approx(
        summary["metrics"], rel=1e-4
    )

    run("predict a data/val/images --out masks")
    found, truth = (
        np.stack([Image.open(file) for file in sorted(folder.glob("*.png"))])
        for folder in (tmp_path / "masks", tmp_path / "data" / "val" / "masks")
    )
    assert (found == truth).mean() == pytest.approx(summary["metrics"]["accuracy"], abs=1e-4)

    run("export a --out a.pt2")
    raw = 255 * torch.rand(3, 1, *(summary["resolution"]["tile"] or (96, 128)))
    exported = torch.export.load(tmp_path / "a.pt2").module()(raw).softmax(1)
    torch.testing.assert_close(exported, cf.load(tmp_path / "a")(raw, probabilities=True))


CALLS = itertools.count(1)
REFINED = {"resolution": "auto", "batch_size": 4}


@pytest.mark.parametrize(
    ("last_layer", "loss"),
    [(nn.LogSoftmax(1), nn.NLLLoss()), (nn.Identity(), nn.MultiMarginLoss())],
)
def test_a_loss_that_counts_on_the_range_of_the_outputs_gets_no_refiner(
    early_refiner, last_layer, loss
):
    def by_cell(outputs, labels):
        return loss(outputs.movedim(1, -1).flatten(0, -2), labels.flatten())

    model = normalised(outputs=3).append(last_layer)
    run = fit(model, with_lines(8, 0), loss=by_cell, steps=40, evaluations=1, **REFINED)
    assert (run.model.refiner is None) == isinstance(last_layer, nn.LogSoftmax)
    assert run.metrics["loss"] >= 0


def test_patience_moves_on_to_the_refiner(early_refiner):
    flat_metric = {"metrics": {"accuracy": lambda outputs, labels: 0.5}, "patience": 2}
    data = with_lines(8, 0), with_lines(2, 1)
    run = fit(normalised(outputs=3), *data, steps=400, evaluations=40, **flat_metric, **REFINED)
    assert [(stage["steps"], stage["ended"]) for stage in run.summary["stages"]] == [
        (80, "patience"),
        (20, "patience"),
    ]


@pytest.mark.parametrize(
    "how", [{"stop_at": 0.1}, {"keep": "best", "metrics": {"accuracy": lambda *_: 1 / next(CALLS)}}]
)
def test_a_model_from_before_the_refiner_has_none(early_refiner, how, tmp_path):
    data = with_lines(8, 0), with_lines(2, 1)
    run = fit(normalised(outputs=3), *data, steps=40, evaluations=8, out=tmp_path, **how, **REFINED)
    assert run.model.refiner is run.summary["resolution"]["refiner"] is None
    assert_same(weights(cf.load(tmp_path, normalised(outputs=3), "cpu").model), weights(run.model))


def test_a_refiner_gets_its_share_of_the_epochs_in_steps(early_refiner):
    run = fit(normalised(outputs=3), with_lines(8, 0), epochs=20, evaluations=1, **REFINED)
    assert [stage["steps"] for stage in run.summary["stages"]] == [20, 20]
    assert run.summary["epochs"] == 20


def test_a_refined_periodic_field_has_no_seam(early_refiner):
    x = (
        (torch.arange(64) * torch.pi / 32 + 6 * torch.rand(8, 1, 64, 1)[:, :, :1])
        .sin()
        .expand(8, 1, 64, 64)
        .contiguous()
    )
    run = fit(nn.Conv2d(1, 1, 1), (x, x), periodic=True, steps=40, evaluations=1, **REFINED)
    assert run.model.refiner is not None
    torch.testing.assert_close(run.model.eval()(x.roll(8, -1)), run.model(x).roll(8, -1))


class Halving(nn.Sequential):
    """It takes only multiples of 8."""

    def forward(self, x):
        return super().forward(x + F.interpolate(F.avg_pool2d(x, 8), scale_factor=8))


def test_a_model_that_takes_only_some_sizes_predicts_all_and_keeps_its_grid(tmp_path):
    run = fit(Halving(*dense(outputs=2)), masks(4, (40, 56)), resolution=2, steps=2, out=tmp_path)
    assert run.model(torch.ones(1, 1, 50, 70)).shape == (1, 2, 50, 70)
    longer = fit(Halving(*dense(outputs=2)), masks(4, (40, 56)), init_from=tmp_path, steps=2)
    assert grids(longer) == grids(run) == [(16, 32)]


def test_weights_from_the_full_grid_are_not_taken_to_a_coarse_one_in_silence(tmp_path):
    fit(normalised(), masks(), steps=2, out=tmp_path)
    with pytest.warns(cf.CoarsefineWarning, match="learned at full resolution"):
        fit(normalised(), masks(), init_from=tmp_path, resolution=2, steps=2)


def test_a_factor_that_rounds_to_the_full_grid_is_full_resolution():
    assert fit(model := normalised(), masks(), patch=60, resolution=1.005, steps=2).model is model
