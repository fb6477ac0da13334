"""A Zarr group, as a folder or a zip file. Samples are read as they are needed."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    Slices,
    first_not_finite,
    is_small,
    not_finite_error,
)
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io import formats
from coarsefine.io.arrays import naming
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.formats.common import extra, reading

METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
REMEDY = "Copy it again, or save it with zarr."


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not holds_zarr(path):
        return None
    keys = {key: key for key in _arrays(path)}
    pairs = naming.paired(keys, options, path)
    naming.warn_of_unpaired(keys, pairs, path, options)
    arrays = {split: (_rows(path, x), _rows(path, y)) for split, (x, y) in pairs.items()}
    groups = {split: _rows(path, key) for split, key in naming.groups(keys, options).items()}
    return catalogue_of("Zarr", arrays, path, options, like, groups)


def holds_zarr(path: Path) -> bool:
    is_zipped = path.name.lower().endswith(".zarr.zip")
    is_folder = any((path / name).is_file() for name in METADATA_FILES)
    return is_zipped or (is_folder and not formats.is_zarr_image(path))


def inputs_in(path: Path, key: str | None) -> Rows:
    """Return the samples to predict for."""
    return _rows(path, naming.only_input({name: name for name in _arrays(path)}, key, path))


def _arrays(path: Path) -> dict[str, Any]:
    zarr = extra("zarr", path)
    with reading(path, REMEDY):
        root = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
        members = root.members(max_depth=None) if hasattr(root, "members") else [("x", root)]
        return {key: one for key, one in sorted(members) if isinstance(one, zarr.Array)}


def _rows(path: Path, key: str) -> Rows:
    """Return an array: in memory if it is small or holds text, and otherwise read on demand."""
    array = _arrays(path)[key]
    if "pickle" in str(array.metadata).lower() or array.dtype.kind not in "biufUT":
        raise CoarsefineError(
            f"{key} in {path} holds pickled objects or {array.dtype}, which are not read. Save "
            "numbers or text."
        )
    with reading(path, REMEDY):
        if array.dtype.kind in "UT":
            return np.array(array[...].tolist(), str)
        if array.ndim == 0 or is_small(array):
            return np.asarray(array[...])
        if not array.nchunks_initialized:
            warn(f"{key} in {path} was never written, and reads as {array.fill_value}.")
    read, region = partial(_read, array, path, key), partial(_read_region, array, path)
    return LazyArray(read, array.shape, array.dtype.newbyteorder("="), read_region=region)


def _read_region(array: Any, path: Path, row: int, parts: Slices) -> Array:
    with reading(path, REMEDY):
        return np.asarray(array[(row, *parts)], array.dtype.newbyteorder("="))


def _read(array: Any, path: Path, key: str, rows: Array) -> Array:
    with reading(path, REMEDY):
        samples = np.asarray(array.oindex[rows], array.dtype.newbyteorder("="))
    if (row := first_not_finite(samples)) is not None:
        raise not_finite_error(rows[row], f"{key} in {path}")
    return samples
