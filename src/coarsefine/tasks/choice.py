"""Chooses the task where the user has not, and checks that the options suit it."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from coarsefine.config.restoration import RESTORATIONS
from coarsefine.config.training import TrainConfig
from coarsefine.data.patches import PATCH_PADDING
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, check_choice, format_shape, warn
from coarsefine.grids.resample import is_integer
from coarsefine.tasks import losses
from coarsefine.tasks.base import Task
from coarsefine.tasks.kinds import KINDS, task_from
from coarsefine.tasks.label_values import VOID, label_values
from coarsefine.tasks.multi_label import MULTI_LABEL
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.tables import is_target_table


def task_of(
    samples: Samples,
    asked: Any = None,
    output_shape: tuple[int, ...] | None = None,
    corruption: Corruption | None = None,
    follows_grid: bool = False,
) -> Task:
    """Return the task that was `asked` for, or else the one that the targets imply."""
    kind = infer_kind(samples, "field" if corruption else asked, output_shape, follows_grid)
    return task_from({"kind": kind, "multi_label": asked == MULTI_LABEL}, corruption)


def inferred_task(
    config: TrainConfig,
    train: Samples,
    val: Samples | None,
    output_shape: tuple[int, ...],
    follows_grid: bool = False,
) -> Task:
    """Return the task that was asked for, or that the loss, the targets and the output imply."""
    asked, targets = config.task, train.peek(2).targets
    first = train.peek(1)
    declared = (config.kinds or {}).get(first.entries[first.input_count].name)
    if asked is None and declared in ("boxes", "points", "other") and targets[0].numel() > 1:
        asked = "regress"
    is_like_output = targets[0].numel() == math.prod(output_shape)
    has_channels = targets.ndim > 2 and is_like_output and output_shape[0] > 1
    if asked is None and config.loss in losses.FOR_MAPS_ONLY:
        asked = MULTI_LABEL if has_channels else "segment"
    if asked is None and _are_soft_labels(targets):
        has_numbers = val is not None and val.peek(1).targets.numel() == 1
        is_cross_entropy = config.loss in ("cross-entropy", F.cross_entropy)
        if has_numbers or is_cross_entropy or isinstance(config.loss, nn.CrossEntropyLoss):
            asked = "classify"
        elif config.loss is None and _are_soft_labels(train.peek(8).targets):
            warn(
                "Each target's values add up to one, as the probabilities of classes do, but they "
                "are read as numbers to regress. Set the task (--task) to classify or regress."
            )
    task = task_of(train, asked, output_shape, follows_grid=follows_grid)
    if task.multi_label and config.user_loss is None:
        some = train.peek(8).targets
        some = some[some != PATCH_PADDING] if train.pads else some
        if (some < 0).any() or (some > 1).any():
            raise CoarsefineError(
                f"A multi-label target has a 0 or 1 for each class, but these run up to "
                f"{some.nan_to_num().max():g}. For class numbers use the task classify or segment."
            )
    # Under a user-supplied loss this only adds metrics, so it is safe to guess.
    if asked is None and config.user_loss and is_like_output and not task.labelled:
        return task_from({"kind": task.kind, "multi_label": _are_binary(train.peek(8).targets)})
    return task


def infer_kind(
    samples: Samples,
    asked: Any = None,
    output_shape: tuple[int, ...] | None = None,
    follows_grid: bool = False,
) -> str:
    """Return the task's kind, from the targets' dtype and shape and one sample's output shape.

    A kind that was `asked` for is checked against the targets instead. `follows_grid` says that
    the output is known to change its shape with the input's.
    """
    first = samples.peek(1)
    inputs, targets = first.inputs, first.targets
    dims = inputs.ndim - 2
    shape = tuple(targets.shape[1:])
    single = shape in ((), (1,))
    gridded = len(shape) >= dims and not single
    if asked == MULTI_LABEL:
        is_map = gridded and (dims > 1 or len(shape) == 2 or shape == tuple(inputs.shape[2:]))
        return "field" if is_map else "regress"
    if asked == "classify" and _are_soft_labels(targets):
        return asked
    if asked is not None:
        check_choice(
            "task",
            asked,
            [*KINDS, MULTI_LABEL, *RESTORATIONS],
        )
        one_map = gridded and (len(shape) == dims or math.prod(shape[:-dims]) == 1)
        if not {"classify": single, "regress": True, "segment": one_map, "field": gridded}[asked]:
            raise CoarsefineError(
                f"A target is {format_shape(shape)}, which does not suit the task {asked!r} on "
                f"inputs of {format_shape(inputs.shape[1:])}. Check that the targets are of that "
                "kind."
            )
        return asked
    integers = is_integer(targets)
    if single:
        return "classify" if integers else "regress"
    if dims == 1 and len(shape) == 1:
        # (samples, k) is a vector, unless it runs along the signal.
        gridded = len(output_shape) == 2 if output_shape else shape == tuple(inputs.shape[2:])
    if not gridded or (output_shape is not None and len(output_shape) < dims):
        return "regress"
    has_model = output_shape is not None
    if not (integers or follows_grid) and is_target_table(shape, first.grid, has_model):
        return "regress"
    if math.prod(shape[:-dims]) > 1:
        return "field"
    if not integers:
        # With a score for each of several classes, whole numbers are labels in any type.
        has_scores = output_shape is not None and len(output_shape) > dims and output_shape[0] > 1
        some = samples.peek(4).targets.real.nan_to_num()
        return "segment" if has_scores and some.any() and not (some % 1).any() else "field"
    one_output = output_shape is not None and (len(output_shape) == dims or output_shape[0] == 1)
    if one_output:
        values = label_values([samples.peek(16).targets], check=False)
        return "field" if len(values - {VOID, PATCH_PADDING}) > 3 else "segment"
    return "segment"


def _are_soft_labels(targets: Tensor) -> bool:
    """Return whether each row divides one among the classes, as mixup's do."""
    if targets.ndim != 2 or targets.shape[1] < 2 or not targets.is_floating_point():
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all())


def _are_binary(targets: Tensor) -> bool:
    """Return whether 0 and 1 both occur and nothing else does, apart from NaN."""
    return not targets.is_complex() and set(targets.nan_to_num().unique()[:3].tolist()) == {0, 1}


def check_options(config: TrainConfig, task: Task) -> None:
    """Refuse the options that would have no effect on this task."""
    if config.ignore_index is not None and not task.labelled:
        raise CoarsefineError(
            f"ignore_index is for labels, and the task is {task.name!r}. "
            "Mask those targets in a loss of your own."
        )
    if config.label_smoothing and not task.labelled:
        raise CoarsefineError(
            f"label_smoothing (--label-smoothing) is for labels, and the task is {task.name!r}. "
            "Leave it out."
        )
    if isinstance(name := config.loss, str):
        usable = [n for n in task.loss_functions if task.spatial or n not in losses.FOR_MAPS_ONLY]
        if name not in usable:
            raise CoarsefineError(
                f"The loss {name} does not suit the task {task.name!r}. Use {' or '.join(usable)}, "
                "or set the task."
            )
        if config.label_smoothing and name not in losses.SMOOTHED:
            raise CoarsefineError(f"The loss {name} takes no label_smoothing. Leave that out.")
    if config.label_smoothing and config.user_loss is not None:
        raise CoarsefineError(
            "label_smoothing is for the default loss. Leave it out and smooth in your own, as "
            f"CrossEntropyLoss(label_smoothing={config.label_smoothing}) does."
        )
