"""From a path to decoded splits with their description."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.kept import Key
from coarsefine.data.patch_size import patch_of
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import excerpts, spread_cells
from coarsefine.data.rows import Array, Rows, first_not_finite, spread_subset
from coarsefine.data.samples import Samples
from coarsefine.data.sources import LONG_SCAN, check_finite
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, NotFiniteError, format_shape, noted_warnings, warn
from coarsefine.io import layouts
from coarsefine.io.arrays.axes import channels_first
from coarsefine.io.catalogue import Catalogue, Pair, Split
from coarsefine.io.description import Description
from coarsefine.io.labels import (
    MAX_GREY_LEVELS,
    binarised,
    ignore_padding,
    is_black_and_white,
    labels_of,
    renumbered,
    scattered_values,
    with_labels,
)
from coarsefine.io.missing import has_recurring_nan
from coarsefine.io.paths import all_files
from coarsefine.io.splits import check_apart, groups_of, validation_mask, warn_of_leaks
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.pairs import (
    check_same_form,
    choose_corruption,
    degraded,
    sample_of_pair,
)
from coarsefine.tasks.task import MULTI_LABEL, VOID, Task, infer_kind

FLOAT_RANGE = 1e18
RUN_SUFFIXES = (".pt", ".safetensors", ".jsonl", ".html", ".yaml", ".partial")
MEASURED_CELLS = 2**23
"""How many cells of a data set of cases give its mean and deviation."""


@dataclass(frozen=True)
class Loaded:
    """The training and validation data, ready for a run."""

    train: Split
    val: Split | None
    description: Description
    catalogue: Catalogue
    val_origin: str | None
    """The split that validates: "val", "test", or "seeded" where it was drawn from train."""
    key: Key
    """It changes if a file or an option does."""


def load(path: Path, options: ReadOptions, store: Store) -> Loaded:
    """Read the data at `path`, split it, and work out its task and scaling."""
    try:
        with noted_warnings() as shown:
            return _load(path, options, store)
    except NotFiniteError as error:
        if options.nodata is not None or options.restoration is not None:
            raise
        found = error
    with warnings.catch_warnings():
        for text in shown:
            warnings.filterwarnings("ignore", re.escape(text))
        loaded = _load(path, replace(options, nodata=math.nan), store)
    if not has_recurring_nan(loaded.train):
        raise NotFiniteError(f"{found} If they are missing cells, add --nodata nan.")
    warn("Several samples hold NaN, which is taken to mean missing cells.")
    return loaded


def _load(path: Path, options: ReadOptions, store: Store) -> Loaded:
    catalogue = layouts.find(path, options, store)
    if "train" not in catalogue.parts:
        raise CoarsefineError(
            f"{path} has no train split, only {', '.join(catalogue.parts)}. Add one."
        )
    _check_task(catalogue, options, path)
    key = _key(path, options, catalogue)
    splits, origin = _splits(catalogue, options)

    for name, split in zip(("train", "val"), splits, strict=False):
        if isinstance(split, tuple) and not catalogue.missing:
            _check_long_arrays(split, name, path, store, key.part(name))

    corruption = None
    if options.restoration is not None:
        splits, corruption = _corrupted(splits, options, store, origin)
    samples = _checked_samples(splits, options, catalogue, origin)
    first = samples.peek(1)
    asked = "field" if corruption else options.task or catalogue.kind
    task = Task(infer_kind(samples, asked), multi_label=asked == MULTI_LABEL)
    painted, values, unlabelled, names = False, None, None, catalogue.class_names
    chosen = catalogue.own_scale, catalogue.channel_axis, catalogue.spacing, catalogue.patch
    key = key.given(catalogue.missing, _finite(options.nodata))
    key = key.given(chosen, corruption, [tuple(tensor.shape) for tensor in first.tensors])
    if task.labelled:
        ignored = catalogue.ignore_index if options.ignore_index is None else options.ignore_index

        def scan() -> list[int]:
            return sorted(set().union(*map(labels_of, splits)))

        labels = set(store.remembered(key.part("labels"), scan) if task.spatial else scan())
        if painted := is_black_and_white(task.kind, labels, ignored):
            labels = {0, 1}
            splits = [binarised(split) for split in splits]
        elif (
            task.spatial and not names and (values := scattered_values(labels, ignored, splits[0]))
        ):
            _warn_of_values(values)
            splits = [renumbered(split, values) for split in splits]
            labels, names = set(range(len(values))), list(map(str, values))
            # What is unlabelled has become padding, since its value may now be a class's number.
            unlabelled, ignored = ignored, None
        task = with_labels(task, labels, ignored, names)
        if (catalogue.padded or unlabelled is not None) and task.spatial:
            if task.ignored is None:
                task = replace(task, ignore_index=VOID if max(labels) < VOID else -1)
            splits = [ignore_padding(split, task) for split in splits]

    train = splits[0]
    # With one scale for both, a network that passes its input on gives the clean values.
    scaled = _some(train, "targets" if corruption and not corruption.paired else "inputs")
    scale = _measure_scale(scaled, "inputs", catalogue.missing)
    dtype = train[0].inputs.dtype if isinstance(train, list) else train[0].dtype
    description = Description(
        task,
        list(first.inputs.shape[1:]),
        list(first.targets.shape[1:]),
        names,
        list(scale.mean),
        list(scale.std),
        channel_axis=catalogue.channel_axis,
        image_dtype=None if catalogue.channel_axis else catalogue.image_dtype or dtype.name,
        painted_masks=painted,
        split_digest=catalogue.parts["train"].digest() if origin == "seeded" else None,
        target_names=catalogue.target_names,
        corruption=corruption,
        rate=catalogue.rate,
        own_scale=catalogue.own_scale,
        patches=isinstance(samples, PatchSamples),
        spacing=catalogue.spacing,
        channel_files=catalogue.channel_files,
        fitting=catalogue.fitting,
        missing=catalogue.missing,
        nodata=_finite(options.nodata) if options.nodata is not None else catalogue.nodata,
        mask_values=values,
        unlabelled_value=unlabelled,
    )
    if not (task.labelled or task.multi_label):
        some = _some(train, "targets")
        some = some.reshape(len(some), description.outputs, -1)
        scale = _measure_scale(some, "targets", catalogue.missing and task.spatial)
        description = replace(description, target_mean=list(scale.mean), target_std=list(scale.std))
    key = key.given(task, painted, values)
    return Loaded(train, splits[1] if origin else None, description, catalogue, origin, key)


def _finite(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value


def _warn_of_values(values: list[int]) -> None:
    unlabelled = " If 255 means unlabelled, add --ignore-index 255." if VOID in values else ""
    warn(
        f"The masks' values {', '.join(map(str, values))} are read as {len(values)} classes, and "
        f"predictions will have the same values.{unlabelled}"
    )


def _key(path: Path, options: ReadOptions, catalogue: Catalogue) -> Key:
    files = [file for file in all_files(path) if file.exists()] if path.is_dir() else [path]
    files += [file for part in catalogue.parts.values() for file in part.files or ()]
    files += catalogue.linked_files
    if options.targets is not None:
        files.append(Path(options.targets).expanduser())
    # A run's own folder may lie within the data's.
    files = [file for file in dict.fromkeys(files) if file.suffix.lower() not in RUN_SUFFIXES]
    # The other options count by their outcome, which is the same when a resumed run gives them.
    names = "input_key", "target_key", "one_per_file", "val_fraction", "split_seed", "group"
    settings = [getattr(options, name) for name in names]
    return replace(Key.of_files(files, "samples", settings), source=str(path.resolve()))


def _splits(catalogue: Catalogue, options: ReadOptions) -> tuple[list[Split], str | None]:
    """Return the training split and any validation split, and where that came from."""
    parts, origin = catalogue.parts, catalogue.validation
    train, groups = parts["train"], groups_of(parts, options.group)
    if origin:
        if groups is not None:
            check_apart(groups, origin)
        return [
            parts[name].load(np.arange(parts[name].count)) for name in ("train", origin)
        ], origin
    held = validation_mask(
        train, options.val_fraction, options.split_seed, None if groups is None else groups["train"]
    )
    splits = [train.load(np.flatnonzero(side)) for side in (~held, held) if side.any()]
    if held.any():
        warn_of_leaks(*splits)
    return splits, "seeded" if held.any() else None


def _check_long_arrays(split: Pair, name: str, path: Path, store: Store, key: Key) -> None:
    """Search the arrays that the reader left for NaN, unless that was done in an earlier run."""
    for role, array in zip(("inputs", "targets"), split, strict=True):
        if array.size > LONG_SCAN / 2 and array.dtype.kind == "f":  # A seeded split has a part.
            scan = partial(check_finite, array, f"{name} {role} in {path}")
            store.remembered(key.part(f"{role} searched for NaN"), scan)


def _corrupted(
    splits: list[Split], options: ReadOptions, store: Store, origin: str | None
) -> tuple[list[Split], Corruption]:
    assert options.restoration is not None
    pairs: list[Pair] = [split for split in splits if isinstance(split, tuple)]
    values = spread_cells(pairs[0][1])
    corruption = choose_corruption(options.restoration, *sample_of_pair(pairs[0]), values)
    check_same_form(corruption, *sample_of_pair(pairs[-1]), f"The {origin} split")
    return [degraded(corruption, pair, store) for pair in pairs], corruption


def _checked_samples(
    splits: list[Split], options: ReadOptions, catalogue: Catalogue, origin: str | None
) -> Samples:
    """Return the training samples as a step will see them, if the splits are alike."""
    train, val = splits[0], splits[-1]
    if isinstance(train, list) or isinstance(val, list):
        assert isinstance(train, list)
        patch = patch_of(train, options.patch_edges, catalogue.spacing)
        return PatchSamples(train, patch, catalogue.missing)
    if options.patch is not None and options.restoration is None:
        raise CoarsefineError(
            "--patch is for masks, fields and restoration, and each of these samples has one class "
            "or vector. Leave it out."
        )
    for part, ours, theirs in zip(("inputs", "targets"), train, val, strict=True):
        if ours.shape[1:] != theirs.shape[1:]:
            raise CoarsefineError(
                f"The {part} are {format_shape(ours.shape[1:])} in train but "
                f"{format_shape(theirs.shape[1:])} in {origin}. Give all splits one shape, or for "
                "masks and fields add --patch."
            )
    targets = train[1]
    if options.task in (None, "classify") and _is_one_hot(targets):
        raise CoarsefineError(
            "The targets look one-hot. Save class numbers, as targets.argmax(1) gives, or ask for "
            "--task regress or multi-label."
        )
    is_unnamed = options.task is None and catalogue.kind != "classify"
    is_one_float = targets.size == len(targets) and targets.dtype.kind == "f"
    if is_unnamed and is_one_float and (targets[:] % 1 == 0).all():
        warn("The targets are whole numbers stored as floats. For classes, add --task classify.")
    elif is_unnamed and _look_like_label_maps(targets):
        warn("The targets are a few whole numbers stored as floats. For masks, add --task segment.")
    return ArraySamples(train)


def _some(split: Split, role: str) -> Array:
    """Return a spread of the "inputs" or "targets", of shape (samples, channels, ...)."""
    if isinstance(split, tuple):
        array = split[0] if role == "inputs" else split[1]
        has_channels = role == "inputs" or array.ndim != split[0].ndim - 1 or array.ndim < 3
        return spread_cells(array if has_channels else channels_first(array, "none"))
    dims = len(split[0].grid)
    blocks = excerpts([getattr(case, role) for case in split], dims, MEASURED_CELLS)
    flat = [block.reshape(*block.shape[:-dims], -1) for _, block in blocks]
    return np.atleast_2d(np.concatenate(flat, -1))[None]


def _check_task(catalogue: Catalogue, options: ReadOptions, path: Path) -> None:
    """Refuse to regress on the numbers that a reader gave to names, colours or padding."""
    kind = catalogue.kind or "classify"
    invented = catalogue.class_names or (catalogue.padded and kind == "segment")
    if invented and options.restoration is None and options.task not in (None, kind):
        raise CoarsefineError(
            f"{path} holds classes, as {catalogue.layout}, so it does not suit --task "
            f"{options.task}. Leave that out, or give the values as a table or as arrays."
        )


def _measure_scale(values: Array, what: str, allows_nan: bool) -> Standardiser:
    if not allows_nan and first_not_finite(values) is not None:
        raise NotFiniteError(f"The {what} hold NaN or infinity. Replace those values.")
    scale = Standardiser.measure(values)
    for mean, std in zip(scale.mean, scale.std, strict=True):
        if std < 1 / FLOAT_RANGE or abs(mean) + std > FLOAT_RANGE:
            raise CoarsefineError(
                f"The {what} have mean {mean:.3g} and deviation {std:.3g}, whose squares do not "
                "fit in 32-bit floats. Save them in units that bring them nearer to 1."
            )
    return scale


def _look_like_label_maps(targets: Rows) -> bool:
    if targets.ndim < 3 or targets.dtype.kind != "f":
        return False
    values = np.unique(targets[:2])
    return 1 < len(values) <= MAX_GREY_LEVELS and not (values % 1).any()


def _is_one_hot(targets: Rows) -> bool:
    if targets.ndim != 2 or targets.shape[1] < 2:
        return False
    targets = spread_subset(targets)
    return bool(((targets != 0).sum(1) == 1).all() and (targets.sum(1) == 1).all())
