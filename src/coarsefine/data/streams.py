"""Iterable datasets, as loaders that give every sample once an epoch.

Such a dataset may or may not divide its samples among a loader's workers, and among the ranks.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from coarsefine.errors import CoarsefineError, describe, warn
from coarsefine.runtime.clock import now
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.runtime.torch_compat import asks_for_its_worker, map_leaves

DEFAULT_BATCH, COMPARED = 32, 4
COUNTING_SECONDS = 60


class Stream(IterableDataset[Any]):
    """This rank's samples, of which every rank gives as many."""

    def __init__(self, source: Any, local_count: int, counts: list[int]) -> None:
        """`counts` has each rank's number of samples, or just one if all ranks have all of them."""
        self._source, self.local_count, self.counts = source, local_count, counts

    def __len__(self) -> int:
        return max(self.counts)

    def __iter__(self) -> Iterator[Any]:
        # A rank that has fewer starts again, so that all take as many steps.
        passes = math.ceil(len(self) / self.local_count)
        return islice(chain.from_iterable([self._source] * passes), len(self))


def as_loader(data: Any, name: str, batch_size: int | None, group: ProcessGroup) -> Any:
    """Return an iterable dataset, or a loader of one, as a loader of a `Stream`.

    Other data is returned as it is. All ranks call it together.
    """
    loader = data if isinstance(data, DataLoader) else None
    dataset = data if loader is None else loader.dataset
    if not isinstance(dataset, IterableDataset) or isinstance(dataset, Stream):
        return data
    source: Any = dataset
    if loader is not None and (workers := loader.num_workers):
        if workers > 1 and not _tried(name, _divides_among_workers, loader):
            warn(
                f"{name} does not divide its samples among its loader's {workers} workers, so one "
                "worker reads them all. To use more, have it look at get_worker_info()."
            )
            workers = 1
        # Batches are made here, or each worker would end on a short one.
        source = _single_samples(loader, workers, loader.worker_init_fn)
    is_divided = group.size > 1 and len(set(group.all_gather(_tried(name, _start, source)))) > 1
    count = None
    if not is_divided:  # Otherwise its length may be that of all ranks, or its own.
        with suppress(TypeError):
            count = len(dataset)  # type: ignore[arg-type]
    count = _tried(name, _counted, source) if count is None else count
    if count is None:
        raise CoarsefineError(
            f"{name} has no length, and does not end within {COUNTING_SECONDS} s. Give its dataset "
            "a __len__ method, which for an endless one says how long an epoch is."
        )
    stream = Stream(source, count, group.all_gather(count) if is_divided else [count])
    if min(stream.counts) == 0:
        raise CoarsefineError(f"{name} is empty. Give it at least one sample on each rank.")
    if loader is None:
        return DataLoader(stream, max(1, (batch_size or DEFAULT_BATCH) // len(stream.counts)))
    return DataLoader(
        stream, loader.batch_size, collate_fn=loader.collate_fn, drop_last=loader.drop_last
    )


def _single_samples(loader: DataLoader[Any], workers: int, start: Any) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset,
        None,
        num_workers=workers,
        collate_fn=_as_it_is,
        worker_init_fn=start,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _divides_among_workers(loader: DataLoader[Any]) -> bool:
    """Return whether two workers with the same random numbers begin with different samples."""
    if not (loader.worker_init_fn or asks_for_its_worker(loader.dataset)):
        return False
    workers, start = loader.num_workers, partial(_start_alike, loader.worker_init_fn)
    first = list(islice(_single_samples(loader, workers, start), 2))
    return _start(first[:1]) != _start(first[1:])


def _start_alike(users_start: Any, worker: int) -> None:
    if users_start is not None:
        users_start(worker)
    reseed(0, "stream")


def _tried(name: str, look: Any, source: Any) -> Any:
    try:
        with generators_preserved():
            reseed(0, "stream")
            return look(source)
    except Exception as error:
        raise CoarsefineError(
            f"Reading {name} failed: {describe(error)}. Check that it can be iterated on its own."
        ) from error


def _start(source: Any) -> int:
    """Return a checksum of the first samples."""
    checksum = 0

    def add(values: Any) -> None:
        nonlocal checksum
        values = values.detach().cpu().float() if isinstance(values, Tensor) else values
        checksum = zlib.crc32(np.asarray(values).tobytes(), checksum)

    first = list(islice(source, COMPARED))
    for kind in Tensor, np.ndarray:
        map_leaves(kind, add, first)
    return checksum


def _counted(source: Any) -> int | None:
    end, count = now() + COUNTING_SECONDS, 0
    for _ in source:
        count += 1
        if now() > end:
            return None
    return count


def _as_it_is(item: Any) -> Any:
    return item
