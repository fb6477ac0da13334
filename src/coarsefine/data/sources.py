"""The forms in which data may be given: telling them apart, and refusing what is not sound."""

import math
from collections.abc import Mapping, Sequence, Sized
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.data.hdf5 import as_lazy_array
from coarsefine.data.items import ONE_SHAPE
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    check_sample_count,
    chunks,
    first_not_finite,
    not_finite_error,
)
from coarsefine.data.store import usable_memory
from coarsefine.data.structure import Columns, flattened, is_list_of_arrays
from coarsefine.errors import CoarsefineError, DifferingShapesError, format_shape
from coarsefine.runtime.clock import now

SCAN_SECONDS = 5.0
LONG_SCAN = 2**28
"""Searching more values for NaN takes seconds, so the cache remembers that it was done."""
PREPARED_COPIES, LARGE_BYTES = 3, 2**28


def unknown_form_error(data: Any, name: str) -> CoarsefineError:
    return CoarsefineError(
        f"{name} must be a pair (inputs, targets), a Dataset with a length, or a DataLoader; "
        f"got a {type(data).__name__}. Data with no targets needs the option step."
    )


def check_sample_fits(shape: Sequence[int]) -> None:
    """Refuse samples of which even two inputs, with the copies that preparing makes, do not fit."""
    needed = 2 * PREPARED_COPIES * 4 * math.prod(shape)
    if needed > LARGE_BYTES and needed > (room := usable_memory()):
        raise too_large_error(shape, needed, room)


def too_large_error(shape: Sequence[int], needed: int, room: int) -> CoarsefineError:
    return CoarsefineError(
        f"A step on whole samples of {format_shape(shape)} needs at least {needed / 1e9:,.1f} "
        f"GB, and there are {room / 1e9:,.1f}. For label maps and fields set patch (--patch), "
        "which reads only a region at a time. Other samples have to be made smaller."
    )


def is_array(data: Any) -> bool:
    return isinstance(data, Tensor | np.ndarray | LazyArray) or as_lazy_array(data) is not None


def is_list_of_pairs(data: Any) -> bool:
    return isinstance(data, list) and len(data) > 0 and isinstance(data[0], tuple | dict)


def is_map_style(data: Any) -> bool:
    other = (Tensor, np.ndarray, str, bytes, dict, IterableDataset)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, other)


def file_names(data: Any) -> list[str] | None:
    """Return each sample's file, for a dataset that lists them as torchvision's folders do."""
    if isinstance(data, DataLoader):
        data = data.dataset if only_batches(data) else None
    if isinstance(data, Subset):
        names = file_names(data.dataset)
        return names and [names[int(row)] for row in data.indices]
    samples = getattr(data, "samples", None)
    if not (isinstance(samples, list) and is_map_style(data) and len(samples) == len(data)):
        return None
    files = [one[0] if isinstance(one, tuple) and one else one for one in samples]
    return list(map(str, files)) if all(isinstance(x, str | PathLike) for x in files) else None


def check_not_empty(count: int, name: str) -> None:
    if count == 0:
        raise CoarsefineError(f"{name} is empty. Give it at least one sample.")
    check_sample_count(count, name)


def check_counts(arrays: Sequence[Sized], entries: Sequence[Entry], name: str) -> None:
    for array, entry in zip(arrays, entries, strict=True):
        if len(array) != len(arrays[0]):
            what = "targets" if entry.key is None else f"rows of the {entry.title}"
            raise CoarsefineError(
                f"{name} has {len(arrays[0])} inputs but {len(array)} {what}. "
                "Give one for each input, with samples along the first axis."
            )
    check_not_empty(len(arrays[0]), name)


def columns_of(pair: Any, name: str) -> Columns:
    """Return the arrays in a pair (inputs, targets), of which either may be a tuple or a dict."""
    if len(pair) != 2:
        raise CoarsefineError(
            f"{name} has {len(pair)} parts. It must be a pair, (inputs, targets), of which either "
            "may be a tuple or a dict of arrays."
        )
    return flattened(pair[0], pair[1], (_has_columns(pair[0]), _has_columns(pair[1])), name)


def _has_columns(value: Any) -> bool:
    """Return whether this is several arrays of samples, and not a tuple of the samples."""
    if isinstance(value, tuple) and any(map(is_list_of_arrays, value)):
        return True
    if not isinstance(value, tuple) or not all(getattr(part, "shape", ()) for part in value):
        return isinstance(value, Mapping)
    counts, shapes = {len(part) for part in value}, {part.shape[1:] for part in value}
    if len({len(shape) for shape in shapes}) > 1:
        return True
    return len(counts) == 1 and counts.pop() > (len(value) if len(shapes) == 1 else 1)


def as_rows(values: Any, origin: str) -> Rows:
    lazy = values if isinstance(values, LazyArray) else as_lazy_array(values)
    return as_array(values, origin) if lazy is None else lazy


def as_array(values: Any, origin: str) -> Array:
    if isinstance(values, Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        values = values.detach().cpu().resolve_conj().numpy()
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise DifferingShapesError(f"The {origin} differ in shape. {ONE_SHAPE}") from error
    if array.dtype.kind not in "biufc" or array.ndim == 0:
        raise CoarsefineError(
            f"The {origin} must be an array of numbers, one row for each sample; got "
            f"{array.dtype} of shape {array.shape}. Number text labels from 0."
        )
    return array


def check_finite(array: Rows, origin: str, first: int = 0) -> None:
    """Refuse NaN and infinity. A lazy array gets some seconds, and is checked as it is read."""
    if array.dtype.kind not in "fc" or array.size == 0:
        return
    end = now() + 4 * SCAN_SECONDS
    for part in chunks(array):
        if (row := first_not_finite(part)) is not None:
            raise not_finite_error(first + row, f"the {origin}")
        if isinstance(array, LazyArray) and now() > end:
            return
        first += len(part)


def only_batches(loader: DataLoader[Any]) -> bool:
    """Return whether a loader only stacks each of its dataset's samples once an epoch."""
    sampler = loader.sampler
    every_sample = type(sampler) in (SequentialSampler, DistributedSampler) or (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )
    return (
        type(loader) is DataLoader
        and every_sample
        and loader.batch_size is not None
        and loader.collate_fn in (default_collate, Batch.stack)
        and loader.worker_init_fn is None
    )
