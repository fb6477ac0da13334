"""Arrays in HDF5 files, joined along their samples and read only when asked for."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from coarsefine.data.packing import Packing
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Slices,
    check_sample_count,
    first_not_finite,
    not_finite_error,
)
from coarsefine.errors import CoarsefineError, DamagedSampleError, describe, format_shape, warn

with suppress(ImportError):
    import hdf5plugin  # noqa: F401  Importing it registers Blosc, Zstandard and other filters.

MAX_OPEN_FILES = 64


@dataclass(frozen=True)
class Shard:
    """One dataset in one file, holding some samples of a larger array."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    single: bool = False
    """Whether the whole array is one sample."""
    names: tuple[str, ...] | None = None
    """What the entries of a vector are called."""
    sources: tuple[Path, ...] = ()
    """The files that hold its values, which a link or a virtual dataset may have elsewhere."""
    packing: Packing | None = None

    @property
    def count(self) -> int:
        return 1 if self.single else self.shape[0]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape if self.single else self.shape[1:]

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"


@contextmanager
def readable(what: object) -> Iterator[None]:
    """Turn h5py's errors in reading `what` into a `CoarsefineError` with a remedy."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        detail = describe(error)
        remedy = "It is damaged, truncated or still being written. Copy it again, or remove it."
        if isinstance(error, FileNotFoundError | PermissionError):
            remedy = "Check that it exists, is no broken link, and may be read."
        elif "plugin" in detail or "open directory" in detail or "filter" in detail:
            remedy = "If it is compressed with a plug-in filter, install hdf5plugin."
        raise DamagedSampleError(f"Cannot read {what}: {detail}. {remedy}") from error


def opened(path: Path) -> h5py.File:
    """Open a file for reading.

    If this process has it open already, HDF5 insists on the same kind of locking, so each is tried.
    """
    for locking in (None, False):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


def datasets(group: h5py.Group, ancestors: tuple[h5py.Group, ...] = ()) -> dict[str, h5py.Dataset]:
    """Return every array in and below a group, by key. Links are followed, but not in circles."""
    found = {}
    for name in (name for name in group if isinstance(name, str)):
        try:
            item = group[name]
        except (KeyError, RuntimeError, OSError):
            warn(f"The link {name} in {group.file.filename} leads nowhere, and was not read.")
            continue
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            found[name] = item
        elif isinstance(item, h5py.Group) and item not in (group, *ancestors):
            found |= {f"{name}/{key}": x for key, x in datasets(item, (group, *ancestors)).items()}
    return found


def shard_of(dataset: h5py.Dataset, path: Path, key: str, unpack: bool = False) -> Shard:
    """Return a dataset's shard, after looking for missing data, which HDF5 silently fills in.

    With `unpack`, any scale, offset and fill value in its attributes are applied.
    """
    stored = np.ravel(dataset.attrs.get("names", dataset.file.get("namePar", [])))
    names = tuple(n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in stored)
    shard = Shard(path.absolute(), key, dataset.shape, dataset.dtype, names=names or None)
    home, sources = Path(dataset.file.filename).parent, [Path(dataset.file.filename)]
    if dataset.is_virtual:
        for source in {source.file_name for source in dataset.virtual_sources()} - {"."}:
            places = home / source, Path(source), home / Path(source).name
            sources += (found := [place for place in places if place.exists()])
            if not found:
                raise CoarsefineError(
                    f"{shard} is partly in {source}, which is missing. Restore it."
                )
    elif dataset.size and not dataset.external and not _is_written(dataset):
        warn(f"Part of {shard} was never written, and reads as {dataset.fillvalue}.")
    if unpack and (packing := Packing.of(dataset.attrs, dataset.dtype)):
        shard = replace(shard, packing=packing, dtype=np.dtype(np.float32))
    raw = [home / name for name, _, _ in dataset.external or ()]
    return replace(shard, sources=(*sources, *filter(Path.exists, raw)))


def _is_written(dataset: h5py.Dataset) -> bool:
    if dataset.chunks is None:
        return bool(dataset.id.get_storage_size())
    expected = math.prod(
        -(-edge // chunk) for edge, chunk in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return bool(dataset.id.get_num_chunks() >= expected)


def concatenate_shards(shards: Sequence[Shard]) -> LazyArray:
    """Return the samples of all `shards`, in order. Values are checked to be finite when read."""
    first = shards[0]
    for shard in shards:
        if shard.dtype.kind not in "biuf" or shard.dtype.itemsize > 8:
            raise CoarsefineError(
                f"{shard} holds {shard.dtype}. Save real numbers of up to 64 bits, and number text "
                "labels from 0."
            )
        alike = (shard.dtype.kind == "f") == (first.dtype.kind == "f")
        if shard.sample_shape != first.sample_shape or not alike:
            raise CoarsefineError(
                f"A sample of {shard} is {format_shape(shard.sample_shape)} of {shard.dtype}, but "
                f"one of {first} is {format_shape(first.sample_shape)} of {first.dtype}. Move away "
                "the files that belong to other data."
            )
    dtype = np.result_type(*{shard.dtype for shard in shards}).newbyteorder("=")
    count = sum(shard.count for shard in shards)
    check_sample_count(count, first if len(shards) == 1 else f"{first}, with the files beside it,")
    reader = _Reader(shards, dtype)
    return LazyArray(reader, (count, *first.sample_shape), dtype, read_region=reader.region)


def as_lazy_array(dataset: Any) -> LazyArray | None:
    """Return a user's open dataset as a `LazyArray`, if it is one of h5py's and lies in a file."""
    if not (isinstance(dataset, h5py.Dataset) and dataset.ndim > 2):
        return None
    path = Path(dataset.file.filename).absolute()
    if not path.is_file() or dataset.file.driver == "core":
        return None
    return concatenate_shards([shard_of(dataset, path, dataset.name)])


class _Reader:
    """A picklable function that reads samples from shards by their overall numbers."""

    def __init__(self, shards: Sequence[Shard], dtype: np.dtype) -> None:
        self._shards, self._dtype = shards, dtype
        self._starts = np.cumsum([0, *(shard.count for shard in shards)])
        self._open: dict[tuple[int, int], h5py.Dataset] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, (self._shards, self._dtype)

    def __call__(self, rows: Array) -> Array:
        samples = np.empty((len(rows), *self._shards[0].sample_shape), self._dtype)
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        offsets = rows - self._starts[numbers]
        # Neighbours in one file are read together.
        breaks = np.flatnonzero((np.diff(numbers) != 0) | (np.diff(offsets) != 1)) + 1
        for start, end in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            if end > start:
                shard = self._shards[numbers[start]]
                first = int(offsets[start])
                where = () if shard.single else slice(first, first + end - start)
                with readable(shard):
                    samples[start:end] = self._values(int(numbers[start]), where)
        if (row := first_not_finite(samples)) is not None:
            raise not_finite_error(offsets[row], self._shards[numbers[row]])
        return samples

    def region(self, row: int, parts: Slices) -> Array:
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        shard = self._shards[number]
        where = parts if shard.single else (row - int(self._starts[number]), *parts)
        with readable(shard):
            return np.asarray(self._values(number, where), self._dtype)

    def _values(self, number: int, where: Any) -> Array:
        stored, packing = self._dataset(number)[where], self._shards[number].packing
        return stored if packing is None else packing.unpacked(stored)

    def _dataset(self, number: int) -> h5py.Dataset:
        """Return a shard's dataset, opened in this process: handles do not survive a fork."""
        key = os.getpid(), number
        shard = self._shards[number]
        if (dataset := self._open.get(key)) is None:
            for oldest in list(self._open)[: 1 - MAX_OPEN_FILES]:
                self._open.pop(oldest, None)  # A thread that reads ahead may have closed it.
            dataset = self._open[key] = opened(shard.path)[shard.key]
        return dataset
