"""From a path to decoded splits with their description."""

import math
import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from coarsefine.config.options import values_of
from coarsefine.config.reading import CORRUPTING, ReadOptions
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.cases import open_cases
from coarsefine.data.columns import some_samples, spread_values
from coarsefine.data.disk_cache import Key
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.intensity_range import MEASURED_SAMPLES, quantile_range
from coarsefine.data.patch_size import patch_of
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import spread_cells
from coarsefine.data.rows import (
    Array,
    Rows,
    first_not_finite,
    spaced_rows,
    spread_subset,
    spread_together,
)
from coarsefine.data.samples import Samples
from coarsefine.data.sources import LONG_SCAN, check_finite
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, NotFiniteError, each_warning_once, format_shape, warn
from coarsefine.io import formats, layouts
from coarsefine.io.catalogue import Catalogue, Pair, Split, spatial_axes, stacked_pair
from coarsefine.io.classes import mask_values_of, read_classes
from coarsefine.io.description import Description
from coarsefine.io.keys import key_of, one_look_at_each_file
from coarsefine.io.labels import MAX_GREY_LEVELS
from coarsefine.io.missing import finite_or_none, has_recurring_nan
from coarsefine.io.paths import all_files, one_listing
from coarsefine.io.read_settings import DEFAULT_CHOICES
from coarsefine.io.splits import Division, Splitter
from coarsefine.tasks.choice import infer_kind
from coarsefine.tasks.kinds import task_from
from coarsefine.tasks.multi_label import MULTI_LABEL
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.pairs import (
    check_same_form,
    choose_corruption,
    degraded,
)

FLOAT_RANGE = 1e18
RUN_FILE = re.compile(r".*\.(pt|safetensors|jsonl|html|yaml|partial)|summary\.json|split\.npz")
COUNTED_BY_OUTCOME = {
    *("task", "ignore_index", "patch", "size", "spacing", "nodata", "own_scale", "channel_axis"),
    *("keep_aspect", "channel_names", "dimensions", "background", *DEFAULT_CHOICES, *CORRUPTING),
    *("val_fraction", "split_seed", "group"),
}
"""The options for which a cache key has what they led to, since a resumed run spells them out."""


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
    """It changes with the samples of either split, and with all that decides their values."""
    record: SplitRecord
    rows_of_untrained: list[int] | None
    """As in `Classes`."""
    options: dict[str, Any]
    """The options under which these files are read the same again."""
    scored_files: list[str] | None
    """The file of each sample of `val`, or else of `train`, if each has its own."""


class EarlierSplit(Protocol):
    """The split of a run that is being resumed, or that a new one starts from."""

    @property
    def is_resumed(self) -> bool: ...

    def record(self, splitter: Splitter) -> SplitRecord | None: ...


def load(
    path: Path, options: ReadOptions, store: Store, earlier: EarlierSplit | None = None
) -> Loaded:
    """Read the data at `path`, split it, and work out its task and scaling."""
    with each_warning_once(), one_look_at_each_file():
        try:
            return _load(path, options, store, earlier)
        except NotFiniteError as error:
            if options.nodata is not None or options.restoration is not None:
                raise
            found = error
        loaded = _load(path, replace(options, nodata=math.nan), store, earlier)
    if not has_recurring_nan(loaded.train):
        raise NotFiniteError(f"{found} If they are missing cells, add --nodata nan.")
    warn("Several samples hold NaN, which is taken to mean missing cells.")
    return loaded


def reading_options(data: Description, size: list[int] | None) -> dict[str, Any]:
    """Return the options under which data that was read with this `size` is read the same again."""
    options = data.task_options() | data.choices
    options |= {name: getattr(data, name) for name in ("own_scale", "channel_axis")}
    if size is None:  # A size by itself resamples nothing.
        options["spacing"] = data.spacing
    options |= {"nodata": data.missing_value, "ignore_index": None}
    if data.task.kind == "segment":
        names = mask_values_of(data.task, data.class_names, data.painted_masks)
        background = data.task.background
        options["background"] = "none" if background is None else names[background]
        if not (data.painted_masks or data.mask_values):
            options["ignore_index"] = data.task.ignored
    if data.image_dtype is not None and not (data.corruption or data.patches or data.pads):
        options["size"] = data.input_shape[1:]
    options["keep_aspect"] = data.keeps_aspect
    return options


