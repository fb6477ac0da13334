"""The built-in losses. Those for labels take logits, and leave out the cells that are ignored."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FOCUS = 2
"""The exponent of the focal loss (Lin et al., 2017)."""
EMPTY_CELLS = 1.0
"""Added to both sides of Dice's ratio, so that a class that a batch rightly lacks scores one."""


class LossOptions(NamedTuple):
    """What a built-in loss depends on, apart from the predictions and the targets."""

    ignored: int
    smoothing: float = 0.0
    weights: Tensor | None = None
    """The weight of each class."""
    background: int | None = 0
    scales: Tensor | None = None
    """What each channel of real-valued predictions and targets is divided by."""
    has_gaps: bool = False
    """Whether targets other than labels have cells to leave out, as NaN."""

    def total_weight(self, labels: Tensor) -> Tensor:
        """Return what the labelled cells weigh together. Soft labels are shares of each class."""
        if labels.is_floating_point():
            return (labels if self.weights is None else labels * self.weights).sum()
        counts = labels != self.ignored
        if self.weights is None:
            return counts.sum()
        return (self.weights[labels.masked_fill(~counts, 0)] * counts).sum()


def cross_entropy(scores: Tensor, labels: Tensor, options: LossOptions) -> Tensor:
    return _mean(_cross_entropy(scores, labels, options, "sum"), labels, options)


def focal(scores: Tensor, labels: Tensor, options: LossOptions) -> Tensor:
    each = _cross_entropy(scores, labels, options._replace(weights=None), "none")
    weighted = each if options.weights is None else _cross_entropy(scores, labels, options, "none")
    return _mean((_focus(each) * weighted).sum(), labels, options)


def dice(scores: Tensor, labels: Tensor, options: LossOptions) -> Tensor:
    """Return one less the mean soft Dice of the foreground classes, each over the whole batch."""
    labels, predicted = labels[:, None], scores.softmax(1)
    counts = labels != options.ignored
    numbers = torch.arange(scores.shape[1], device=scores.device).view(-1, *[1] * (scores.ndim - 2))
    if options.background == 0:
        predicted, numbers = predicted[:, 1:], numbers[1:]
    elif (left_out := options.background) is not None:
        predicted = torch.cat([predicted[:, :left_out], predicted[:, left_out + 1 :]], 1)
        numbers = torch.cat([numbers[:left_out], numbers[left_out + 1 :]])
    return _soft_dice(predicted * counts, (labels == numbers) & counts)


def dice_and_cross_entropy(scores: Tensor, labels: Tensor, options: LossOptions) -> Tensor:
    return dice(scores, labels, options) + cross_entropy(scores, labels, options)


def binary_cross_entropy(scores: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    return _binary_mean(_binary_cross_entropies(scores, targets, options), targets, options)


def binary_focal(scores: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    each = _binary_cross_entropies(scores, targets, options)
    return _binary_mean(_focus(each) * each, targets, options)


def binary_dice(scores: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    return _soft_dice(*(_zero_in_gaps(x, targets, options) for x in (scores.sigmoid(), targets)))


def binary_dice_and_cross_entropy(scores: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    return binary_dice(scores, targets, options) + binary_cross_entropy(scores, targets, options)


def without_gaps(
    loss: Callable[[Tensor, Tensor], Tensor], scores: Tensor, targets: Tensor
) -> Tensor:
    """Return one of `FOR_VALUES` over the cells whose target is not NaN."""
    gaps = targets.isnan()
    mean = loss(scores.masked_fill(gaps, 0), targets.masked_fill(gaps, 0))
    return mean * gaps.numel() / (~gaps).sum().clamp(min=1)


def _binary_cross_entropies(scores: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    filled = _zero_in_gaps(targets, targets, options)
    return F.binary_cross_entropy_with_logits(scores, filled, reduction="none")


def _binary_mean(each: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    if not options.has_gaps:
        return each.mean()
    return _zero_in_gaps(each, targets, options).sum() / (~targets.isnan()).sum().clamp(min=1)


def _zero_in_gaps(values: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    return values.masked_fill(targets.isnan(), 0) if options.has_gaps else values


def _cross_entropy(scores: Tensor, labels: Tensor, options: LossOptions, reduction: str) -> Tensor:
    return F.cross_entropy(
        scores,
        labels,
        options.weights,
        ignore_index=-100 if labels.is_floating_point() else options.ignored,
        reduction=reduction,
        label_smoothing=options.smoothing,
    )


def _mean(total: Tensor, labels: Tensor, options: LossOptions) -> Tensor:
    weight = options.total_weight(labels)
    return total / weight.masked_fill(weight == 0, 1)


def _focus(cross_entropies: Tensor) -> Tensor:
    return (-torch.expm1(-cross_entropies)) ** FOCUS


def _soft_dice(predicted: Tensor, truth: Tensor) -> Tensor:
    axes = [0, *range(2, predicted.ndim)]
    shared, total = (predicted * truth).sum(axes), predicted.sum(axes) + truth.sum(axes)
    return 1 - ((2 * shared + EMPTY_CELLS) / (total + EMPTY_CELLS)).mean()


FOR_LABELS = {
    "cross-entropy": cross_entropy,
    "dice": dice,
    "dice-ce": dice_and_cross_entropy,
    "focal": focal,
}
FOR_MULTI_LABEL = {
    "cross-entropy": binary_cross_entropy,
    "dice": binary_dice,
    "dice-ce": binary_dice_and_cross_entropy,
    "focal": binary_focal,
}
SCALED = "scaled-mse"
"""Its predictions and targets are first divided by the deviation of their channel."""
FOR_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    SCALED: F.mse_loss,
}
FOR_MAPS_ONLY, SMOOTHED = ("dice", "dice-ce"), ("cross-entropy", "dice-ce")
