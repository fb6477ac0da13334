"""Datasets and loaders that are read afresh for each batch, so that their randomness lives on."""

import time
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from coarsefine.data.pyramid import as_tensor
from coarsefine.data.rows import Array
from coarsefine.data.samples import Batch, IndexedSamples, Samples, window_positions
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.grids.level import Level
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, generators_preserved, reseed


def as_pair(item: Any, origin: str) -> Batch:
    """A sample or batch from the user's code, as two tensors."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise CoarsefineError(
            f"{origin} is a {type(item).__name__}{size}. It must be a pair: (input, target)."
        )
    return _as_numbers(item[0], f"The input of {origin}"), _as_numbers(
        item[1], f"The target of {origin}"
    )


def _as_numbers(value: Any, origin: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        try:
            return as_tensor(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            pass
    raise CoarsefineError(
        f"{origin} is a {type(value).__name__}. Convert it to a tensor or an array of numbers."
    )


def read_item(dataset: Any, row: int, name: str, like: Batch | None = None) -> Batch:
    """One sample of a dataset, which must have the shapes of `like`."""
    try:
        item = dataset[row]
    except Exception as error:
        raise CoarsefineError(
            f"Reading {name}[{row}] failed: {describe(error)}. Repair or remove that sample."
        ) from error
    pair = as_pair(item, f"{name}[{row}]")
    for part, found, wanted in zip(("input", "target"), pair, like or pair, strict=True):
        if found.shape != wanted.shape:
            raise CoarsefineError(
                f"The {part} of {name}[{row}] is {format_shape(found.shape)}, but that of "
                f"{name}[0] is {format_shape(wanted.shape)}. Resize or crop all samples to one "
                "shape."
            )
    return pair


def _restrict_timed(samples: Samples, batch: Batch, level: Level, lots: Array | None) -> Batch:
    start = time.perf_counter()
    batch = samples.restrict(batch, level, lots)
    samples.resampling_seconds += time.perf_counter() - start
    return batch


class DatasetSamples(IndexedSamples):
    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        self._first = read_item(dataset, 0, name)

    def fetch(self, rows: Array, level: Level | None = None, lots: Array | None = None) -> Batch:
        items = [read_item(self.dataset, int(row), self.name, self._first) for row in rows]
        batch = torch.stack([x for x, _ in items]), torch.stack([y for _, y in items])
        return batch if level is None else _restrict_timed(self, batch, level, lots)


def replicas(loader: DataLoader[Any]) -> int:
    """The number of ranks among which a loader's sampler has divided the samples."""
    return loader.sampler.num_replicas if isinstance(loader.sampler, DistributedSampler) else 1


class LoaderSamples(Samples):
    """A loader iterated as it is, with its own sampler, collation and workers.

    Unless its sampler divides the samples, every rank loads the same batches and keeps its part.
    """

    makes_own_batches = True

    def __init__(self, loader: DataLoader[Any], name: str) -> None:
        self.loader, self.name = loader, name
        self._first = next(self._pass(0, self._spare()))
        self.replicas = replicas(loader)
        self.loader_batch_size = self._batch_size = len(self._first[0]) * self.replicas
        self.count = self.epoch_size
        if loader.batch_size is not None and isinstance(loader.sampler, Sized):
            whole: Any = loader.dataset if self.replicas > 1 else loader.sampler
            self.count = min(self.count, len(whole))

    @property
    def epoch_size(self) -> int:
        # A short last batch counts as a whole one, so that an epoch is one pass of the loader.
        return len(self.loader) * self._batch_size

    def peek(self, count: int) -> Batch:
        rows = torch.arange(count) % len(self._first[0])
        return self._first[0][rows], self._first[1][rows]

    def stream(
        self,
        level: Level,
        batch_size: int,
        seed: int,
        seen: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Batch]:
        epoch, done = divmod(seen // self._batch_size, len(self.loader))
        while True:
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(epoch)
            for batch in islice(
                self._pass(derive_seed(seed, "epoch", epoch), self.loader), done, None
            ):
                part, size = self._part(batch, group), self._batch_size
                if (
                    lots := window_positions(level, seed, seen, max(size, len(part[0])))
                ) is not None:
                    lots = np.roll(lots, -group.shard(size).start, 0)[: len(part[0])]
                seen += size
                yield _restrict_timed(self, part, level, lots)
            epoch, done = epoch + 1, 0

    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        batches = islice(self._pass(0, self._spare()), most and -(-most // self._batch_size))
        if self.replicas == 1:
            yield from islice(batches, group.rank, None, group.size)
            return
        # The sampler pads the ranks to one length, and no sample may count twice.
        left = len(range(group.rank, self.count, self.replicas))
        for inputs, targets in batches:
            if left > 0:
                yield inputs[:left], targets[:left]
            left -= len(inputs)

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        batches = self._pass(seed, self._spare())
        return (self._part(b, group) for b in batches if len(b[0]) * self.replicas >= batch_size)

    def pieces(self, most: int | None) -> int:
        batches = -(-(most or self.epoch_size) // self._batch_size)
        return self.replicas * min(batches, len(self.loader))

    def _part(self, batch: Batch, group: ProcessGroup) -> Batch:
        """A short batch goes whole to every rank, since batch norm cannot train on one sample."""
        count = len(batch[0])
        if self.replicas > 1 or count < min(self._batch_size, 2 * group.size):
            return batch
        return batch[0][group.shard(count)], batch[1][group.shard(count)]

    def _spare(self) -> DataLoader[Any]:
        """A loader with persistent workers has one iterator, which a second pass would rewind."""
        if not self.loader.persistent_workers:
            return self.loader
        return altered(self.loader, persistent_workers=False)

    def _pass(self, seed: int, loader: DataLoader[Any]) -> Iterator[Batch]:
        """One pass whose draws depend on `seed` alone, so that a resumed run can replay it."""
        own = loader.generator or getattr(loader.sampler, "generator", None)
        batches: Iterator[Any] | None = None
        for number in range(len(loader)):
            with generators_preserved(), ExitStack() as undo:
                reseed(seed, number)
                if own is not None:
                    undo.callback(own.set_state, own.get_state())
                    own.manual_seed(derive_seed(seed, number, "own"))
                try:
                    batches = iter(loader) if batches is None else batches
                    item = next(batches, None)
                except Exception as error:
                    raise CoarsefineError(
                        f"Reading batch {number} of {self.name} failed: {describe(error)}. "
                        "Check that the loader can be iterated on its own."
                    ) from error
            if item is None:
                raise CoarsefineError(
                    f"{self.name} ended after {number} of its {len(loader)} batches. "
                    "Make its length agree with what it yields."
                )
            yield as_pair(item, f"a batch of {self.name}")


def altered(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with workers of its own. A loader refuses most changes once it is made."""
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), _iterator=None, **changes)
    return copy
