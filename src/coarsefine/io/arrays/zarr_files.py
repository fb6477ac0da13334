"""A Zarr group, as a folder or a zip file. Samples are read as they are needed."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.packing import Packing
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    check_sample_count,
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
    if not holds(path):
        return None
    keys = {key: key for key in _arrays(path)}
    pairs = naming.paired(keys, options, path)
    naming.warn_of_unpaired(keys, pairs, path, options)
    rows = partial(_rows, path, unpack=options.unpack is not False)
    arrays = {split: (rows(x), rows(y)) for split, (x, y) in pairs.items()}
    groups = {split: _rows(path, key) for split, key in naming.groups(keys, options).items()}
    return catalogue_of("Zarr", arrays, path, options, like, groups)


def holds(path: Path) -> bool:
    is_zipped = path.name.lower().endswith(".zarr.zip")
    is_folder = any((path / name).is_file() for name in METADATA_FILES)
    return is_zipped or (is_folder and not formats.is_zarr_image(path))


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[Rows, None]:
    """Return the samples to predict for."""
    chosen = naming.only_input({name: name for name in _arrays(path)}, key, path)
    return _rows(path, chosen, like.unpacks), None


def _arrays(path: Path) -> dict[str, Any]:
    zarr = extra("zarr", path)
    with reading(path, REMEDY):
        root = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
        members = root.members(max_depth=None) if hasattr(root, "members") else [("x", root)]
        return {key: one for key, one in sorted(members) if isinstance(one, zarr.Array)}


def _rows(path: Path, key: str, unpack: bool = False) -> Rows:
    """Return an array: in memory if it is small or holds text, and otherwise read on demand."""
    array = _arrays(path)[key]
    if "pickle" in str(array.metadata).lower() or array.dtype.kind not in "biufUT":
        raise CoarsefineError(
            f"{key} in {path} holds pickled objects or {array.dtype}, which are not read. Save "
            "numbers or text."
        )
    packing = Packing.of(dict(array.attrs), array.dtype) if unpack else None
    dtype = np.dtype(array.dtype.name if packing is None and array.dtype.kind in "biuf" else "f4")

    def values(index: Any) -> Array:
        with reading(path, REMEDY):
            stored = array.oindex[index]
        return np.asarray(stored if packing is None else packing.unpacked(stored), dtype)

    def read(rows: Array) -> Array:
        if (row := first_not_finite(samples := values(rows))) is not None:
            raise not_finite_error(rows[row], f"{key} in {path}")
        return samples

    with reading(path, REMEDY):
        if array.dtype.kind in "UT":
            return np.array(array[...].tolist(), str)
        check_sample_count(array.shape[0] if array.ndim else 0, f"{key} in {path}")
        if array.ndim == 0 or is_small(array):
            return values(...)
        if not array.nchunks_initialized:
            warn(f"{key} in {path} was never written, and reads as {array.fill_value}.")
    return LazyArray(read, array.shape, dtype, read_region=lambda row, at: values((row, *at)))
