"""Arrays with a sample in each row, whether in memory or still in their files."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coarsefine.errors import CoarsefineError, NotFiniteError

Array = NDArray[Any]
Slices = tuple[slice, ...]
CHUNK_VALUES = 2**22
SHORT_VECTOR = 256
MOST_SAMPLES = 10**8
"""Shuffling and splitting keep a few numbers for each sample in memory."""


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows are read when they are asked for. Only its first axis can be indexed."""

    read: Callable[[Array], Array]
    shape: tuple[int, ...]
    dtype: np.dtype
    channels_last: bool = False
    """How what is read lies in memory. The shape always has its channels first."""
    read_region: Callable[[int, Slices], Array] | None = None
    """Reads a part of one sample, given a slice for each of its axes."""
    in_files: bool = True
    """False for a view of an array that is in memory."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.read(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)

    def region(self, row: int, parts: Slices) -> Array:
        """Return a part of one sample. Where the format allows it, nothing else is read."""
        if self.read_region is None:
            return np.asarray(self.read(np.array([row]))[0][parts])
        return self.read_region(row, parts)


Rows = Array | LazyArray


def check_sample_count(count: int, origin: object) -> None:
    if count > MOST_SAMPLES:
        raise CoarsefineError(
            f"{origin} declares {count:,} samples, and the limit is {MOST_SAMPLES:,}. Check that "
            "its first axis counts the samples, or save a part of it."
        )


def as_tensor(array: Array) -> Tensor:
    """Return `array` as a tensor, in a byte order and dtype for which torch has kernels."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    if min(array.strides, default=0) < 0:  # A mirrored view, which torch cannot share.
        return torch.from_numpy(np.array(array, dtype, order="C"))
    return torch.from_numpy(array.astype(dtype, copy=False))


def is_channels_last(array: Rows) -> bool:
    if isinstance(array, LazyArray):
        return array.channels_last
    return array.ndim > 2 and array.shape[1] > 1 and array.strides[1] == array.itemsize


def is_small(array: Rows) -> bool:
    """Return whether each sample is a label or a short vector, so that all fit in memory."""
    return array.ndim < 3 and math.prod(array.shape[1:]) <= SHORT_VECTOR


def take(array: Rows, rows: Array) -> Array:
    """Return a copy of some samples, laid out in memory as `array` is."""
    if not isinstance(array, LazyArray) and is_channels_last(array):
        return np.moveaxis(np.moveaxis(array, 1, -1)[rows], -1, 1)
    return np.asarray(array[rows])


def subset(array: Rows, rows: Array) -> Rows:
    """Return the samples with the ascending numbers `rows`. Only small ones are copied."""
    if len(rows) == len(array):
        return array
    if is_small(array):
        return take(array, rows)
    shape = (len(rows), *array.shape[1:])

    in_files = array.in_files if isinstance(array, LazyArray) else isinstance(array, np.memmap)

    def region(row: int, parts: Slices) -> Array:
        if isinstance(array, LazyArray):
            return array.region(int(rows[row]), parts)
        return np.asarray(array[rows[row]][parts])

    return LazyArray(
        lambda some: take(array, rows[some]),
        shape,
        array.dtype,
        is_channels_last(array),
        region,
        in_files,
    )


def mapped(array: Rows, change: Callable[[Array], Array]) -> Rows:
    """Return `array` with `change`, which treats each sample alike, applied as it is read."""
    if not isinstance(array, LazyArray):
        return change(array)
    first = change(array[:1])
    return replace(
        array,
        read=lambda rows: change(array.read(rows)),
        shape=(len(array), *first.shape[1:]),
        dtype=first.dtype,
        channels_last=is_channels_last(first),
        read_region=None,
    )


def with_channel_axis(array: Rows) -> Rows:
    """Return an array whose samples have no channel axis, with one of length one."""
    if not isinstance(array, LazyArray):
        return array[:, None]
    return replace(
        array,
        read=lambda rows: array.read(rows)[:, None],
        shape=(len(array), 1, *array.shape[1:]),
        read_region=array.read_region and (lambda row, parts: array.region(row, parts[1:])[None]),
    )


def chunks(array: Rows) -> Iterator[Array]:
    """Yield all samples in order, a few megabytes at a time."""
    step = max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    return (array[start : start + step] for start in range(0, len(array), step))


def spaced_rows(count: int, most: int) -> Array:
    """Return up to `most` sample numbers, spread evenly, since data is often sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def spread_subset(array: Rows) -> Array:
    """Return up to 512 samples spread over `array`, and fewer if they are large."""
    most = max(2, min(512, 2 * CHUNK_VALUES // math.prod(array.shape[1:])))
    return take(array, spaced_rows(len(array), most))


def spread_together(arrays: Sequence[Rows]) -> list[Array]:
    """Return the same samples of each array: those that `spread_subset` takes from the last."""
    last = spread_subset(arrays[-1])
    rows = spaced_rows(len(arrays[-1]), len(last))
    return [*(take(array, rows) for array in arrays[:-1]), last]


def first_not_finite(samples: Array) -> int | None:
    """Return the row of the first sample that holds NaN or infinity, if any does."""
    if samples.dtype.kind not in "fc" or (finite := np.isfinite(samples)).all():
        return None
    return int(np.argmin(finite.reshape(len(samples), -1).all(1)))


def not_finite_error(sample: object, origin: object) -> NotFiniteError:
    """Return the error to raise for a sample that holds NaN or infinity."""
    return NotFiniteError(
        f"Sample {sample} of {origin} is not finite. Replace its NaN or infinite values, or "
        "remove it."
    )


def as_numbers(value: Any, origin: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(torch.Tensor)
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        try:
            return as_tensor(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            pass
    raise CoarsefineError(
        f"{origin} is a {type(value).__name__}. Convert it to a tensor or an array of numbers."
    )
