from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import bright_or_dark, dense, fit, grids, pooled, waves, weights
from torch import nn
from torch.optim import SGD

import coarsefine as cf

GRIDS = [(101,), (27, 38), (17, 20, 23)]


@pytest.mark.parametrize("grid", GRIDS)
def test_classes(grid):
    model, (x, y) = pooled(len(grid)), bright_or_dark(20, grid, seed=1)
    run = fit(
        model,
        bright_or_dark(16, grid),
        (x, y),
        method="progressive",
        steps=30,
        lr=0.03,
        batch_size=8,
    )
    assert len(grids(run)) > 2
    assert grids(run)[-1] == grid
    loss = F.cross_entropy(model.eval()(x), y).item()
    expected = {"accuracy": 1, "balanced_accuracy": 1, "macro_f1": 1, "loss": loss}
    expected |= {"f1[0]": 1, "f1[1]": 1}
    assert run.metrics == pytest.approx(expected, rel=1e-4)


def test_balanced_accuracy_is_the_mean_recall_of_the_classes_that_occur():
    x, y = torch.randn(60, 1, 8, 8), torch.tensor([0] * 50 + [2] * 10)
    run = fit(model := pooled(outputs=4), (x, y), (x, y), steps=20, method="plain")
    right = (model.eval()(x).argmax(1) == y).double()
    recalls = right[:50].mean().item(), right[50:].mean().item()
    assert run.metrics["balanced_accuracy"] == pytest.approx(sum(recalls) / 2)
    assert run.metrics["balanced_accuracy"] != pytest.approx(run.metrics["accuracy"])


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_vectors(shape):
    x, labels = bright_or_dark()
    y = (2.0 * labels - 1).view(-1, *[1] * len(shape)).expand(-1, *shape)
    run = fit(pooled(outputs=max((1, *shape))), (x, y), steps=60, lr=0.03)
    each = [f"rmse[{i}]" for i in range(y[0].numel())] if y[0].numel() > 1 else []
    assert list(run.metrics) == ["mse", "mae", "loss", *each]
    assert run.metrics["mse"] < 0.1


@pytest.mark.parametrize("grid", GRIDS)
def test_label_maps_with_an_ignored_value(grid):
    x = waves(12, grid)
    y = (x[:, 0] > 0).long().masked_fill(x[:, 0].abs() < 0.2, 7)
    y[0] = 7
    model = dense(len(grid), outputs=2)
    run = fit(model, (x, y), method="progressive", ignore_index=7, steps=60, lr=0.03, batch_size=1)
    assert len(grids(run)) > 2
    guess, kept = model(x).argmax(1), y != 7
    ious = [
        ((guess == c) & (y == c)).sum() / (((guess == c) | (y == c)) & kept).sum() for c in (0, 1)
    ]
    assert run.metrics["mean_iou"] == pytest.approx(np.mean(ious))
    assert run.metrics["mean_iou"] > 0.95
    assert run.metrics["loss"] == pytest.approx(
        F.cross_entropy(model(x), y, ignore_index=7).item(), rel=1e-3
    )


@pytest.mark.parametrize(
    ("void", "loss"),
    [
        (255, None),
        (9, nn.CrossEntropyLoss(ignore_index=9)),
        (9, partial(F.cross_entropy, ignore_index=9)),
        (9, lambda out, y: F.cross_entropy(out, y, ignore_index=9)),
    ],
)
def test_the_ignored_value_is_found(void, loss):
    x = waves(8)
    y = (x[:, 0] > 0).to(torch.uint8).masked_fill(x[:, 0].abs() < 0.2, void)
    y[0] = void
    run = fit(dense(), (x, y), loss=loss, steps=10, batch_size=1)
    assert run.summary["data"]["task"]["ignore_index"] == void


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("scale", [1, 2])
def test_fields_also_on_a_finer_grid(grid, scale):
    model = nn.Sequential(dense(len(grid), outputs=1), nn.Upsample(scale_factor=scale))
    y = -waves(8, tuple(scale * edge for edge in grid))
    run = fit(model, (waves(8, grid), y), method="progressive", steps=50, lr=0.03, batch_size=2)
    assert len(grids(run)) > 2
    assert run.metrics["mse"] < 0.05


