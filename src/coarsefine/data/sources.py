"""Turns whatever `fit` was given as data into `Samples`, decoding it once where that is safe."""

import json
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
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
    TensorDataset,
    default_collate,
)

from coarsefine.data.allocator import Allocator
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.batch import Batch, Entry
from coarsefine.data.datasets import ONE_SHAPE, DatasetSamples, read_item
from coarsefine.data.disk_cache import Key
from coarsefine.data.hdf5 import as_lazy_array
from coarsefine.data.loaders import LoaderSamples, replicas
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    check_sample_count,
    chunks,
    first_not_finite,
    not_finite_error,
    spaced_rows,
)
from coarsefine.data.samples import SCAN_SECONDS, Samples
from coarsefine.data.store import Store, usable_memory
from coarsefine.data.structure import Columns, flattened
from coarsefine.errors import CoarsefineError, DifferingShapesError, format_shape
from coarsefine.runtime.clock import now
from coarsefine.runtime.seeds import generator_states

# A dataset counts as repeatable after this many samples have read the same twice. A slow one is
# given the benefit of the doubt after the smaller number, once the seconds have passed.
REREADS, FEWEST_REREADS, REREAD_SECONDS = 256, 48, 2.0
LONG_SCAN = 2**28
"""Searching more values for NaN takes seconds, so the cache remembers that it was done."""
PREPARED_COPIES, LARGE_BYTES = 3, 2**28


def open_samples(data: Any, name: str, store: Store | None, key: Key | None = None) -> Samples:
    """Return `data` as samples. Errors call it `name`.

    With no `store` nothing is cached, and with no `key` nothing outlives the run.
    """
    if isinstance(data, Columns):
        samples: Samples = _open_columns(data, name, store, key)
    elif isinstance(data, DataLoader):
        samples = _open_loader(data, name, store, key)
    elif isinstance(data, tuple | list) and not is_list_of_pairs(data):
        samples = _open_arrays(data, name, store, key)
    elif is_map_style(data):
        check_not_empty(len(data), name)
        samples = _decode(data, name, store, key) or DatasetSamples(data, name)
    else:
        raise unknown_form_error(data, name)
    inputs = samples.peek(1).inputs
    if inputs.ndim < 3 or inputs.numel() == 0:
        raise CoarsefineError(
            f"An input of {name} is {format_shape(inputs.shape[1:])}, but it needs a channel axis "
            "and then one or more spatial axes. For a single channel, pass inputs[:, None]."
        )
    return samples


def unknown_form_error(data: Any, name: str) -> CoarsefineError:
    return CoarsefineError(
        f"{name} must be a pair (inputs, targets), a Dataset with a length, or a DataLoader; "
        f"got a {type(data).__name__}."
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


def _open_arrays(pair: Any, name: str, store: Store | None, key: Key | None) -> Samples:
    return _open_columns(columns_of(pair, name), name, store, key)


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
    if not isinstance(value, tuple) or not all(getattr(part, "shape", ()) for part in value):
        return isinstance(value, Mapping)
    counts, shapes = {len(part) for part in value}, {part.shape[1:] for part in value}
    if len({len(shape) for shape in shapes}) > 1:
        return True
    return len(counts) == 1 and counts.pop() > (len(value) if len(shapes) == 1 else 1)


def _open_columns(columns: Columns, name: str, store: Store | None, key: Key | None) -> Samples:
    origins = [f"{name} {e.title}" + ("s" if e.key is None else "") for e in columns.entries]
    arrays = list(map(as_rows, columns.values, origins))
    check_counts(arrays, columns.entries, name)
    check_sample_fits(arrays[0].shape[1:])
    for given, array, entry, origin in zip(
        columns.values, arrays, columns.entries, origins, strict=True
    ):
        if entry.role == "input" and not isinstance(given, LazyArray):  # A reader has seen those.
            scan = partial(check_finite, array, origin)
            if store and key and array.size > LONG_SCAN and array.dtype.kind == "f":
                store.remembered(key.part(f"{entry.title} searched for NaN"), scan)
            else:
                scan()
    samples = ArraySamples(arrays, store, key)
    samples.set_entries(columns.entries)
    return samples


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


def _open_loader(
    loader: DataLoader[Any], name: str, store: Store | None, key: Key | None
) -> Samples:
    try:
        batches = len(loader)
    except TypeError as error:
        raise CoarsefineError(
            f"{name} is a DataLoader with no length. Give its dataset a __len__ method."
        ) from error
    check_not_empty(batches, name)
    decoded = only_batches(loader) and _decode(loader.dataset, name, store, key, loader.num_workers)
    if not decoded:
        return LoaderSamples(loader, name)
    decoded.loader_batch_size = (loader.batch_size or 1) * replicas(loader)
    return decoded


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
        and loader.collate_fn is default_collate
        and loader.worker_init_fn is None
    )


