"""Turns whatever `fit` was given as data into `Samples`, decoding it once where that is safe."""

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

from coarsefine.data.arrays import ArraySamples
from coarsefine.data.datasets import DatasetSamples, read_item
from coarsefine.data.hdf5 import as_lazy_array
from coarsefine.data.loaders import LoaderSamples, replicas
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    chunks,
    first_not_finite,
    not_finite_error,
    spaced_rows,
)
from coarsefine.data.samples import SCAN_SECONDS, Samples
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.runtime.clock import now
from coarsefine.runtime.seeds import generator_states

# A dataset counts as repeatable after this many samples have read the same twice. A slow one is
# given the benefit of the doubt after the smaller number, once the seconds have passed.
REREADS, FEWEST_REREADS, REREAD_SECONDS = 256, 48, 2.0


def open_samples(data: Any, name: str, store: Store | None) -> Samples:
    """Return `data` as samples. Errors call it `name`. With no `store`, nothing is cached."""
    if isinstance(data, DataLoader):
        samples = _open_loader(data, name, store)
    elif isinstance(data, tuple | list) and not _is_list_of_pairs(data):
        samples = _open_arrays(data, name, store)
    elif _is_map_style(data):
        _check_not_empty(len(data), name)
        samples = _decode(data, name, store) or DatasetSamples(data, name)
    else:
        raise CoarsefineError(
            f"{name} must be a pair (inputs, targets), a Dataset with a length, or a DataLoader; "
            f"got a {type(data).__name__}."
        )
    inputs = samples.peek(1).inputs
    if inputs.ndim < 3 or inputs.numel() == 0:
        raise CoarsefineError(
            f"An input of {name} is {format_shape(inputs.shape[1:])}, but it needs a channel axis "
            "and then one or more spatial axes. For a single channel, pass inputs[:, None]."
        )
    return samples


def is_array(data: Any) -> bool:
    return isinstance(data, Tensor | np.ndarray | LazyArray) or as_lazy_array(data) is not None


def _is_list_of_pairs(data: Any) -> bool:
    return isinstance(data, list) and len(data) > 0 and isinstance(data[0], tuple)


def _is_map_style(data: Any) -> bool:
    other = (Tensor, np.ndarray, str, bytes, dict, IterableDataset)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, other)


def _check_not_empty(count: int, name: str) -> None:
    if count == 0:
        raise CoarsefineError(f"{name} is empty. Give it at least one sample.")


def _open_arrays(pair: Any, name: str, store: Store | None) -> Samples:
    if len(pair) != 2:
        raise CoarsefineError(
            f"{name} has {len(pair)} parts. It must be a pair: (inputs, targets)."
        )
    inputs, targets = _as_rows(pair[0], f"{name} inputs"), _as_rows(pair[1], f"{name} targets")
    if len(inputs) != len(targets):
        raise CoarsefineError(
            f"{name} has {len(inputs)} inputs but {len(targets)} targets. "
            "Give one target for each input, with samples along the first axis."
        )
    _check_not_empty(len(inputs), name)
    if not isinstance(pair[0], LazyArray):  # A reader has looked at those.
        check_finite(inputs, f"{name} inputs")
    return ArraySamples((inputs, targets), store)


def _as_rows(values: Any, origin: str) -> Rows:
    lazy = values if isinstance(values, LazyArray) else as_lazy_array(values)
    return _as_array(values, origin) if lazy is None else lazy


def _as_array(values: Any, origin: str) -> Array:
    if isinstance(values, Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        values = values.detach().cpu().numpy()
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise CoarsefineError(
            f"The {origin} differ in shape. Resize or crop all samples to one shape."
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise CoarsefineError(
            f"The {origin} must be an array of real numbers, one row for each sample; got "
            f"{array.dtype} of shape {array.shape}. Number text labels from 0."
        )
    return array


def check_finite(array: Rows, origin: str, first: int = 0) -> None:
    """Refuse NaN and infinity. A lazy array gets some seconds, and is checked as it is read."""
    if array.dtype.kind != "f" or array.size == 0:
        return
    end = now() + 4 * SCAN_SECONDS
    for part in chunks(array):
        if (row := first_not_finite(part)) is not None:
            raise not_finite_error(first + row, f"the {origin}")
        if isinstance(array, LazyArray) and now() > end:
            return
        first += len(part)


def _open_loader(loader: DataLoader[Any], name: str, store: Store | None) -> Samples:
    try:
        batches = len(loader)
    except TypeError as error:
        raise CoarsefineError(
            f"{name} is a DataLoader with no length. Give its dataset a __len__ method."
        ) from error
    _check_not_empty(batches, name)
    decoded = _only_batches(loader) and _decode(loader.dataset, name, store, loader.num_workers)
    if not decoded:
        return LoaderSamples(loader, name)
    decoded.loader_batch_size = (loader.batch_size or 1) * replicas(loader)
    return decoded


def _only_batches(loader: DataLoader[Any]) -> bool:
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


def _decode(dataset: Any, name: str, store: Store | None, workers: int = 0) -> Samples | None:
    """Return a dataset read into the cache, or None if it must be read afresh each time."""
    if type(dataset) is TensorDataset:
        return _open_arrays(dataset.tensors, name, store)
    arrays = store.share_arrays(lambda: _read_all(dataset, name, store, workers)) if store else []
    return _open_arrays(arrays, name, store) if arrays else None


def _read_all(dataset: Any, name: str, store: Store, workers: int) -> list[Array]:
    if not _is_repeatable(dataset, name):
        return []
    first = read_item(dataset, 0, name)
    like = [_as_array(part[None], name) for part in first]
    arrays = [store.allocate((len(dataset), *part.shape[1:]), part.dtype) for part in like]
    reader = _Checked(dataset, name, first)
    items: Any = DataLoader(reader, batch_size=None, num_workers=workers) if workers else reader
    for row, item in zip(range(len(dataset)), items, strict=False):
        for number, part in enumerate(item):
            values = _as_array(part[None], name)
            arrays[number] = store.widened(arrays[number], row, values.dtype)
            arrays[number][row] = values[0]
    return arrays


class _Checked(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Any, name: str, like: tuple[Tensor, ...]) -> None:
        self.dataset, self.name, self.like = dataset, name, like

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return read_item(self.dataset, row, self.name, self.like)


def _is_repeatable(dataset: Any, name: str) -> bool:
    """Return whether reading a sample draws no random number and always gives the same."""
    start, states = now(), generator_states()
    for done, row in enumerate(np.resize(spaced_rows(len(dataset), REREADS), REREADS)):
        once = [part.clone() for part in read_item(dataset, int(row), name)]
        again = read_item(dataset, int(row), name)
        if generator_states() != states or not all(map(_identical, once, again)):
            return False
        if done >= FEWEST_REREADS and now() - start > REREAD_SECONDS:
            break
    return True


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