def test_one_logit_means_two_classes():
    assert fit(pooled(outputs=1), bright_or_dark(), steps=30, lr=0.03).metrics["accuracy"] == 1
    x = waves(8)
    assert fit(dense(outputs=1), (x, x > 0), steps=60, lr=0.03).metrics["mean_iou"] > 0.9


def test_an_output_that_is_not_a_bare_tensor():
    class Wrapped(nn.Sequential):
        def forward(self, x):
            return {"extra": None, "logits": super().forward(x)}

    assert fit(Wrapped(*pooled()), bright_or_dark(), steps=30, lr=0.03).metrics["accuracy"] == 1


def test_metrics_of_the_users_own():
    model, (x, y) = pooled(), bright_or_dark(50)
    metrics = {
        "margin": lambda out, y: (out[:, 1] - out[:, 0]).mean(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=2),
    }
    run = fit(model, (x, y), steps=30, lr=0.03, metrics=metrics)
    margin = metrics["margin"](model.eval()(x), y).item()
    assert (run.metrics["margin"], run.metrics["f1"]) == pytest.approx((margin, 1), abs=1e-4)


def test_a_loss_that_knows_nothing_of_the_ignored_value_still_leaves_it_out():
    x = waves(8)
    y, results = (x[:, 0] * 1.4 + 1.5).long(), []
    for loss in (F.cross_entropy, None):
        model = dense()
        fit(model, (x, y), loss=loss, ignore_index=0, steps=5, optimizer=SGD, lr=0.1)
        results.append(weights(model))
    torch.testing.assert_close(*results)


def test_outputs_of_the_users_loss_are_not_misjudged():
    x, y = bright_or_dark()
    options = {"steps": 40, "lr": 0.03}
    model = nn.Sequential(pooled(outputs=1), nn.Sigmoid())
    run = fit(
        model, (x, y), loss=lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()), **options
    )
    assert run.metrics["accuracy"] == 1
    run = fit(pooled(outputs=1), (x, y[:, None].float()), loss=nn.BCEWithLogitsLoss(), **options)
    assert next(iter(run.metrics)) == "loss"


def test_augment_moves_targets_by_their_task_and_not_their_shape():
    x = waves(8, (32,))
    run = fit(nn.Conv1d(1, 1, 1), (x, x[:, 0]), steps=150, lr=0.05, augment=cf.Augment())
    assert run.metrics["mse"] < 1e-3
    points, seen = torch.arange(8.0).view(4, 2).expand(48, 4, 2), []
    model = nn.Sequential(pooled(outputs=8), nn.Unflatten(1, (4, 2)))

    def loss(outputs, targets):
        seen.append(targets)
        return F.mse_loss(outputs, targets)

    fit(
        model,
        (bright_or_dark()[0], points),
        loss=loss,
        task="regress",
        steps=5,
        augment=cf.Augment(),
    )
    assert (torch.cat(seen) == points[0]).all()


def test_the_default_loss_halves_the_weight_of_each_further_output():
    class Deep(nn.Conv2d):
        def forward(self, x):
            fine = super().forward(x)
            return [fine, F.avg_pool2d(fine, 2)] if self.training else fine

    x, y, model = waves(4), waves(4, seed=1), Deep(1, 1, 1, bias=False)
    fine, coarse = model(x)
    loss = (2 * F.mse_loss(fine, y) + F.mse_loss(coarse, F.avg_pool2d(y, 2))) / 3
    due = model.weight - torch.autograd.grad(loss, model.weight)[0]
    constant = {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 9)}
    fit(model, (x, y), steps=1, method="plain", optimizer=torch.optim.SGD, lr=1, **constant)
    torch.testing.assert_close(model.weight, due)
