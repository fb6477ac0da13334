"""Loaders that are iterated as they are, with their own sampler, collation and workers."""

import math
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from coarsefine.data.afresh import ReadAfresh
from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.data.streams import Stream
from coarsefine.data.structure import as_batch
from coarsefine.errors import CoarsefineError, DamagedSampleError, describe
from coarsefine.grids.level import Level
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, generators_preserved, reseed
from coarsefine.runtime.torch_compat import copy_loader


def replicas(loader: DataLoader[Any]) -> int:
    """Return the number of ranks among which a loader's sampler has divided the samples."""
    if isinstance(loader.dataset, Stream):
        return len(loader.dataset.counts)
    return loader.sampler.num_replicas if isinstance(loader.sampler, DistributedSampler) else 1


class LoaderSamples(ReadAfresh):
    """Unless the sampler divides the samples, every rank loads each batch and keeps its shard."""

    makes_own_batches = True

    def __init__(self, loader: DataLoader[Any], name: str, store: Store | None) -> None:
        super().__init__(store)
        self.loader, self.name = loader, name
        self._has_entries, self.loads_in_background = False, loader.num_workers > 0
        self._endless: Iterator[Batch] = iter(())
        self._next: tuple[int, int] | None = None
        """The seed of `_endless`, and the number of the batch that it gives next."""
        self._first = next(self._pass(0, self._second_loader()))
        self.entries, self._has_entries = self._first.entries, True
        self.replicas = replicas(loader)
        self.loader_batch_size = self._batch_size = len(self._first) * self.replicas
        self.count = self.epoch_size
        if loader.batch_size is not None and isinstance(loader.sampler, Sized):
            whole: Any = loader.dataset if self.replicas > 1 else loader.sampler
            self.count = min(self.count, len(whole))
        if loader.batch_size is not None and isinstance(loader.dataset, Stream):
            self.count = min(self.count, sum(loader.dataset.counts))

    @property
    def epoch_size(self) -> int:
        # A short last batch counts as a whole one, so that an epoch is one pass of the loader.
        return len(self.loader) * self._batch_size

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        raise NotImplementedError("A loader that makes its own batches has no numbered samples.")

    def peek(self, count: int) -> Batch:
        return Batch(self._first.tensors, self.entries)[torch.arange(count) % len(self._first)]

    def stream(
        self,
        level: Level,
        batch_size: int,
        seed: int,
        seen: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Batch]:
        size = self._batch_size
        while True:
            shard = self._shard(self._numbered_batch(seed, seen // size), group)
            positions = self.positions(level, seed, seen, max(size, len(shard)))
            if positions is not None:
                positions = np.roll(positions, -group.shard(size).start, 0)[: len(shard)]
            seen += size
            yield self.restricted(shard, level, positions)

    def close(self) -> None:
        self._endless, self._next = iter(()), None

    def _numbered_batch(self, seed: int, number: int) -> Batch:
        """Go on with the open pass if it has come to that batch, as it has when a stage begins."""
        if self._next != (seed, number):
            self._endless = self._passes_from(seed, number)
        self._next = None
        batch = next(self._endless)
        self._next = seed, number + 1
        return batch

    def _passes_from(self, seed: int, number: int) -> Iterator[Batch]:
        epoch, done = divmod(number, len(self.loader))
        while True:
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(epoch)
            batches = self._pass(derive_seed(seed, "epoch", epoch), self.loader)
            yield from islice(batches, done, None)
            epoch, done = epoch + 1, 0

    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        count = None if most is None else math.ceil(most / self._batch_size)
        batches = islice(self._pass(0, self._second_loader()), count)
        if self.replicas == 1:
            yield from islice(batches, group.rank, None, group.size)
            return
        # The sampler pads the ranks to one length, and no sample may count twice.
        left = len(range(group.rank, self.count, self.replicas))
        if isinstance(stream := self.loader.dataset, Stream):
            left = stream.local_count * (1 if self.loader.batch_size else len(self._first))
        for batch in batches:
            if left > 0:
                yield batch[:left]
            left -= len(batch)

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        for batch in self._pass(seed, self._second_loader()):
            if len(batch) * self.replicas >= batch_size:
                yield self._shard(batch, group)

    def most_shards(self, most: int | None) -> int:
        batches = math.ceil((most or self.epoch_size) / self._batch_size)
        return self.replicas * min(batches, len(self.loader))

    def _shard(self, batch: Batch, group: ProcessGroup) -> Batch:
        # A short batch goes whole to every rank, since batch norm cannot train on one sample.
        if self.replicas > 1 or len(batch) < min(self._batch_size, 2 * group.size):
            return batch
        return batch[group.shard(len(batch))]

    def _second_loader(self) -> DataLoader[Any]:
        """Return a loader whose passes do not rewind `stream`, as persistent workers would."""
        if not self.loader.persistent_workers:
            return self.loader
        return copy_loader(self.loader, persistent_workers=False)

    def _pass(self, seed: int, loader: DataLoader[Any]) -> Iterator[Batch]:
        """Yield one pass whose draws depend on `seed` alone, so that a resume can replay it."""
        generator = loader.generator or getattr(loader.sampler, "generator", None)
        batches: Iterator[Any] | None = None
        for number in range(len(loader)):
            with generators_preserved(), ExitStack() as undo:
                reseed(seed, number)
                if generator is not None:
                    undo.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(derive_seed(seed, number, "own"))
                try:
                    batches = iter(loader) if batches is None else batches
                    item = next(batches, None)
                except CoarsefineError:
                    raise
                except Exception as error:
                    raise DamagedSampleError(
                        f"Reading batch {number} of {self.name} failed: {describe(error)}. "
                        "Repair or remove the sample, so that the loader can be iterated."
                    ) from error
            if item is None:
                raise CoarsefineError(
                    f"{self.name} ended after {number} of its {len(loader)} batches. "
                    "Make its length agree with what it yields."
                )
            batch = as_batch(item, f"a batch of {self.name}", batched=True)
            yield self.checked(Batch(batch.tensors, self.entries)) if self._has_entries else batch
