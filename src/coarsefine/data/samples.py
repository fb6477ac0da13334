"""The interface between any kind of data and the loop, and its form for arrays."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.pyramid import Pyramid, as_tensor
from coarsefine.data.rows import Array, LazyArray, Rows, chunks, spaced_rows
from coarsefine.data.store import Store
from coarsefine.grids.level import Level, Rule
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import Box, boxes, cut
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed

Batch = tuple[Tensor, Tensor]
SCAN_SECONDS = 5.0


class Samples(ABC):
    """Inputs of one shape, channels first, with their targets. Batches keep the stored dtypes.

    A `batch_size` is that of a whole `group`, and each member is given its own part.
    """

    count: int
    label_maps = False
    """Whether spatial targets hold labels, which must never be averaged."""
    loader_batch_size: int | None = None
    """The batch size of the loader that the samples came from, if they did."""
    makes_own_batches = False
    replicas = 1
    """The number of ranks among which a loader's own sampler has divided the samples."""
    resampling_seconds = 0.0

    @abstractmethod
    def peek(self, count: int) -> Batch:
        """`count` samples at full resolution, repeated if there are fewer."""

    @abstractmethod
    def stream(
        self,
        level: Level,
        batch_size: int,
        seed: int,
        seen: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Batch]:
        """Endless shuffled batches, from the point where `seen` samples have been drawn."""

    @abstractmethod
    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """One pass at full resolution, over all samples or about `most` of them."""

    @abstractmethod
    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """One pass of whole batches at full resolution, which leaves `stream` undisturbed."""

    def all_targets(self) -> Iterator[Tensor]:
        """The targets in chunks. Where each means decoding a sample, those of a few seconds."""
        end = time.perf_counter() + SCAN_SECONDS
        for _, targets in self.ordered(16):
            yield targets
            if time.perf_counter() > end:
                break
        else:
            return
        # Data is often sorted by class, so look over the rest of it too.
        yield from (targets for _, targets in self.ordered(16, most=256))

    def pieces(self, most: int | None) -> int:
        """The most ranks among which `ordered` can divide the samples."""
        return min(self.count, most or self.count)

    def cache_levels(self, levels: Sequence[Level]) -> None:  # noqa: B027
        """Cache `levels` from now on, and no others. All ranks call it together."""

    def move_to(self, device: torch.device) -> None:  # noqa: B027
        """Keep the data on `device` from now on, if that is possible and it fits."""

    @property
    def epoch_size(self) -> int:
        return self.count

    def target_rule(self, level: Level) -> Rule:
        return "decimate" if self.label_maps else level.rule

    def restrict(self, batch: Batch, level: Level, lots: Array | None = None) -> Batch:
        """A finer batch at `level`, with nothing rounded or kept. `lots` place its windows."""
        inputs, targets = batch
        if inputs.shape[2:] != level.grid:
            inputs = resample(_exact(inputs), level.grid, level.rule)
        if level.target_grid is not None:
            targets = targets if self.label_maps else _exact(targets)
            targets = resample(targets, level.target_grid, self.target_rule(level))
        ours, theirs = _windows(level, lots, len(inputs))
        return cut(inputs, ours) if ours else inputs, cut(targets, theirs) if theirs else targets


def window_positions(level: Level, seed: int, seen: int, count: int) -> Array | None:
    """Where the windows of a whole batch lie, however the ranks divide it."""
    if level.window is None:
        return None
    return np.random.default_rng(derive_seed(seed, "windows", seen)).random(
        (count, len(level.grid))
    )


def _windows(level: Level, lots: Array | None, count: int) -> list[list[Box] | None]:
    """The boxes of the inputs and of the targets. With no lots they lie in the middle."""
    if level.window is None:
        return [None, None]
    lots = np.full((count, len(level.grid)), 0.5) if lots is None else lots
    return [boxes(level, lots, grid) if grid else None for grid in (level.grid, level.target_grid)]