def _decode(
    dataset: Any, name: str, store: Store | None, key: Key | None, workers: int = 0
) -> Samples | None:
    """Return a dataset read into the cache, or None if it must be read afresh each time."""
    if type(dataset) is TensorDataset:
        return _open_arrays(dataset.tensors, name, store, key)
    if store is None:
        return None
    make = partial(_read_all, dataset, name, workers)
    if key is None:
        arrays = store.share_arrays(lambda: make(store))
    else:
        decoded = replace(key.part("decoded"), stamp=str(len(dataset)))
        arrays = store.open_cached(decoded) or []
        if not arrays:
            size = len(dataset) * sum(part.nbytes for part in read_item(dataset, 0, name).tensors)
            arrays = store.cached_arrays(decoded, size, make)
    if not arrays:
        return None
    entries = tuple(Entry(*fields) for fields in json.loads(arrays[-1].tobytes()))
    return _open_columns(Columns(tuple(arrays[:-1]), entries), name, store, key)


def _read_all(dataset: Any, name: str, workers: int, store: Allocator) -> list[Array]:
    """Return an array for each entry, and then one with the entries as JSON."""
    known: dict[int, Batch] = {}
    if not is_repeatable(dataset, name, one_shape=True, known=known):
        return []
    first = known[0] if 0 in known else read_item(dataset, 0, name)
    like = [as_array(part[None], name) for part in first.tensors]
    arrays = [store.allocate((len(dataset), *part.shape[1:]), part.dtype) for part in like]
    reader = _Checked(dataset, name, first, known)
    items: Any = DataLoader(reader, batch_size=None, num_workers=workers) if workers else reader
    for row, item in zip(range(len(dataset)), items, strict=False):
        for number, part in enumerate(item):
            values = as_array(part[None], name)
            arrays[number] = store.widened(arrays[number], row, values.dtype)
            arrays[number][row] = values[0]
    text = json.dumps([entry[:3] for entry in first.entries])
    return [*arrays, np.frombuffer(text.encode(), np.uint8)]


class _Checked(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Any, name: str, like: Batch, known: dict[int, Batch]) -> None:
        self.dataset, self.name, self.like, self.known = dataset, name, like, known

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        if row in self.known:
            return self.known[row].tensors
        return read_item(self.dataset, row, self.name, self.like).tensors


def is_repeatable(
    dataset: Any,
    name: str,
    fewest: int = FEWEST_REREADS,
    one_shape: bool = False,
    known: dict[int, Batch] | None = None,
) -> bool:
    """Return whether reading a sample draws no random number and gives the same in every epoch.

    With `one_shape`, raise if those that are read differ in shape. As many as memory allows are
    put into `known`, so that they need not be read again.
    """
    inner = dataset
    while inner is not None:  # A subset, or any other wrapper, names what it wraps so.
        if hasattr(inner, "set_epoch") or hasattr(inner, "epoch"):
            return False
        inner = getattr(inner, "dataset", None)
    like, known, room = None, {} if known is None else known, LARGE_BYTES
    start, states = now(), generator_states()
    for done, row in enumerate(np.resize(spaced_rows(len(dataset), REREADS), REREADS).tolist()):
        once = known[row] if row in known else read_item(dataset, row, name).clone()
        again = read_item(dataset, row, name, like)
        if (room := room - sum(tensor.nbytes for tensor in once.tensors)) > 0:
            known[row] = once
        if one_shape and like is None:
            like = again
        if generator_states() != states or not all(map(_identical, once.tensors, again.tensors)):
            return False
        if done >= fewest and now() - start > REREAD_SECONDS:
            break
    return True


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
