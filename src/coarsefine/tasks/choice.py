"""Chooses the task and the built-in loss where the user has not, and checks their options."""

import math
from dataclasses import replace

import torch.nn.functional as F
from torch import nn

from coarsefine.config.training import TrainConfig
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, warn
from coarsefine.tasks import losses
from coarsefine.tasks.task import MULTI_LABEL, Task, are_soft_labels, are_zeros_and_ones, infer_kind

MOSTLY = 0.9
"""If one class has this share of a label map's cells, cross-entropy is slow to find the others."""


def inferred_task(
    config: TrainConfig, train: Samples, val: Samples | None, output_shape: tuple[int, ...]
) -> Task:
    """Return the task that was asked for, or that the loss, the targets and the output imply."""
    asked, targets = config.task, train.peek(2).targets
    is_like_output = targets[0].numel() == math.prod(output_shape)
    has_channels = targets.ndim > 2 and is_like_output and output_shape[0] > 1
    if asked is None and config.loss in losses.FOR_MAPS_ONLY:
        asked = MULTI_LABEL if has_channels else "segment"
    if asked is None and are_soft_labels(targets):
        has_numbers = val is not None and val.peek(1).targets.numel() == 1
        is_cross_entropy = config.loss in ("cross-entropy", F.cross_entropy)
        if has_numbers or is_cross_entropy or isinstance(config.loss, nn.CrossEntropyLoss):
            asked = "classify"
        elif config.loss is None and are_soft_labels(train.peek(8).targets):
            warn(
                "Each target's values add up to one, as the probabilities of classes do, but they "
                "are read as numbers to regress. Set the task (--task) to classify or regress."
            )
    task = Task(infer_kind(train, asked, output_shape), multi_label=asked == MULTI_LABEL)
    if task.multi_label and config.own_loss is None:
        some = train.peek(8).targets
        if (some < 0).any() or (some > 1).any():
            raise CoarsefineError(
                f"A multi-label target has a 0 or 1 for each class, but these run up to "
                f"{some.nan_to_num().max():g}. For class numbers use the task classify or segment."
            )
    # Under the user's own loss this only adds metrics, so it is safe to guess.
    if asked is None and config.own_loss and is_like_output and not task.labelled:
        task = replace(task, multi_label=are_zeros_and_ones(train.peek(8).targets))
    return task


def built_in_loss(config: TrainConfig, task: Task, train: Samples) -> str:
    """Return the name of the loss that was asked for, or of the one that suits the targets."""
    if isinstance(config.loss, str):
        return config.loss
    if task.multi_label:
        return "dice-ce" if task.spatial else "cross-entropy"
    if task.kind != "segment":
        return "cross-entropy" if task.labelled else "mse"
    if train.oversamples_rare_classes:
        return "dice-ce"
    labels = train.peek(max(2, min(32, 2**22 // train.peek(1).targets.numel()))).targets
    counts = labels[labels != task.ignore_index].unique(return_counts=True)[1]
    return "dice-ce" if len(counts) and counts.max() >= MOSTLY * counts.sum() else "cross-entropy"


def check_options(config: TrainConfig, task: Task) -> None:
    """Refuse the options that would have no effect on this task."""
    if config.ignore_index is not None and not task.labelled:
        raise CoarsefineError(
            f"ignore_index is for labels, and the task is {task.kind!r}. "
            "Mask those targets in a loss of your own."
        )
    if config.label_smoothing and not task.labelled:
        raise CoarsefineError(
            f"label_smoothing (--label-smoothing) is for labels, and the task is {task.kind!r}. "
            "Leave it out."
        )
    if isinstance(name := config.loss, str):
        has_labels = task.labelled or task.multi_label
        if (name in losses.FOR_LABELS) != has_labels or (
            name in losses.FOR_MAPS_ONLY and not task.spatial
        ):
            names = losses.FOR_LABELS if has_labels else losses.FOR_VALUES
            usable = [n for n in names if task.spatial or n not in losses.FOR_MAPS_ONLY]
            raise CoarsefineError(
                f"The loss {name} does not suit the task {task.kind!r}. Use {' or '.join(usable)}, "
                "or set the task."
            )
        if config.label_smoothing and name not in losses.SMOOTHED:
            raise CoarsefineError(f"The loss {name} takes no label_smoothing. Leave that out.")
    if config.label_smoothing and config.own_loss is not None:
        raise CoarsefineError(
            "label_smoothing is for the default loss. Leave it out and smooth in your own, as "
            f"CrossEntropyLoss(label_smoothing={config.label_smoothing}) does."
        )