def _exact(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


class IndexedSamples(Samples):
    """Samples that can be fetched by number."""

    @abstractmethod
    def fetch(
        self, rows: Array, level: Level | None = None, lots: Array | None = None
    ) -> Batch: ...

    def peek(self, count: int) -> Batch:
        return self.fetch(np.resize(spaced_rows(self.count, count), count))

    def order(self, batch_size: int, seed: int, seen: int) -> Iterator[Array]:
        """The numbers of the samples in each batch of `stream`."""
        # A batch runs on into the next epoch, so every batch is full and no sample is dropped.
        epoch, offset = divmod(seen, self.count)
        queue = np.empty(0, np.int64)
        while True:
            while len(queue) < batch_size:
                order = np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(
                    self.count
                )
                queue, epoch, offset = np.concatenate([queue, order[offset:]]), epoch + 1, 0
            rows, queue = queue[:batch_size], queue[batch_size:]
            yield rows

    def stream(
        self,
        level: Level,
        batch_size: int,
        seed: int,
        seen: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Batch]:
        for rows in self.order(batch_size, seed, seen):
            ours, lots = group.shard(batch_size), window_positions(level, seed, seen, batch_size)
            seen += batch_size
            yield self.fetch(rows[ours], level, None if lots is None else lots[ours])

    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        rows = spaced_rows(self.count, most or self.count)
        rows, step = rows[group.shard(len(rows))], -(-batch_size // group.size)
        for start in range(0, len(rows), step):
            yield self.fetch(rows[start : start + step])

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        rows = np.random.default_rng(seed).permutation(self.count)
        for end in range(batch_size, self.count + 1, batch_size):
            yield self.fetch(rows[end - batch_size : end][group.shard(batch_size)])


class ArraySamples(IndexedSamples):
    """Samples in memory or in files of arrays, with each level cached."""

    def __init__(self, inputs: Rows, targets: Rows, store: Store | None) -> None:
        self.count = len(inputs)
        self.inputs, self.targets = Pyramid(inputs, store), Pyramid(targets, store)
        self._device: torch.device | None = None
        self._resident: dict[Level, Batch | None] = {}

    def fetch(self, rows: Array, level: Level | None = None, lots: Array | None = None) -> Batch:
        if level is None:
            return self._from_host(rows, Level(self.inputs.full.shape[2:]))
        if self._device is not None:
            if (whole := level.whole) not in self._resident:
                self._resident[whole] = self._upload(whole, self._device)
            if (resident := self._resident[whole]) is not None:
                index = torch.from_numpy(rows)
                if self._device.type == "cuda":
                    index = index.pin_memory().to(self._device, non_blocking=True)
                inputs, targets = (
                    cut([part[row] for row in rows], where) if where else part[index]
                    for part, where in zip(resident, _windows(level, lots, len(rows)), strict=True)
                )
                return inputs, targets
        return self._from_host(rows, level, lots=lots)

    def all_targets(self) -> Iterator[Tensor]:
        targets = self.targets.full
        if isinstance(targets, LazyArray) and targets.dtype.kind == "f":
            return super().all_targets()
        return (as_tensor(np.array(chunk)) for chunk in chunks(targets))

    def cache_levels(self, levels: Sequence[Level]) -> None:
        self.inputs.cache_levels((level.grid, level.rule) for level in levels)
        self.targets.cache_levels((level.target_grid, self.target_rule(level)) for level in levels)
        wholes = {level.whole for level in levels}
        self._resident = {level: data for level, data in self._resident.items() if level in wholes}

    def move_to(self, device: torch.device) -> None:
        self._device = device

    def bytes_at(self, level: Level) -> int:
        first = self._from_host(np.arange(1), level.whole, keep=False)
        return self.count * sum(part.nbytes for part in first)

    def _from_host(
        self, rows: Array, level: Level, keep: bool = True, lots: Array | None = None
    ) -> Batch:
        ours, theirs = _windows(level, lots, len(rows))
        batch = (
            self.inputs.fetch(rows, level.grid, level.rule, keep, ours),
            self.targets.fetch(rows, level.target_grid, self.target_rule(level), keep, theirs),
        )
        self.resampling_seconds = self.inputs.resampling_seconds + self.targets.resampling_seconds
        return batch

    def _upload(self, level: Level, device: torch.device) -> Batch | None:
        """The whole of a level on the device, if that leaves most of its memory to the model."""
        first = self._from_host(np.arange(1), level, keep=False)
        size = self.bytes_at(level)
        if device.type == "cuda" and size > torch.cuda.mem_get_info(device)[0] // 4:
            return None
        inputs, targets = (
            torch.empty((self.count, *part.shape[1:]), dtype=part.dtype, device=device)
            for part in first
        )
        chunk = max(1, 2**26 * self.count // size)
        for start in range(0, self.count, chunk):
            end = min(start + chunk, self.count)
            batch = self._from_host(np.arange(start, end), level, keep=False)
            inputs[start:end], targets[start:end] = batch
        return inputs, targets