def open_splitter(
    path: Path, options: ReadOptions, store: Store, like: Description | None = None
) -> Splitter:
    """Find the samples at `path`, without decoding them."""
    named = [path] if options.targets is None else [path, Path(options.targets)]
    data_paths = tuple(str(one.expanduser().resolve()) for one in named)
    if store.disk is not None:
        store.disk.data_paths = data_paths
    with one_listing():
        catalogue = layouts.find(path, options, store, like)
        key = replace(_key(path, options, catalogue), data_paths=data_paths)
    return Splitter(catalogue, options, store, key)


def _load(path: Path, options: ReadOptions, store: Store, earlier: EarlierSplit | None) -> Loaded:
    splitter = open_splitter(path, options, store)
    if "train" not in (parts := splitter.catalogue.parts):
        raise CoarsefineError(f"{path} has no train split, only {', '.join(parts)}. Add one.")
    _check_task(splitter.catalogue, options, path)
    record = None if earlier is None else earlier.record(splitter)
    if record is not None and earlier is not None and earlier.is_resumed:
        loaded = _decoded(path, splitter, splitter.divide_again(record), store)
    else:
        loaded = _newly_divided(path, splitter, record, store)
    for part in parts.values():
        part.decoded.clear()
    return loaded


def _newly_divided(
    path: Path, splitter: Splitter, record: SplitRecord | None, store: Store
) -> Loaded:
    needed_rows: list[int] = []
    while True:
        # Which classes a mask has is known only once it is decoded, so a split may take two draws.
        division = splitter.divide(record, needed_rows)
        loaded = _decoded(path, splitter, division, store)
        if loaded.val_origin != "seeded" or not loaded.rows_of_untrained:
            return loaded
        needed_rows += division.val_rows[loaded.rows_of_untrained].tolist()


