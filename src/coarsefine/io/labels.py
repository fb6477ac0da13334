"""The labels in a data set: which there are, whether they are sound, and renumbering them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from coarsefine.data.columns import blocks_of, map_values
from coarsefine.data.regions import WHOLE, samples_of
from coarsefine.data.rows import Array, as_tensor
from coarsefine.errors import CoarsefineError
from coarsefine.io.catalogue import PADDING, Split, spatial_axes
from coarsefine.tasks.base import Task
from coarsefine.tasks.label_values import VOID, label_values

MAX_CLASSES = 100_000
MAX_SHADES, MAX_GREY_LEVELS = 64, 48
THIN = 0.15
"""A value lies along edges if less than this share of its cells equal their neighbours."""
SCANNED_CELLS = 2**32
"""Of larger label maps only a spread is read to find the classes."""


def label_chunks(split: Split) -> Iterator[Tensor]:
    """Yield the targets piece by piece."""
    blocks = blocks_of(split[1], spatial_axes(split), SCANNED_CELLS)
    return (as_tensor(np.array(block)) for block in blocks)


def labels_of(split: Split) -> set[int]:
    """Return the distinct values of the targets, padding left out."""
    return label_values(label_chunks(split)) - {PADDING}


def relabelled(split: Split, change: Callable[[Array], Array]) -> Split:
    """Return the split with `change` applied to each label as it is read."""
    return split[0], map_values(split[1], change)


def is_black_and_white(task: Task, labels: set[int], ignore_index: int | None) -> bool:
    """Return whether masks mark their one class as 255, and so have to be read as 0 and 1."""
    return task.has_label_maps and VOID in labels and labels <= {0, VOID} and ignore_index != VOID


def binarised(split: Split, ignored: int | None = None) -> Split:
    """Return the split with every label above 0 turned into 1, but for the `ignored` one."""
    return relabelled(split, lambda masks: np.where(masks == ignored, masks, np.minimum(masks, 1)))


def rows_with_classes(split: Split, classes: set[int], multi_label: bool) -> list[int]:
    """Return for each of `classes` the first sample that has it."""
    rows = []
    for row, target in enumerate(samples_of(split[1])):
        values = np.asarray(target[WHOLE])
        found = np.flatnonzero(values) if multi_label else np.unique(values)
        if not classes.isdisjoint(found.tolist()):
            rows.append(row)
            if not (classes := classes.difference(found.tolist())):
                break
    return rows


def ignore_padding(split: Split, task: Task) -> Split:
    """Return the split with the padding around smaller masks marked as unlabelled."""
    return relabelled(split, lambda masks: np.where(masks == PADDING, task.ignore_index, masks))


def scattered_values(labels: set[int], ignore_index: int | None, split: Split) -> list[int] | None:
    """Return the classes' values, if label maps mark them by grey levels such as 0, 128 and 255.

    One high value beside classes that are numbered from 0 is likelier to mean unlabelled.
    """

    def are_sparse(values: set[int]) -> bool:
        return len(values) < (max(values) + 1) / 4

    values = labels - {ignore_index}
    if not 2 <= len(values) <= MAX_GREY_LEVELS or min(values) < 0:
        return None
    lower = values - {max(values)}
    if not are_sparse(lower if len(lower) > 1 else values):
        return None
    if len(values) > 2 and _has_smoothed_edges(next(label_chunks(split)).numpy()):
        raise CoarsefineError(
            f"The masks hold {len(values)} values, most of them only along edges, which were "
            "probably smoothed. Save them with one flat value a class."
        )
    return sorted(values)


def renumbered(split: Split, values: list[int]) -> Split:
    """Return the split with each of `values` replaced by its place, and others by `PADDING`."""
    known, dtype = np.array(values), np.int16 if len(values) < 2**15 else np.int32

    def change(masks: Array) -> Array:
        numbers = np.searchsorted(known, masks).clip(max=len(known) - 1)
        return np.where(known[numbers] == masks, numbers.astype(dtype), PADDING)

    return relabelled(split, change)


def _has_smoothed_edges(masks: Array) -> bool:
    """Return whether the commonest value fills areas, and most others only lines."""
    is_flat = masks[..., 1:] == masks[..., :-1]
    if masks.ndim > 2:
        is_flat = is_flat[..., 1:, :] & (masks[..., 1:, 1:] == masks[..., :-1, 1:])
    inner = masks[..., 1:, 1:] if masks.ndim > 2 else masks[..., 1:]
    values, counts = np.unique(inner, return_counts=True)
    shares = np.array([is_flat[inner == value].mean() for value in values])
    return bool(shares[counts.argmax()] > 0.5 and (shares < THIN).sum() > len(values) / 2)


def _are_shades(labels: set[int]) -> bool:
    """Return whether the labels look like shades of grey.

    Many classes and an unlabelled 255 leave a gap below 255, and shades of grey do not.
    """
    spans = len(labels) > MAX_SHADES and (min(labels), max(labels)) == (0, VOID)
    return spans and max(labels - {VOID}) > 0.9 * VOID


def with_labels(
    task: Task, labels: set[int], ignore_index: int | None, names: list[str] | None
) -> Task:
    """Return `task` with its number of classes and its ignored label, if the labels are sound."""
    if ignore_index is None and task.spatial and _are_shades(labels):
        raise CoarsefineError(
            f"The masks hold {len(labels)} values from 0 to 255, so their edges were probably "
            "smoothed. Save them with one flat value a class, or add --ignore-index 255 if there "
            "are so many classes."
        )
    if ignore_index is None:
        ignore_index = task.default_ignore_index(labels)
    labels -= {ignore_index}
    if len(labels) < 2:
        raise CoarsefineError(
            f"The data has {len(labels)} class, and training needs two or more. "
            "Check the path and --ignore-index."
        )
    if min(labels) < 0 or max(labels) >= MAX_CLASSES:
        outlier = min(labels) if min(labels) < 0 else max(labels)
        raise CoarsefineError(
            f"The label {outlier} is out of range: classes are numbered from 0. Renumber them, use "
            f"--ignore-index {outlier} if it means unlabelled, or --task regress for measurements."
        )
    classes = len(names) if names else max(labels) + 1
    if max(labels) >= classes:
        raise CoarsefineError(
            f"The data has the label {max(labels)}, but names only {classes} classes, from 0. Name "
            f"it in dataset.json, or use --ignore-index {max(labels)} if it means unlabelled."
        )
    if not names and len(labels) < classes / 4:
        raise CoarsefineError(
            f"The labels run up to {classes - 1}, but only {len(labels)} values occur. Number the "
            "classes from 0, or use --ignore-index for an unlabelled value, or --task regress or "
            "field for measurements."
        )
    return replace(task, classes=classes, ignore_index=ignore_index)
