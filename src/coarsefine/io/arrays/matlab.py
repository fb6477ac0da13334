"""MATLAB's files of version 7.3. They are HDF5, with each array's axes reversed."""

from pathlib import Path

import h5py
import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.hdf5 import datasets, opened, readable
from coarsefine.data.rows import Array, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.arrays import naming
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.limits import ARCHIVE_BYTES, check_limit


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not holds(path):
        return None
    keys = _keys(path)
    pairs = naming.paired(keys, options, path)
    naming.warn_of_unpaired(keys, pairs, path, options)
    arrays: dict[str, tuple[Rows, Rows]] = {}
    for split, (x_key, y_key) in pairs.items():
        x, y = _samples_first(_read(path, x_key), _read(path, y_key), f"{x_key} in {path}")
        # MATLAB keeps labels as doubles.
        labels = options.task in (None, "classify", "segment") and not (y % 1).any()
        arrays[split] = x, y.astype(np.int32) if labels and y.dtype.kind == "f" else y
    groups = {s: _read(path, key).ravel() for s, key in naming.groups(keys, options).items()}
    return catalogue_of("MATLAB", arrays, path, options, like, groups)


def holds(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".mat"


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[Array, None]:
    """Return the samples to predict for, along the first axis."""
    x = _read(path, naming.only_input(_keys(path), key, path))
    wanted = sorted(edge for edge in like.input_shape if edge > 1)
    ends = [end for end in (-1, 0) if sorted(n for n in np.delete(x.shape, end) if n > 1) == wanted]
    if len(ends) != 1:
        raise CoarsefineError(
            f"The array in {path} is {format_shape(x.shape)}, which does not tell where its "
            f"samples of {format_shape(like.input_shape)} are. Save them as .npy, along the first "
            "axis."
        )
    return np.moveaxis(x, ends[0], 0), None


def _keys(path: Path) -> dict[str, str]:
    if not h5py.is_hdf5(path):
        raise CoarsefineError(f"{path} is not of version 7.3. Save it with save(..., '-v7.3').")
    with readable(path), opened(path) as root:
        return {key: key for key in datasets(root) if not key.startswith("#")}


def _read(path: Path, key: str) -> Array:
    """Return an array in the shape that MATLAB shows."""
    with readable(path), opened(path) as root:
        dataset = root[key]
        kind = dataset.attrs.get("MATLAB_class", b"double")
        kind = kind.decode() if isinstance(kind, bytes) else str(kind)
        is_plain = kind in ("double", "single", "logical") or "int" in kind
        if not is_plain or dataset.dtype.kind not in "biuf" or "MATLAB_empty" in dataset.attrs:
            raise CoarsefineError(
                f"{key} in {path} is empty, complex or of the class {kind}. Save an array of real "
                "numbers, and labels as double(labels)."
            )
        check_limit(f"{key} in {path}", dataset.nbytes, "bytes", ARCHIVE_BYTES, "Use HDF5 files.")
        return np.asarray(dataset[()]).T


def _samples_first(x: Array, y: Array, name: str) -> tuple[Array, Array]:
    """Move the samples, on the first or last axis, to the front. The targets tell which it is."""
    y = y.reshape(-1) if y.size == max(y.shape, default=0) else y
    ends = [(a, b) for a in (0, -1) for b in (0, -1)[: y.ndim] if x.shape[a] == y.shape[b]]
    if y.ndim > 2 or x.shape == y.shape:
        ends = [(a, b) for a, b in ends if a == b]
    if len(ends) > 1 and x.ndim > 2:  # The end that is one side of a square is no count.
        ends = [(a, b) for a, b in ends if x.shape[a] != x.shape[1 if a == 0 else -2]]
    if len(ends) != 1:
        raise CoarsefineError(
            f"{name} is {format_shape(x.shape)} with targets of {format_shape(y.shape)}, which "
            "does not tell the axis of the samples. Save them with h5write or as .npy, samples "
            "first."
        )
    return np.moveaxis(x, ends[0][0], 0), np.moveaxis(y, ends[0][1], 0)
