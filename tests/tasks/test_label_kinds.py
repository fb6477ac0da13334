"""Weighted classes, soft labels, several labels a sample, and the figures for each class."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, events, fit, picture, pooled, save, waves, weights
from monai.losses import DiceLoss
from monai.metrics import DiceMetric, ROCAUCMetric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.functional import auroc, confusion_matrix, f1_score

import coarsefine as cf

QUICK = {"steps": 3, "method": "plain", "evaluations": 1}
X = waves(12, (8, 8))
Y = torch.tensor([0] * 8 + [1] * 3 + [2])
MASKS = torch.bucketize(X, torch.tensor([-0.3, 0.3]))


@pytest.mark.parametrize("given", ["balanced", [0.5, 4 / 3, 4]])
def test_class_weights_train_as_torchs_weighted_loss_does_also_with_accumulation(given):
    options = QUICK | {"optimizer": lambda p: torch.optim.SGD(p, 0.1)}
    ours, theirs = (nn.Sequential(*dense(), nn.AdaptiveAvgPool2d(1), nn.Flatten()) for _ in "ab")
    run = fit(ours, (X, Y), class_weights=given, batch_size=4, accumulate=3, **options)
    loss = nn.CrossEntropyLoss(torch.tensor([0.5, 4 / 3, 4]))
    expected = fit(theirs, (X, Y), loss=loss, batch_size=12, **options)
    torch.testing.assert_close(weights(ours), weights(theirs))
    assert run.metrics["loss"] == pytest.approx(expected.metrics["loss"])


def test_the_figures_of_each_class_are_torchmetrics(tmp_path):
    run = fit(model := pooled(outputs=3), (X, Y), out=tmp_path, metrics=None, **QUICK)
    arguments = model.eval()(X).detach(), Y, "multiclass"
    each = f1_score(*arguments, num_classes=3, average=None)
    assert [run.metrics[f"f1[{n}]"] for n in range(3)] == pytest.approx(each.tolist())
    assert run.metrics["macro_f1"] == pytest.approx(each.mean().item())
    [seen] = events(tmp_path, "inspection")
    assert seen["classes"]["confusion"] == confusion_matrix(*arguments, num_classes=3).tolist()
    worst = F.cross_entropy(*arguments[:2], reduction="none").argsort(descending=True)
    assert [one["sample"] for one in seen["worst"]] == worst[:6].tolist()


def test_monais_metrics_are_taken():
    model, data = pooled(), bright_or_dark(8)
    run = fit(model, data, metrics=[ROCAUCMetric()], batch_size=3, **QUICK)
    expected = auroc(model.eval()(data[0]).detach().softmax(1)[:, 1], data[1], "binary")
    assert run.metrics["ROCAUCMetric"] == pytest.approx(expected.item())
    metrics = [DiceMetric(include_background=False, ignore_empty=True, reduction="mean_batch")]
    data = X[:2].repeat(2, 1, 1, 1), torch.arange(256).view(4, 8, 8) % 3
    theirs, ours = (fit(dense(), data, metrics=m, **QUICK).metrics for m in (metrics, None))
    assert theirs["DiceMetric"] == pytest.approx(ours["dice"])


def test_label_maps_stored_as_floats_keep_their_metrics_and_their_labels():
    def loss(outputs, targets):
        assert not (targets % 1).any()
        return DiceLoss(to_onehot_y=True, softmax=True)(outputs, targets)

    options = {"loss": loss, "steps": 4, "method": cf.Progressive([2])}
    as_floats, as_integers = (fit(dense(), (X, y), **options) for y in (MASKS.float(), MASKS))
    assert as_floats.metrics == pytest.approx(as_integers.metrics)
    assert "dice" in as_floats.metrics


@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_mixup_in_a_collate_function_gives_soft_labels(loss):
    def mixup(items):
        x, y = default_collate(items)
        y = F.one_hot(y, 2).float()
        return 0.7 * x + 0.3 * x.roll(1, 0), 0.7 * y + 0.3 * y.roll(1, 0)

    loader = DataLoader(TensorDataset(*bright_or_dark(16)), 8, shuffle=True, collate_fn=mixup)
    run = fit(pooled(), loader, bright_or_dark(8, seed=1), loss=loss, steps=20, lr=0.05)
    assert (run.summary["data"]["task"]["kind"], run.metrics["accuracy"]) == ("classify", 1)


@pytest.mark.parametrize("options", [{"loss": "dice-ce"}, {"loss": nn.BCEWithLogitsLoss()}])
def test_a_mask_may_have_a_channel_for_each_class(options):
    model, masks = dense(outputs=2), torch.cat([X > 0, X > -0.5], 1).float()
    run = fit(model, (X[:1], masks[:1]), **options, **QUICK)
    found, due = (model(X[:1]) > 0)[0].flatten(1), masks[0].flatten(1)
    expected = 2 * (found * due).sum(1) / (found.sum(1) + due.sum(1))
    assert [run.metrics["dice[0]"], run.metrics["dice[1]"]] == pytest.approx(expected.tolist())


class Constant(nn.Module):
    def __init__(self, value, last=lambda x: x):
        super().__init__()
        self.bias, self.last = nn.Parameter(torch.tensor([value])), last

    def forward(self, x):
        return self.last(self.bias.expand(len(x), 1))


@pytest.mark.parametrize(
    ("model", "loss", "accuracy"),
    [
        (Constant(0.3), F.binary_cross_entropy_with_logits, 0.75),
        (Constant(0.3), F.binary_cross_entropy, 0.25),
        (Constant(0.3), F.mse_loss, 0.25),
        (Constant(-0.3, torch.sigmoid), lambda x, y: -(x * y).mean(), 0.25),
    ],
)
def test_logits_and_probabilities_are_told_apart_once(model, loss, accuracy):
    data = X[:4], torch.tensor([1, 1, 1, 0])
    run = fit(model, data, loss=lambda x, y: loss(x[:, 0], y.float()), lr=1e-6, **QUICK)
    assert run.metrics["accuracy"] == accuracy


@pytest.mark.parametrize("separator", [" ", "|", ";", ", "])
def test_tags_in_a_table_are_several_labels(run, tmp_path, separator):
    tags = [["road"], ["water"], ["crop"], ["road", "water"], ["crop", "road", "water"]] * 2
    rows = [f'{n}.png,"{separator.join(some)}"' for n, some in enumerate(tags)]
    [save(tmp_path / f"d/{n}.png", picture((8, 8), n)) for n in range(10)]
    (tmp_path / "d/t.csv").write_text("\n".join(["file,tags", *rows]))
    assert json.loads(run("inspect d --json"))["classes"] == ["crop", "road", "water"]
    if separator == " ":
        assert len(json.loads(run("inspect d --json --task classify"))["classes"]) == 5
        run("train d --steps 1 --method plain --out r")
        assert "F1 of each class: crop" in run("evaluate r d --split all")
        run("predict r d --out p.csv --probabilities")
        table = np.genfromtxt("p.csv", delimiter=",", names=True)
        assert table.dtype.names == ("sample", "crop", "road", "water")
        np.testing.assert_allclose(table["road"], cf.load("r")("d", True)[:, 1], rtol=1e-5)


def test_probabilities_with_nothing_else_to_go_by_are_regressed_with_a_warning():
    torch.manual_seed(0)
    data = torch.randn(16, 1, 8), torch.randn(16, 3).softmax(1)
    model = nn.Sequential(nn.Conv1d(1, 3, 8), nn.Flatten())
    with pytest.warns(cf.CoarsefineWarning, match="add up to one"):
        assert "mse" in cf.fit(model, data, steps=1, method="plain").metrics
    assert "accuracy" in cf.fit(model, data, steps=1, method="plain", task="classify").metrics


def test_a_mask_of_one_class_may_lack_its_channel_axis_on_both_sides():
    masks, options = (X[:, 0] > 0).float(), QUICK | {"task": "multi-label"}
    run = fit(nn.Sequential(*dense(outputs=1), nn.Flatten(1, 2)), (X, masks), **options)
    expected = fit(dense(outputs=1), (X, masks[:, None]), **options)
    assert run.metrics == pytest.approx(expected.metrics)


def test_several_labels_may_come_from_a_head_that_leaves_its_pooled_axes():
    tags, options = F.one_hot(Y).float(), QUICK | {"task": "multi-label"}
    run = fit(nn.Sequential(*dense(), nn.AdaptiveAvgPool2d(1)), (X, tags), **options)
    flat = nn.Sequential(*dense(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert run.metrics == pytest.approx(fit(flat, (X, tags), **options).metrics)


def test_a_multi_label_task_goes_by_that_name_in_errors_and_the_report(tmp_path):
    data, options = (X, F.one_hot(Y).float()), QUICK | {"task": "multi-label"}
    with pytest.raises(cf.CoarsefineError, match="does not suit the task 'multi-label'"):
        fit(pooled(outputs=3), data, loss="mse", **options)
    fit(pooled(outputs=3), data, out=tmp_path, **options)
    assert "<dt>Task</dt><dd>multi-label" in (tmp_path / "report.html").read_text()


def test_whole_numbers_that_are_not_classes_get_a_report(tmp_path):
    def loss(output, counts):
        return F.poisson_nll_loss(output[:, 0], counts.float())

    model, counts = pooled(outputs=1), torch.arange(12)
    run = fit(model, (X, counts), loss=loss, out=tmp_path, **QUICK)
    assert run.metrics == pytest.approx({"loss": loss(model.eval()(X), counts).item()})
    assert (tmp_path / "report.html").exists()
