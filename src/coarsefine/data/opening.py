"""Turns whatever `fit` was given as data into `Samples`, decoding it once where that is safe."""

import json
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from coarsefine.data.allocator import Allocator
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.batch import Batch
from coarsefine.data.datasets import DatasetSamples
from coarsefine.data.disk_cache import Key
from coarsefine.data.entry import Entry
from coarsefine.data.forms import padded_cat
from coarsefine.data.items import is_repeatable, read_item
from coarsefine.data.loaders import LoaderSamples, replicas
from coarsefine.data.rows import Array, LazyArray
from coarsefine.data.samples import Samples
from coarsefine.data.sources import (
    LONG_SCAN,
    as_array,
    as_rows,
    check_counts,
    check_finite,
    check_not_empty,
    check_sample_fits,
    columns_of,
    is_list_of_pairs,
    is_map_style,
    only_batches,
    unknown_form_error,
)
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns
from coarsefine.data.structured import StructuredSamples
from coarsefine.errors import CoarsefineError, format_shape

SHORT_ROW = 512
"""A box, or an object's keypoints, has no more values."""


def open_samples(data: Any, name: str, store: Store | None, key: Key | None = None) -> Samples:
    """Return `data` as samples. Errors call it `name`.

    With no `store` nothing is cached, and with no `key` nothing outlives the run.
    """
    if isinstance(data, Columns):
        samples: Samples = _open_columns(data, name, store, key)
    elif isinstance(data, DataLoader):
        samples = _open_loader(data, name, store, key)
    elif isinstance(data, tuple | list) and not is_list_of_pairs(data):
        samples = _open_columns(columns_of(data, name), name, store, key)
    elif is_map_style(data):
        check_not_empty(len(data), name)
        samples = _decode(data, name, store, key) or DatasetSamples(data, name, store)
    else:
        raise unknown_form_error(data, name)
    inputs = samples.peek(1).inputs
    if inputs.ndim < 3 or inputs.numel() == 0:
        raise CoarsefineError(
            f"An input of {name} is {format_shape(inputs.shape[1:])}, but it needs a channel axis "
            "and then one or more spatial axes. For a single channel, pass inputs[:, None]."
        )
    return samples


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
        return LoaderSamples(loader, name, store)
    decoded.loader_batch_size = (loader.batch_size or 1) * replicas(loader)
    return decoded


def _decode(
    dataset: Any, name: str, store: Store | None, key: Key | None, workers: int = 0
) -> Samples | None:
    """Return a dataset read into the cache, or None if it must be read afresh each time."""
    if type(dataset) is TensorDataset:
        return _open_columns(columns_of(dataset.tensors, name), name, store, key)
    if store is None:
        return None
    make = partial(_read_all, dataset, name, workers)
    if key is None:
        arrays = store.share_arrays(lambda: make(store))
    else:
        decoded = replace(key.part("decoded"), stamp=str(len(dataset)))
        arrays = store.open_cached(decoded) or []
        if not arrays:
            size = len(dataset) * read_item(dataset, 0, name).nbytes
            arrays = store.cached_arrays(decoded, size, make)
    if not arrays:
        return None
    stored = tuple(Entry(*fields) for fields in json.loads(arrays[-1].tobytes()))
    entries = dataset.entries if isinstance(dataset, StructuredSamples) else stored
    return _open_columns(Columns(tuple(arrays[:-1]), entries), name, store, key)


def _read_all(dataset: Any, name: str, workers: int, store: Allocator) -> list[Array]:
    """Return an array for each entry, and then one with the entries as JSON."""
    known: dict[int, Batch] = {}
    if not is_repeatable(dataset, name, one_shape=True, known=known):
        return []
    first = known[0] if 0 in known else read_item(dataset, 0, name)
    # Ragged entries are padded in the end, which would waste too much memory on images and masks.
    ragged: dict[int, list[Tensor]] = {n: [] for n, e in enumerate(first.entries) if e.is_ragged}
    if 0 in ragged or any(math.prod(first.tensors[n].shape[1:]) > SHORT_ROW for n in ragged):
        return []
    like = [as_array(part[None], name) for part in first.tensors]
    arrays = [
        part if number in ragged else store.allocate((len(dataset), *part.shape[1:]), part.dtype)
        for number, part in enumerate(like)
    ]
    reader = _Checked(dataset, name, first, known)
    items: Any = DataLoader(reader, batch_size=None, num_workers=workers) if workers else reader
    for row, item in zip(range(len(dataset)), items, strict=False):
        for number, part in enumerate(item):
            if number in ragged:
                ragged[number].append(part[None].clone())
                continue
            values = as_array(part[None], name)
            arrays[number] = store.widened(arrays[number], row, values.dtype)
            arrays[number][row] = values[0]
    for number, rows in ragged.items():
        values = as_array(padded_cat(rows), name)
        arrays[number] = store.allocate(values.shape, values.dtype)
        arrays[number][...] = values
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
