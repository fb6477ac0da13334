"""From the values in a data set's labels to classes that are numbered from 0."""

from dataclasses import dataclass, replace

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.columns import stacked
from coarsefine.data.disk_cache import Key
from coarsefine.data.rows import is_small
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.catalogue import Catalogue, Split
from coarsefine.io.folders.masks import are_colours
from coarsefine.io.labels import (
    binarised,
    ignore_padding,
    is_black_and_white,
    labels_of,
    renumbered,
    rows_with_classes,
    scattered_values,
    with_labels,
)
from coarsefine.io.mask_contents import inferred_background, named_background, numbers_objects
from coarsefine.tasks.base import Task
from coarsefine.tasks.label_values import VOID

FEWEST_OBJECT_LABELS = 4


@dataclass(frozen=True)
class Classes:
    """The splits with their labels as class numbers, and what `Description` records of that."""

    task: Task
    splits: list[Split]
    names: list[str] | None = None
    painted: bool = False
    values: list[int] | None = None
    unlabelled: int | None = None
    first_label: int = 0
    rows_of_untrained: list[int] | None = None
    """Validation samples that have the classes which no training sample has."""


def read_classes(
    task: Task,
    splits: list[Split],
    catalogue: Catalogue,
    options: ReadOptions,
    store: Store,
    key: Key,
) -> Classes:
    """Return the classes of a task that has any, and otherwise the splits as they are."""
    found = Classes(task, splits, catalogue.class_names)
    if not task.has_label_maps and (options.objects or options.background is not None):
        raise CoarsefineError("--background and --objects are for masks. Leave them out.")
    if not task.labelled:
        return replace(found, rows_of_untrained=_rows_of_untrained_tags(task, splits))
    ignored = catalogue.ignore_index if options.ignore_index is None else options.ignore_index

    def scan() -> list[list[int]]:
        return [sorted(labels_of(split)) for split in splits]

    each = store.remembered(key.part("labels"), scan) if task.spatial else scan()
    labels, untrained = set().union(*each), set(each[-1]) - {*each[0], ignored}
    if task.spatial and options.objects is None and len(labels) >= FEWEST_OBJECT_LABELS:
        _check_not_objects(found, ignored, store, key)
    if options.objects:
        found, ignored = _as_objects(found, labels, ignored)
        labels, untrained = {0, 1}, set()
    elif is_black_and_white(task, labels, ignored):
        found, labels = replace(found, splits=[*map(binarised, splits)], painted=True), {0, 1}
    elif (
        task.spatial
        and not found.names
        and (values := scattered_values(labels, ignored, splits[0]))
    ):
        _warn_of_values(values)
        numbered = [renumbered(split, values) for split in splits]
        found = replace(found, splits=numbered, names=[*map(str, values)], values=values)
        # What is unlabelled has become padding, since its value may now be a class's number.
        found, labels, ignored = replace(found, unlabelled=ignored), set(range(len(values))), None
    task = with_labels(task, labels, ignored, found.names)
    if not found.names and min(labels - {task.ignore_index}, default=0) == 1:
        found = replace(found, first_label=1)
    if untrained := untrained - {task.ignore_index}:
        found = replace(found, rows_of_untrained=rows_with_classes(splits[-1], untrained, False))
    if (catalogue.padded or found.unlabelled is not None) and task.spatial:
        if task.ignored is None:
            task = replace(task, ignore_index=VOID if max(labels) < VOID else -1)
        found = replace(found, splits=[ignore_padding(split, task) for split in found.splits])
    if task.spatial:
        task = replace(task, background=_background(replace(found, task=task), options))
    return replace(found, task=task)


def mask_values_of(task: Task, names: list[str] | None, painted: bool) -> list[str]:
    """Return each class as the option `background` names it."""
    return names or (["0", str(VOID)] if painted else [*map(str, range(task.classes or 0))])


def _background(found: Classes, options: ReadOptions) -> int | None:
    names = mask_values_of(found.task, found.names, found.painted)
    if options.background is not None:
        return named_background(options.background, names)
    return inferred_background(found.splits[0], names, found.task.ignore_index)


def _check_not_objects(found: Classes, ignored: int | None, store: Store, key: Key) -> None:
    if found.names and not are_colours(found.names):
        return  # The data names its classes.
    key = key.part("objects").given(ignored)
    if store.remembered(key, lambda: numbers_objects(found.splits[0], ignored)):
        remedy = "Save them in black and white" if found.names else "Add --objects"
        raise CoarsefineError(
            "The masks seem to give each object its own value, as instance masks do, and a "
            "network cannot learn such numbering. Add --no-objects if the values are classes. "
            f"{remedy} to tell all objects from the background."
        )


def _as_objects(
    found: Classes, labels: set[int], ignored: int | None
) -> tuple[Classes, int | None]:
    """Return the classes 0 and 1, and the label that is ignored."""
    if found.names:
        raise CoarsefineError("--objects is for masks of numbers, with 0 for the background.")
    # Where a count of objects runs through 255, that is one of them.
    if ignored is None and found.task.default_ignore_index(labels) == VOID:
        ignored = VOID
    return replace(found, splits=[binarised(split, ignored) for split in found.splits]), ignored


def _rows_of_untrained_tags(task: Task, splits: list[Split]) -> list[int] | None:
    train, val = splits[0], splits[-1]
    if not (task.categorical and not task.spatial and is_small(tags := stacked(train[1]))):
        return None
    untrained = np.flatnonzero(~np.atleast_1d(tags[:].any(0)))
    return rows_with_classes(val, set(untrained.tolist()), True) if len(untrained) else None


def _warn_of_values(values: list[int]) -> None:
    unlabelled = " If 255 means unlabelled, add --ignore-index 255." if VOID in values else ""
    warn(
        f"The masks' values {', '.join(map(str, values))} are read as {len(values)} classes, and "
        f"predictions will have the same values.{unlabelled}"
    )
