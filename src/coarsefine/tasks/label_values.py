"""Finds the labels in some targets, and checks them against the model's classes."""

from collections.abc import Iterable, Sequence, Set

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError, warn
from coarsefine.tasks.base import Task

VOID = 255
"""What segmentation data sets customarily paint on unlabelled cells."""
WIDE_HEAD = 1.5
"""A small set may lack its last few classes, but not so many that the head is this much wider."""


def label_values(chunks: Iterable[Tensor], check: bool = True) -> set[int]:
    """Return the distinct labels in some targets. With `check`, they must be whole numbers."""
    found: set[int] = set()
    for chunk in chunks:
        if chunk.dtype == torch.uint8:
            values = chunk.flatten().bincount().nonzero().flatten()
        else:
            values = chunk.unique()
        if check and values.is_floating_point():
            fractions = values[values != values.round()]
            if len(fractions):
                raise CoarsefineError(
                    f"Labels must be whole numbers; found {fractions[0].item():g}. "
                    "For continuous targets choose the task 'regress' or 'field'."
                )
        found.update(int(value) for value in values.tolist())
    return found


def check_labels(task: Task, labels: set[int], name: str) -> None:
    """Raise if a label is not one of the task's classes, or if all are ignored."""
    if task.classes is None:
        return
    if outside := sorted(v for v in labels - {task.ignore_index} if not 0 <= v < task.classes):
        raise CoarsefineError(
            f"{name} has the label {outside[-1]}, but the model tells apart {task.classes} "
            f"classes, numbered 0 to {task.classes - 1}. Renumber the labels, give the model more "
            f"outputs, or set ignore_index to {outside[-1]} if it means unlabelled."
        )
    if labels == {task.ignore_index}:
        raise CoarsefineError(
            f"Every label of {name} is the ignored value {task.ignore_index}. Change ignore_index."
        )


def check_head_width(task: Task, labels: Set[int], names: Sequence[str] | None) -> None:
    """Point out a model that tells apart more classes than the data has."""
    if task.classes is None or not labels:
        return
    if names and task.classes != len(names):
        raise CoarsefineError(
            f"The model has {task.classes:,} outputs, but the data has {len(names):,} classes. "
            "Give its last layer one output for each class."
        )
    highest = max(labels - {task.ignore_index})
    if not names and task.classes > max(2, WIDE_HEAD * (highest + 1)):
        warn(
            f"The model has {task.classes:,} outputs, but the labels only run up to {highest:,}, "
            "so it may predict classes that do not exist. Give its last layer one for each class."
        )
