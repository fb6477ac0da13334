"""From a path to decoded splits with their description."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.rows import Rows, mapped, spread_subset
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.io import layouts
from coarsefine.io.catalogue import PADDING, Catalogue
from coarsefine.io.description import Description
from coarsefine.io.splits import validation_mask
from coarsefine.tasks.restoration.pairs import (
    check_same_form,
    choose_corruption,
    degraded,
    sample_of_pair,
)
from coarsefine.tasks.task import VOID, Task, default_ignore_index, infer_kind, label_values

Pair = tuple[Rows, Rows]
"""The inputs and targets of one split."""
MAX_CLASSES = 100_000
MAX_SHADES = 64
FLOAT_RANGE = 1e18


@dataclass(frozen=True)
class Loaded:
    """The training and validation data, ready for a run."""

    train: Pair
    val: Pair | None
    description: Description
    catalogue: Catalogue
    val_origin: str | None
    """The split that validates: "val", "test", or "seeded" where it was drawn from train."""


def load(path: Path, options: ReadOptions, store: Store) -> Loaded:
    """Read the data at `path`, split it, and work out its task and scaling."""
    catalogue = layouts.find(path, options, store)
    parts = catalogue.parts
    if "train" not in parts:
        raise CoarsefineError(f"{path} has no train split, only {', '.join(parts)}. Add one.")
    _check_task(catalogue, options, path)
    origin = catalogue.validation
    held = validation_mask(
        parts["train"], 0 if origin else options.val_fraction, options.split_seed
    )
    splits = [parts["train"].load(np.flatnonzero(~held))]
    if origin:
        splits.append(parts[origin].load(np.arange(parts[origin].count)))
    elif held.any():
        origin = "seeded"
        splits.append(parts["train"].load(np.flatnonzero(held)))

    corruption = None
    kind = options.task or catalogue.kind
    if (restoration := options.restoration) is not None:
        corruption = choose_corruption(restoration, *sample_of_pair(splits[0]))
        check_same_form(corruption, *sample_of_pair(splits[-1]), f"The {origin} split")
        splits = [degraded(corruption, pair, store) for pair in splits]
        kind = "field"

    inputs, targets = splits[0]
    for part, train, other in zip(("inputs", "targets"), splits[0], splits[-1], strict=True):
        if train.shape[1:] != other.shape[1:]:
            raise CoarsefineError(
                f"The {part} are {format_shape(train.shape[1:])} in train but "
                f"{format_shape(other.shape[1:])} in {origin}. Give all splits one shape."
            )
    if options.task in (None, "classify") and _is_one_hot(targets):
        raise CoarsefineError(
            "The targets look one-hot. Save class numbers, as targets.argmax(1) gives, or ask for "
            "--task regress."
        )
    kind = infer_kind(ArraySamples((inputs, targets)), kind)
    task = Task(kind)
    painted = False
    if task.labelled:
        labels = set().union(*map(labels_of, splits)) - {PADDING}
        if painted := is_black_and_white(kind, labels, options.ignore_index):
            labels = {0, 1}
            splits = [binarised(pair) for pair in splits]
        task = _with_labels(task, labels, options.ignore_index, catalogue.class_names)
        if catalogue.padded and task.spatial:
            if task.ignored is None:
                task = replace(task, ignore_index=VOID if max(labels) < VOID else -1)
            splits = [ignore_padding(pair, task) for pair in splits]
    elif options.task is None and targets.size == len(targets) and (targets[:] % 1 == 0).all():
        warn("The targets are whole numbers stored as floats. For classes, add --task classify.")
    # With one scale for both, a network that passes its input on gives the clean values.
    scale = _measure_scale(targets if corruption and not corruption.paired else inputs, "inputs")
    description = Description(
        task,
        list(inputs.shape[1:]),
        list(targets.shape[1:]),
        catalogue.class_names,
        list(scale.mean),
        list(scale.std),
        channel_axis=catalogue.channel_axis,
        image_dtype=None if catalogue.channel_axis else inputs.dtype.name,
        painted_masks=painted,
        split_digest=parts["train"].digest() if origin == "seeded" else None,
        target_names=catalogue.target_names,
        corruption=corruption,
        rate=catalogue.rate,
        own_scale=catalogue.own_scale,
    )
    if not task.labelled:
        some = spread_subset(targets)
        scale = _measure_scale(some.reshape(len(some), description.outputs, -1), "targets")
        description = replace(description, target_mean=list(scale.mean), target_std=list(scale.std))
    val = splits[1] if origin else None
    return Loaded(splits[0], val, description, catalogue, origin)


def _check_task(catalogue: Catalogue, options: ReadOptions, path: Path) -> None:
    """Refuse to regress on the numbers that a reader gave to names, colours or padding."""
    kind = catalogue.kind or "classify"
    invented = catalogue.class_names or (catalogue.padded and kind == "segment")
    if invented and options.restoration is None and options.task not in (None, kind):
        raise CoarsefineError(
            f"{path} holds classes, as {catalogue.layout}, so it does not suit --task "
            f"{options.task}. Leave that out, or give the values as a table or as arrays."
        )


def _measure_scale(values: Rows, what: str) -> Standardiser:
    scale = Standardiser.measure(values)
    for mean, std in zip(scale.mean, scale.std, strict=True):
        if std < 1 / FLOAT_RANGE or abs(mean) + std > FLOAT_RANGE:
            raise CoarsefineError(
                f"The {what} have mean {mean:.3g} and deviation {std:.3g}, whose squares do not "
                "fit in 32-bit floats. Save them in units that bring them nearer to 1."
            )
    return scale


def labels_of(pair: Pair) -> set[int]:
    """Return the distinct values of the targets."""
    return label_values(ArraySamples(pair).all_targets())


def is_black_and_white(kind: str, labels: set[int], ignore_index: int | None) -> bool:
    """Return whether masks mark their one class as 255, and so have to be read as 0 and 1."""
    return kind == "segment" and VOID in labels and labels <= {0, VOID} and ignore_index != VOID


def binarised(pair: Pair) -> Pair:
    """Return the pair with every label above 0 turned into 1."""
    return pair[0], mapped(pair[1], lambda masks: np.minimum(masks, 1))


def ignore_padding(pair: Pair, task: Task) -> Pair:
    """Return the pair with the padding around smaller masks marked as unlabelled."""
    return pair[0], mapped(
        pair[1], lambda masks: np.where(masks == PADDING, task.ignore_index, masks)
    )


def _is_one_hot(targets: Rows) -> bool:
    if targets.ndim != 2 or targets.shape[1] < 2:
        return False
    targets = spread_subset(targets)
    return bool(((targets != 0).sum(1) == 1).all() and (targets.sum(1) == 1).all())


def _are_shades(labels: set[int]) -> bool:
    """Return whether the labels look like shades of grey.

    Many classes and an unlabelled 255 leave a gap below 255, and shades of grey do not.
    """
    spans = len(labels) > MAX_SHADES and (min(labels), max(labels)) == (0, VOID)
    return spans and max(labels - {VOID}) > 0.9 * VOID


def _with_labels(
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
        ignore_index = default_ignore_index(task.kind, labels)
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
    if not names and len(labels) < classes / 4:
        raise CoarsefineError(
            f"The labels run up to {classes - 1}, but only {len(labels)} values occur. Number the "
            "classes from 0, or use --ignore-index for an unlabelled value, or --task regress or "
            "field for measurements."
        )
    return replace(task, classes=classes, ignore_index=ignore_index)
