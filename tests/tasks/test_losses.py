"""The built-in losses and the Dice score, against MONAI's and torch's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, fit, pooled, waves
from monai.losses import DiceLoss
from monai.metrics import compute_dice

from coarsefine import CoarsefineError
from coarsefine.models.unet import UNet
from coarsefine.runtime.distributed import SINGLE_PROCESS
from coarsefine.tasks import losses
from coarsefine.tasks.class_scores import ClassScores
from coarsefine.tasks.labels import Segmentation

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(3, 4, 5, 6, generator=GENERATOR)
LABELS = torch.randint(4, (3, 5, 6), generator=GENERATOR)
PLAIN = losses.LossOptions(-100)


def test_the_dice_loss_is_monais_over_the_batch():
    options = {"to_onehot_y": True, "softmax": True, "batch": True, "smooth_nr": 1, "smooth_dr": 1}
    expected = DiceLoss(include_background=False, **options)(SCORES, LABELS[:, None])
    torch.testing.assert_close(losses.dice(SCORES, LABELS, PLAIN), expected)


def test_the_focal_loss_follows_its_formula():
    right = SCORES.softmax(1).gather(1, LABELS[:, None])
    expected = (-((1 - right) ** 2) * right.log()).mean()
    torch.testing.assert_close(losses.focal(SCORES, LABELS, PLAIN), expected)


@pytest.mark.parametrize("ignored", [-100, 255, 4])
@pytest.mark.parametrize("loss", losses.FOR_LABELS.values())
def test_ignored_cells_count_as_if_they_were_not_there(loss, ignored):
    scores, labels = F.pad(SCORES, (0, 3), value=7), F.pad(LABELS, (0, 3), value=ignored)
    torch.testing.assert_close(
        loss(scores, labels, losses.LossOptions(ignored)),
        loss(SCORES, LABELS, losses.LossOptions(ignored)),
    )


def test_dice_is_monais_for_each_case_and_class_also_in_pieces():
    predicted, labels = SCORES.argmax(1), LABELS.clone()
    predicted[0][predicted[0] == 3] = labels[0][labels[0] == 3] = labels[1][labels[1] == 2] = 0
    one_hot = (F.one_hot(x, 4).movedim(-1, 1) for x in (predicted, labels))
    expected = compute_dice(*one_hot, include_background=False, ignore_empty=False).double()
    expected[0, 2] = torch.nan  # Neither has the class.
    scores = ClassScores(Segmentation(classes=4, ignore_index=255), "abcd", labels.device)
    scores.add(predicted[:2], labels[:2])
    scores.add(predicted[2:, :2], labels[2:, :2])
    scores.add(predicted[2:, 2:], labels[2:, 2:], continues=True)
    scores.add(predicted[2:], torch.full_like(labels[2:], 255), continues=True)
    torch.testing.assert_close(scores.dice_of_cases()[1], expected, equal_nan=True)
    each = scores.metrics(scores.by_class(SINGLE_PROCESS), SINGLE_PROCESS)[1]
    assert list(each) == ["dice[b]", "dice[c]", "dice[d]"]
    assert list(each.values()) == pytest.approx(expected.nanmean(0).tolist())


def test_the_defaults_learn_a_structure_of_one_cell_in_a_hundred():
    labels = (torch.rand(16, 20, 20) < 0.01).long()
    data = labels[:, None] + 0.15 * torch.randn(16, 1, 20, 20), labels
    model = UNet(2, 1, 2, [16], [1, 1])
    run = fit(model, data, steps=120, method="plain", batch_size=4, evaluations=1)
    assert run.summary["loss"] == "dice-ce"
    assert list(run.metrics) == ["mean_iou", "accuracy", "dice", "loss", "dice[1]"]
    assert run.metrics["dice"] > 0.8


def test_a_named_loss_is_the_one_that_is_reported_and_resumed(tmp_path):
    x = waves(4, (8, 8))
    run = fit(dense(outputs=1), (x, x), loss="l1", steps=2, method="plain", out=tmp_path)
    assert run.metrics["loss"] == pytest.approx(run.metrics["mae"])
    assert fit(dense(outputs=1), (x, x), out=tmp_path, resume=True).metrics == run.metrics
    with pytest.raises(CoarsefineError, match="built-in loss was l1"):
        fit(dense(outputs=1), (x, x), loss="mse", out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "Use cross-entropy or focal"),
        ({"loss": "dice"}, "does not suit the task"),
        ({"loss": "focal", "label_smoothing": 0.1}, "no label_smoothing"),
        ({"loss": "dice_ce"}, "dice-ce"),
    ],
)
def test_a_loss_that_does_not_suit_is_refused(options, message):
    with pytest.raises(CoarsefineError, match=message):
        fit(pooled(), bright_or_dark(4), steps=1, **options)


@pytest.mark.parametrize("name", losses.FOR_MULTI_LABEL)
def test_a_multi_label_loss_leaves_padding_out(name):
    loss, options = losses.FOR_MULTI_LABEL[name], losses.LossOptions(ignored=-100)
    scores, masks = torch.randn(2, 3, 8, requires_grad=True), torch.rand(2, 3, 5).round()
    padded = loss(scores, F.pad(masks, (0, 3), value=torch.nan), options._replace(has_gaps=True))
    cropped = loss(scores[..., :5], masks, options)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, scores)) for x in (padded, cropped)))
