"""NumPy's files: one .npz, a folder of .npy, or one .npy with its targets in another."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from coarsefine.data.description import Description
from coarsefine.data.options import ReadOptions
from coarsefine.data.readers.catalogue import Catalogue, Part
from coarsefine.data.readers.folders import (
    SPLIT_NAMES,
    digest_of,
    entries,
    split_folders,
    subfolders,
    words,
)
from coarsefine.data.sources import check_finite
from coarsefine.errors import CoarsefineError, by, describe, warn
from coarsefine.grids.pyramid import spaced_rows
from coarsefine.grids.store import Array, Store, is_channels_last, take

INPUT_KEYS = ("x", "inputs", "input", "images", "image", "data", "signals", "volumes", "arr_0")
TARGET_KEYS = ("y", "targets", "target", "labels", "label", "masks", "mask", "arr_1")
MOST_CHANNELS = 4
"""An end axis up to this long is taken for channels. Anything else has to be named."""

Named = dict[str, Callable[[], Array]]


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if path.is_file() and path.suffix.lower() == ".npy":
        if options.targets is None:
            raise CoarsefineError(f"{path} holds inputs only. Name their targets with --targets.")
        pairs = {"train": (load(path), load(Path(options.targets)))}
    elif options.targets is not None:
        raise CoarsefineError(f"--targets goes with one .npy file of inputs, and not with {path}.")
    elif named := named_arrays(path):
        pairs = _paired(named, options, path)
    else:
        return None
    if not pairs:
        return None
    if options.size is not None and like is None:
        raise CoarsefineError("--size is for image files. Arrays are read at their own size.")
    first = next(iter(pairs.values()))
    axis: str | None = options.channel_axis
    axis = axis_like(first[0], like, axis) if like else axis or guess_channel_axis(*first)
    names = _class_names([y for _, y in pairs.values()], path)
    parts = {}
    for split, (x, y) in pairs.items():
        if y.ndim == 0 or x.ndim == 0 or len(x) != len(y) or 0 in (x.size, y.size):
            raise CoarsefineError(
                f"The {split} split of {path} has inputs of {by(x.shape)} and targets of "
                f"{by(y.shape)}. Give one target for each input, with samples along the first axis."
            )
        y = y if names is None else np.searchsorted(names, y)
        x = channels_first(x, axis)
        if y.ndim == x.ndim and (axis == "last" or y.shape[1:] == (*x.shape[2:], 1)):
            y = channels_first(y, "last")
        check_finite(x, f"{split} inputs in {path}")
        check_finite(y, f"{split} targets in {path}")
        parts[split] = _part(x, y, store)
    return Catalogue("arrays", parts, class_names=names, channel_axis=axis)


def _class_names(targets: list[Array], path: Path) -> list[str] | None:
    texts = [y for y in targets if y.dtype.kind == "U"]
    if texts and len(texts) < len(targets):
        raise CoarsefineError(f"{path} has text labels in only some splits. Use one kind in all.")
    return sorted({str(name) for y in texts for name in np.unique(y)}) or None


def load(path: Path, key: str | None = None) -> Array:
    """A .npy file mapped into memory, or one array of a .npz file."""
    if key is None and not (path.is_file() and path.suffix.lower() == ".npy"):
        raise CoarsefineError(f"There is no .npy file {path}. Check the path.")
    try:
        if key is None:
            array: Array = np.load(path, mmap_mode="r")
        else:
            with np.load(path) as archive:
                array = archive[key]
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        if array.dtype.kind not in "biufU" or array.dtype == np.longdouble:
            raise ValueError(f"it holds {array.dtype}")
    except Exception as error:
        raise CoarsefineError(
            f"Cannot read {f'{key} in ' if key else ''}{path}: {describe(error)}. "
            "Save it with NumPy as an array of real numbers, all samples in one shape."
        ) from error
    return array


def named_arrays(path: Path) -> Named:
    if path.is_dir():
        found: Named = {}
        for split, folder in split_folders(path).items():
            for file in entries(folder):
                if file.suffix.lower() == ".npy":
                    found[file.stem if folder == path else f"{split}/{file.stem}"] = partial(
                        load, file
                    )
        return found
    if path.suffix.lower() != ".npz":
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise CoarsefineError(
            f"Cannot read {path}: {describe(error)}. Copy it again, or save it with numpy.savez."
        ) from error
    return {key: partial(load, path, key) for key in keys}


def by_split(named: Named, key: str | None, usual: tuple[str, ...]) -> Named:
    """The arrays called `key`, or else by a usual name, as in x_train, train_x or train/x."""
    for wanted in usual if key is None else (key.lower(),):
        found: Named = {}
        for name, array in named.items():
            splits = [SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES]
            rest = [word for word in words(name) if word not in SPLIT_NAMES]
            if name.lower() == wanted or rest == words(wanted):
                found[splits[0] if splits else "train"] = array
        if found:
            return found
    return {}


def _paired(named: Named, options: ReadOptions, path: Path) -> dict[str, tuple[Array, Array]]:
    inputs = by_split(named, options.input_key, INPUT_KEYS)
    targets = by_split(named, options.target_key, TARGET_KEYS)
    if "test" not in targets and len(inputs) > 1:
        inputs.pop("test", None)
    if not inputs and path.is_dir() and subfolders(path):
        return {}  # A stray array beside folders of images.
    if not inputs or inputs.keys() != targets.keys():
        raise CoarsefineError(
            f"Cannot pair inputs with targets in {path}, which holds: {', '.join(named)}. Name "
            "them x and y, with or without _train and _val, or use --input-key and --target-key."
        )
    used = [*inputs.values(), *targets.values()]
    if unread := [name for name, array in named.items() if array not in used]:
        warn(f"These arrays in {path} were not read: {', '.join(unread)}.")
    return {split: (inputs[split](), targets[split]()) for split in inputs}


def guess_channel_axis(inputs: Array, targets: Array) -> str:
    shape = inputs.shape[1:]
    if len(shape) < 2:
        return "none"
    first, last = shape[0] <= MOST_CHANNELS, shape[-1] <= MOST_CHANNELS
    if first != last:
        return "first" if first else "last"
    label_map = targets.dtype.kind in "biu" and targets.ndim > 1
    if not first and len(set(shape)) == 1 and not (label_map and targets.shape[1:] == shape[1:]):
        return "none"
    if label_map and not first:
        fits = {"none": shape, "first": shape[1:], "last": shape[:-1]}
        if len(axes := [axis for axis, grid in fits.items() if targets.shape[1:] == grid]) == 1:
            return axes[0]
    raise CoarsefineError(
        f"A sample is {by(shape)}, which does not tell where its channels are. "
        "Say so with --channel-axis first, last or none."
    )


def axis_like(inputs: Array, like: Description, asked: str | None) -> str:
    """The channel axis that gives samples the channels and axes that a model was trained on."""
    channels, *grid = like.input_shape
    shape = inputs.shape[1:]
    fits = {
        "none": channels == 1 and len(shape) == len(grid),
        "first": len(shape) == len(grid) + 1 and shape[0] == channels,
        "last": len(shape) == len(grid) + 1 and shape[-1] == channels,
    }
    for axis in [asked] if asked else [like.channel_axis or "first", *fits]:
        if fits[axis]:
            return axis
    raise CoarsefineError(
        f"The array holds {len(inputs) if inputs.ndim else 0} samples of {by(shape)}, but the "
        f"model takes samples of {by(like.input_shape)}. Stack samples along the first axis, even "
        "a single one, and check --channel-axis."
    )


def channels_first(array: Array, axis: str) -> Array:
    if array.dtype.kind not in "biuf" or array.ndim < (2 if axis == "none" else 3):
        raise CoarsefineError(
            f"An array of {array.dtype}, {by(array.shape)}, holds no grids of numbers with the "
            f"channel axis {axis!r}. Check --input-key and --channel-axis."
        )
    return {"first": array, "last": np.moveaxis(array, -1, 1), "none": array[:, None]}[axis]


def _part(inputs: Array, targets: Array, store: Store) -> Part:
    def subset(array: Array, rows: Array) -> Array:
        if len(rows) == len(array):
            return array
        kept = store.allocate((len(rows), *array.shape[1:]), array.dtype, is_channels_last(array))
        chunk = max(1, 2**24 // array[:1].size)
        for start in range(0, len(rows), chunk):
            kept[start : start + chunk] = take(array, rows[start : start + chunk])
        return kept

    def digest() -> str:
        rows = spaced_rows(len(inputs), 8)
        return digest_of([str(inputs.shape), inputs[rows].tobytes(), targets[rows].tobytes()])

    classes = targets.dtype.kind in "biu" and targets.size == len(targets)
    return Part(
        len(inputs),
        lambda rows: (subset(inputs, rows), subset(targets, rows)),
        digest,
        np.asarray(targets).reshape(-1) if classes else None,
    )
