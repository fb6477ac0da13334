"""The built-in losses. Those for labels take logits, and leave out the cells that are ignored."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FOCUS = 2
"""The exponent of the focal loss (Lin et al., 2017)."""
EMPTY_CELLS = 1.0
"""Added to both sides of Dice's ratio, so that a class that a batch rightly lacks scores one."""


def cross_entropy(scores: Tensor, labels: Tensor, ignored: int, smoothing: float) -> Tensor:
    total = F.cross_entropy(
        scores, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
    )
    return total / (labels != ignored).sum().clamp(min=1)


def focal(scores: Tensor, labels: Tensor, ignored: int, smoothing: float) -> Tensor:
    each = F.cross_entropy(scores, labels, ignore_index=ignored, reduction="none")
    return ((-torch.expm1(-each)) ** FOCUS * each).sum() / (labels != ignored).sum().clamp(min=1)


def dice(scores: Tensor, labels: Tensor, ignored: int, smoothing: float) -> Tensor:
    """Return one less the mean soft Dice of the classes from 1 on, each over the whole batch."""
    classes, labels = scores.shape[1], labels[:, None]
    counts = labels != ignored
    numbers = torch.arange(1, classes, device=scores.device).view(-1, *[1] * (scores.ndim - 2))
    truth, predicted = (labels == numbers) & counts, scores.softmax(1)[:, 1:] * counts
    axes = [0, *range(2, scores.ndim)]
    shared, total = (predicted * truth).sum(axes), predicted.sum(axes) + truth.sum(axes)
    return 1 - ((2 * shared + EMPTY_CELLS) / (total + EMPTY_CELLS)).mean()


def dice_and_cross_entropy(
    scores: Tensor, labels: Tensor, ignored: int, smoothing: float
) -> Tensor:
    return dice(scores, labels, ignored, 0) + cross_entropy(scores, labels, ignored, smoothing)


FOR_LABELS = {
    "cross-entropy": cross_entropy,
    "dice": dice,
    "dice-ce": dice_and_cross_entropy,
    "focal": focal,
}
FOR_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"mse": F.mse_loss, "l1": F.l1_loss}
FOR_MAPS_ONLY, SMOOTHED = ("dice", "dice-ce"), ("cross-entropy", "dice-ce")