def _decoded(path: Path, splitter: Splitter, division: Division, store: Store) -> Loaded:
    catalogue, options = splitter.catalogue, splitter.options
    splits, origin = [catalogue.parts["train"].load(division.train_rows)], None
    if len(division.val_rows):
        splits.append(catalogue.parts[catalogue.validation or "train"].load(division.val_rows))
        origin = catalogue.validation or "seeded"
    key = splitter.key.given(division.train_rows, division.val_rows)

    for name, split in zip(("train", "val"), splits, strict=False):
        if not (catalogue.patches or catalogue.missing):
            _check_long_arrays(stacked_pair(split), name, path, store, key.part(name))

    corruption = None
    if options.restoration is not None:
        splits, corruption = _corrupted(splits, options, store, origin)
    samples = _checked_samples(splits, options, catalogue, origin)
    first = samples.peek(1)
    asked = "field" if corruption else options.task or catalogue.kind
    task = task_from({"kind": infer_kind(samples, asked), "multi_label": asked == MULTI_LABEL})
    key = key.given(corruption, [tuple(tensor.shape) for tensor in first.tensors])
    classes = read_classes(task, splits, catalogue, options, store, key)
    task, splits = classes.task, classes.splits

    train = inputs, targets = splits[0]
    dims = spatial_axes(train)
    # With one scale for both, a network that passes its input on gives the clean values.
    scaled = spread_values(targets if corruption and not corruption.paired else inputs, dims)
    scale = _measure_scale(scaled, "inputs", catalogue.missing)
    measured = some_samples(inputs, spaced_rows(len(inputs), MEASURED_SAMPLES))
    settings = catalogue.settings()
    settings["choices"] = DEFAULT_CHOICES | catalogue.choices | {"objects": bool(options.objects)}
    settings["choices"]["nodata_tags"] = options.nodata_tags is not False
    dtype = catalogue.image_dtype or inputs.dtype.name
    settings["image_dtype"] = None if catalogue.channel_axis else dtype
    if options.nodata is not None:
        settings["nodata"] = finite_or_none(options.nodata)
    description = Description(
        task,
        list(first.inputs.shape[1:]),
        list(first.targets.shape[1:]),
        classes.names,
        list(scale.mean),
        list(scale.std),
        painted_masks=classes.painted,
        corruption=corruption,
        first_label=classes.first_label,
        mask_values=classes.values,
        unlabelled_value=classes.unlabelled,
        input_range=quantile_range(measured),
        **settings,
    )
    if not (task.labelled or task.multi_label):
        some = spread_values(targets, dims)
        some = some.reshape(len(some), description.outputs, -1)
        scale = _measure_scale(some, "targets", catalogue.missing and task.spatial)
        description = replace(description, target_mean=list(scale.mean), target_std=list(scale.std))
    key = key.given(task, classes.painted, classes.values, description.choices)
    val, untrained = splits[1] if origin else None, classes.rows_of_untrained
    chosen = reading_options(description, options.size) | {"patch": catalogue.patch}
    part = catalogue.parts["train"]
    if part.arrays is None and part.files and not formats.is_array(part.files[0]):
        chosen["channel_axis"] = None  # For such files the option says what their pages are.
    rows = division.val_rows if origin else division.train_rows
    part, files = catalogue.parts[(origin and catalogue.validation) or "train"], None
    if part.files and len(set(part.files)) == part.count and corruption is None:
        files = [os.path.relpath(part.files[row], path) for row in rows.tolist()]
    return Loaded(
        train, val, description, catalogue, origin, key, division.record, untrained, chosen, files
    )


def _key(path: Path, options: ReadOptions, catalogue: Catalogue) -> Key:
    """Return a key of each split's samples in their order, and of all that decides their values."""
    files, listed = [path], {file for part in catalogue.parts.values() for file in part.files or ()}
    if path.is_dir():  # A run's own folder may lie within the data's.
        files = [f for f in all_files(path) if f not in listed and not RUN_FILE.fullmatch(f.name)]
        files = [*filter(Path.exists, files)]
    if options.targets is not None:
        files.append(Path(options.targets).expanduser())
    facts = values_of(catalogue)
    files += facts.pop("linked_files")
    del facts["notes"]
    samples = []
    for name, part in facts.pop("parts").items():
        part_files = [*dict.fromkeys(part.files or ())]
        samples.append((name, part.count, len(part_files), part.labels, part.vectors))
        files += part_files
    given = {k: v for k, v in values_of(options).items() if k not in COUNTED_BY_OUTCOME}
    given["targets"] = options.targets is not None
    key = key_of(files, "samples", (samples, facts, given, finite_or_none(options.nodata)))
    return replace(key, source=str(path.resolve()))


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
    pairs = [stacked_pair(split) for split in splits]
    inputs, targets = spread_together(pairs[0])
    corruption = choose_corruption(options.restoration, inputs, targets, spread_cells(pairs[0][1]))
    inputs, targets = spread_together(pairs[-1])
    check_same_form(corruption, inputs, targets, f"The {origin} split")
    return [degraded(corruption, pair, store) for pair in pairs], corruption


def _checked_samples(
    splits: list[Split], options: ReadOptions, catalogue: Catalogue, origin: str | None
) -> Samples:
    """Return the training samples as a step will see them, if the splits are alike."""
    if catalogue.patches:
        cases = open_cases(splits[0], "train", None)
        patch = patch_of(cases, options.patch_edges, catalogue.spacing)
        return PatchSamples(cases, patch, catalogue.missing)
    train, val = stacked_pair(splits[0]), stacked_pair(splits[-1])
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
