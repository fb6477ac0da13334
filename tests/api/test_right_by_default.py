"""Targets in different units, several inputs, complex values and very many classes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchmetrics
from helpers import bright_or_dark, class_folders, dense, fit, pooled
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.grids.resample import resample

OWN_MODEL = "from torch import nn\ndef make(): return nn.Conv2d(2, 2, 1)\n"


@pytest.mark.parametrize(
    "model", ['--model-options {"widths":[16,16]}', "--model own.py:make --lr 0.05"]
)
def test_the_command_learns_a_velocity_beside_a_pressure(run, model):
    inputs = np.random.default_rng(0).normal(size=(40, 2, 8, 8)).astype("f")
    targets = np.stack([101325 + 500 * inputs[:, 0], 1e-3 * inputs[:, 1]], 1)
    np.savez(
        "d.npz", x_train=inputs[:32], y_train=targets[:32], x_val=inputs[32:], y_val=targets[32:]
    )
    Path("own.py").write_text(OWN_MODEL)
    run(f"train d.npz --steps 80 --batch-size 8 --method plain --evaluations 1 {model} --out r")
    own = nn.Conv2d(2, 2, 1) if "own" in model else None
    errors = np.sqrt(((cf.load("r", own)(inputs[32:]).numpy() - targets[32:]) ** 2).mean((0, 2, 3)))
    assert (errors < 0.3 * targets.std((0, 2, 3))).all()
    metrics = json.loads(Path("r/summary.json").read_text())["metrics"]
    assert [metrics["rmse[0]"], metrics["rmse[1]"]] == pytest.approx(errors, rel=0.02)


def test_scaled_mse_divides_each_channel_by_its_deviation():
    inputs = torch.randn(16, 1, 8, 8)
    targets = torch.randn(16, 2, 8, 8) * torch.tensor([100, 0.1]).view(2, 1, 1)
    run = fit(
        model := dense(outputs=2), (inputs, targets), loss="scaled-mse", steps=1, method="plain"
    )
    expected = (model(inputs) - targets) / targets.std((0, 2, 3), correction=0, keepdim=True)
    assert run.metrics["loss"] == pytest.approx(expected.square().mean().item(), rel=0.02)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kinds = pooled(outputs=1), nn.Embedding(3, 1)

    def forward(self, kind=None, image=None):
        return self.body(image) + (0 if kind is None else 10 * self.kinds(kind))


@pytest.mark.parametrize("form", [tuple, dict])
def test_a_finished_run_takes_the_inputs_that_it_was_trained_on(run, form):
    kinds, images = torch.arange(12) % 3, torch.randn(12, 1, 8, 8)

    def given(rows):
        parts = {"kind": kinds[rows], "image": images[rows]}
        return parts if form is dict else tuple(parts.values())

    data = given(slice(None)), torch.randn(12, 1)
    fit(model := Conditioned(), data, steps=2, method="plain", out="r")
    predictor, expected = cf.load("r", Conditioned()), model.eval()(kinds, images).detach()
    torch.testing.assert_close(predictor(given(slice(None))), expected)
    torch.testing.assert_close(predictor(given(slice(1))), expected[:1])
    for wrong in images, (images,), {"image": images}, "r":
        with pytest.raises(cf.CoarsefineError, match="was trained on"):
            predictor(wrong)
    run(f"export r --model {__file__}:Conditioned --out m.onnx")
    names = ("input_kind", "input_image") if form is dict else ("input_0", "input_1")
    feed = dict(zip(names, (kinds.numpy(), images.numpy()), strict=True))
    [found] = onnxruntime.InferenceSession("m.onnx").run(None, feed)
    np.testing.assert_allclose(found, expected, atol=1e-4)


class ReadsComplex(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.last = nn.Conv2d(1, 2, 3, dtype=torch.cfloat), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(torch.view_as_real(self.convolution(x).mean((2, 3))).flatten(1))


@pytest.mark.parametrize("method", ["auto", "progressive"])
@pytest.mark.parametrize("as_loader", [False, True])
def test_complex_inputs_keep_their_imaginary_part(tmp_path, method, as_loader):
    imaginary, labels = bright_or_dark(32)
    inputs = torch.complex(torch.randn_like(imaginary), imaginary)
    data = inputs, labels
    if as_loader:  # Its own collate function has it read afresh.
        data = DataLoader(
            TensorDataset(*data), 8, True, collate_fn=lambda x: torch.utils.data.default_collate(x)
        )
    run = fit(ReadsComplex(), data, steps=30, lr=0.05, method=method, evaluations=1, out=tmp_path)
    assert run.metrics["accuracy"] == 1
    assert torch.equal(cf.load(tmp_path, ReadsComplex())(inputs), labels)


def test_complex_values_are_resampled_part_by_part():
    x = torch.randn(2, 1, 8, 8, dtype=torch.cfloat)
    expected = x.view(2, 1, 4, 2, 4, 2).mean((3, 5))
    torch.testing.assert_close(resample(x, (4, 4), "mean"), expected)


def test_complex_targets_need_a_loss_of_the_users_own():
    inputs = torch.randn(8, 1, 8, 8, dtype=torch.cfloat)
    model, options = (
        nn.Conv2d(1, 1, 1, dtype=torch.cfloat),
        {"steps": 60, "method": "plain", "lr": 0.1},
    )
    with pytest.raises(cf.CoarsefineError, match="targets are complex"):
        fit(model, (inputs, 1j * inputs), **options)
    fit(model, (inputs, 1j * inputs), loss=lambda a, b: (a - b).abs().square().mean(), **options)
    assert abs(model.weight.item() - 1j) < 0.1


@pytest.mark.parametrize("classes", [3, 100])
def test_the_scores_of_classes_are_those_of_torchmetrics(classes):
    inputs, masks = torch.randn(8, 1, 16, 16), torch.randint(classes, (8, 16, 16))
    masks[:, 0] = 255
    run = fit(model := dense(outputs=classes), (inputs, masks), steps=1, method="plain")
    options = {"task": "multiclass", "num_classes": classes, "ignore_index": 255}
    expected = {
        "mean_iou": torchmetrics.JaccardIndex(average="macro", **options)(
            model(inputs), masks
        ).item(),
        "accuracy": torchmetrics.Accuracy(**options)(model(inputs), masks).item(),
    }
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_no_tensor_of_an_evaluation_has_the_square_of_the_classes():
    class Largest(torch.overrides.TorchFunctionMode):
        values = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
            return result

    data = torch.randn(8, 1, 4, 4), torch.arange(2992, 3000)
    with Largest() as largest:
        fit(pooled(outputs=3000), data, steps=1, method="plain")
    assert largest.values < 3000 * 100


def test_a_head_that_is_wider_than_the_classes_is_pointed_out(run):
    with pytest.warns(cf.CoarsefineWarning, match="1,000 outputs.*only run up to 1,"):
        fit(pooled(outputs=1000), bright_or_dark(8), steps=1, method="plain")
    class_folders(Path("d"))
    Path("own.py").write_text("from helpers import pooled\ndef make(): return pooled(2, 5, 3)\n")
    assert "5 outputs, but the data has 2" in run(
        "train d --model own.py:make --steps 1 --out r", 2
    )
