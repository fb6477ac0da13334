"""The source of batches: it reads a region of each sample at a level.

A region is a whole sample, a window or a patch. Subclasses differ in where the samples are stored
and in how regions are placed. Code outside this package uses only what `Samples` declares.
"""

import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case
from coarsefine.data.entry import Entry, pair_entries
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.data.sources import SCAN_SECONDS, as_array, check_finite
from coarsefine.data.store import Store
from coarsefine.errors import DamagedSampleError
from coarsefine.grids.level import Grid, Level
from coarsefine.runtime.clock import Stopwatch, now
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed
from coarsefine.runtime.threads import map_ahead

FALLBACK_GB = 0.25
"""With the cache off, this much memory still holds the few samples that checks read repeatedly."""
EXCERPT_SAMPLES, SCAN_BATCH = 32, 16
PART_VALUES = 2**26
"""A device restricts so many at a time, since a coarse level's batch may be large."""
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Unrestricted(Batch):
    """A batch that has been read ahead, and is still to be brought to its level."""

    level: Level = field(default_factory=lambda: Level(()))


class Samples(ABC):
    """A source of batches, which keep the stored dtypes.

    A `batch_size` is that of a whole `group`, and each rank is given its own shard.
    """

    count: int
    entries: tuple[Entry, ...] = pair_entries()
    """What each tensor of a batch is."""
    patch: Level | None = None
    """The size of the region that counts as full resolution. None is the whole sample."""
    cases: Sequence[Case] = ()
    """The whole samples from which a `patch` is cut. They are scored by sliding windows."""
    pads = False
    """Whether the first target may have cells that only fill up a patch, and are marked so."""
    reads_windows_alone = False
    """Whether a window is read and restricted without the rest of its grid."""
    enough_to_score = 2048
    """With no validation data, the metrics come from so many training samples."""
    is_repeatable = False
    """Whether `fetch` gives the same values for a sample every time."""
    reloads_samples = False
    """Whether every read loads a whole sample again, however little of it is needed."""
    loader_batch_size: int | None = None
    """The batch size of the loader that the samples came from, if they did."""
    makes_own_batches = False
    """Whether a loader decides what is in each batch, so that samples cannot be fetched."""
    loads_in_background = False
    replicas = 1
    """The number of ranks among which a loader's own sampler has divided the samples."""

    def __init__(self, store: Store | None) -> None:
        self.resampling, self.waiting = Stopwatch(), Stopwatch()
        self._cache, self._cache_name = store or Store(FALLBACK_GB), object()
        self._classes: int | None = None
        self._ignore_index = -1
        self._device: torch.device | None = None
        self._thread = threading.get_ident()

    @abstractmethod
    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        """Return a region of each of the samples `rows`, by default at full resolution.

        `positions` place the regions, and come from the method of that name.
        """

    def positions(self, level: Level, seed: int, seen: int, count: int) -> Array | None:
        """Return a row of random numbers for each region of a batch, if there is a choice."""
        if level.window is None:
            return None
        generator = np.random.default_rng(derive_seed(seed, "windows", seen))
        return generator.random((count, len(level.grid)))

    def draw(
        self, rows: Array, level: Level, seed: int, seen: int, shard: slice = slice(None)
    ) -> Batch:
        """Return a `shard` of a training batch, whose regions come after `seen` others."""
        if (positions := self.positions(level, seed, seen, len(rows))) is not None:
            numbers = np.arange(seen, seen + len(rows))[shard]
            positions = self._on_rare_classes(rows[shard], level, positions[shard], seed, numbers)
        return self.fetch(rows[shard], level, positions)

    def at_level(self, batch: Batch, level: Level, seed: int, number: int) -> tuple[Batch, Batch]:
        """Return the regions of a user's batch of whole samples, at full resolution and `level`."""
        return batch, batch.at(level, self.positions(level, seed, number, len(batch)))

    def order(self, batch_size: int, seed: int, seen: int) -> Iterator[Array]:
        """Yield the numbers of the samples in each batch of `stream`."""
        # A batch runs on into the next epoch, so every batch is full and no sample is dropped.
        epoch, offset = divmod(seen, self.count)
        queue = np.empty(0, np.int64)
        while True:
            while len(queue) < batch_size:
                generator = np.random.default_rng(derive_seed(seed, "epoch", epoch))
                queue = np.concatenate([queue, generator.permutation(self.count)[offset:]])
                epoch, offset = epoch + 1, 0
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
        """Yield shuffled batches without end, from the point where `seen` samples were drawn."""
        shard = group.shard(batch_size)

        def batch(order: tuple[int, Array]) -> Batch:
            first, rows = order
            return self.draw(rows, level, seed, first, shard)

        firsts = itertools.count(seen, batch_size)
        return self._batches(batch, zip(firsts, self.order(batch_size, seed, seen), strict=False))

    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """Yield one pass at full resolution, over all samples or about `most` of them."""
        rows, step = self.spread_rows(most, group), group.largest_shard(batch_size)
        for start in range(0, len(rows), step):
            yield self.fetch(rows[start : start + step])

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """Yield one pass of whole batches at full resolution, leaving `stream` undisturbed."""
        rows = np.random.default_rng(seed).permutation(self.count)
        for end in range(batch_size, self.count + 1, batch_size):
            yield self.fetch(rows[end - batch_size : end][group.shard(batch_size)])

    def spread_rows(self, most: int | None, group: ProcessGroup) -> Array:
        """Return this rank's share of the numbers of all samples, or of `most` of them."""
        rows = spaced_rows(self.count, most or self.count)
        return rows[group.shard(len(rows))]

    def peek(self, count: int) -> Batch:
        """Return `count` samples at full resolution, repeated if there are fewer."""
        return self.fetch(np.resize(spaced_rows(self.count, count), count))

    def excerpt(self) -> list[Array]:
        """Return each entry of a spread of the samples, to measure its values."""
        batch = self.peek(min(EXCERPT_SAMPLES, self.count))
        return [as_array(tensor, "samples") for tensor in batch.tensors]

    def regions(self, count: int, size: Grid | None = None) -> "Samples":
        """Return samples that are quick to score: of `cases`, the middle of a few.

        By default those regions have the size of a patch.
        """
        return self

    def decoded(self) -> Any:
        """Return the data in a form that opens without decoding it again, if there is one."""
        return None

    def checksum(self, thorough: bool) -> str | None:
        """Return a checksum of the values, or None if they may differ from one read to the next."""
        return None

    def all_targets(self) -> Iterator[Tensor]:
        """Yield the targets in chunks. Where that means decoding samples, only for some seconds."""
        return self._scanned(self.ordered(SCAN_BATCH))

    def _scanned(self, batches: Iterator[Batch]) -> Iterator[Tensor]:
        """Yield the targets of `batches` for some seconds, and then a spread of all targets."""
        end = now() + SCAN_SECONDS
        for batch in batches:
            yield batch.targets
            if now() > end:
                # Data is often sorted by class, so look over the rest of it too.
                yield from (batch.targets for batch in self.ordered(SCAN_BATCH, most=256))
                return

    def targets_to_check(self) -> Iterator[Tensor]:
        """Yield the targets that are looked at before training."""
        return self.all_targets()

    def check_finite_targets(self, name: str, thorough: bool) -> None:
        """Refuse NaN and infinity in the first target. Errors call the samples `name`."""
        done = 0
        for chunk in self.all_targets() if thorough else self.targets_to_check():
            check_finite(as_array(chunk, name), f"{name} targets", done)
            done += len(chunk)

    def expect_labels(self, classes: int | None, ignore_index: int) -> None:
        """Say how the labels are numbered, so that those not yet seen are checked when read."""
        self._classes, self._ignore_index = classes, ignore_index

    def prepare_sampling(self) -> None:  # noqa: B027
        """Do now what placing the regions needs, so that it does not count as training."""

    def cached(self, what: Hashable, make: Callable[[], T], required: bool = False) -> T:
        """Return something that is made from the samples, as `Store.cached` does."""
        return self._cache.cached((self._cache_name, what), make, required)

    def remembered(self, what: str, find: Callable[[], Any], *settings: object) -> Any:
        """Return what `find` finds in the samples. Large ones keep it, as JSON, for later runs."""
        return find()

    def fingerprints(self, hashed_values: int) -> Array | None:
        """Return each sample's fingerprint, or None if that would mean reading much data."""
        return None

    def loading_seconds(self) -> float:
        """Return how long a sample takes to load, if it is decoded anew at every level."""
        return 0.0

    def set_entries(self, entries: tuple[Entry, ...]) -> None:
        """Say what each tensor is, once the task is known."""
        self.entries = entries

    def check_one_shape(self) -> None:  # noqa: B027
        """Raise `DifferingShapesError` now, if that would otherwise show only in training."""

    def most_shards(self, most: int | None) -> int:
        """Return the most ranks among which `ordered` can divide the samples."""
        return min(self.count, most or self.count)

    def cache_levels(self, levels: Sequence[Level]) -> None:  # noqa: B027
        """Cache `levels` from now on, and no others. All ranks call it together."""

    def bytes_at(self, level: Level) -> int:
        """Return what all samples take in the cache at `level`. It is 0 if none are cached."""
        return 0

    def lacks_room_for(self, level: Level) -> bool:
        """Return whether a level would be cached but for its size, and so is made on the fly."""
        return False

    def close(self) -> None:  # noqa: B027
        """Free the cached levels. Complete ones that have a key go to the disk cache."""

    def move_to(self, device: torch.device, room: int) -> None:
        """Restrict on an accelerator from now on. Keep the data there if it takes up to `room`."""
        self._device = device

    def rehearsal(
        self, level: Level, count: int, move: Callable[["Samples"], None]
    ) -> Callable[[], Batch]:
        """Return a function that does the work of making a batch of `count` at `level`, to time it.

        From its second call on, it costs what it will once the level is cached. `move` does to some
        of the samples what training will do to all by `move_to`. These samples stay as they are.
        """
        # A patch of a cached level costs what a window of its shape does at full resolution.
        full = self.patch or Level(self.typical_grid)
        window = replace(full, window=None if level.shape == full.grid else level.shape)
        positions = self.positions(window, 0, 0, count)
        return partial(self.fetch, np.zeros(count, np.int64), window, positions)

    def restricted(self, batch: Batch, level: Level, positions: Array | None = None) -> Batch:
        """Return a batch at full resolution on `level`, by the device if it has been named."""
        if (device := self._device) is None or level.window is not None:
            with self.resampling:
                return batch.at(level, positions)
        if threading.get_ident() != self._thread:  # Only one thread may use a device.
            return _Unrestricted(batch.tensors, batch.entries, level)
        with self.resampling:
            parts = batch.split(min(len(batch), math.ceil(batch.inputs.numel() / PART_VALUES)))
            moved = [part.map(lambda x: to_device(x, device)).at(level) for part in parts]
            return moved[0] if len(moved) == 1 else Batch.concatenate(moved)

    @property
    def oversamples_rare_classes(self) -> bool:
        """Whether regions are placed on rare classes, the more so the smaller they are."""
        return False

    @property
    def typical_grid(self) -> Grid:
        """The median edges of the whole samples."""
        return self.peek(1).grid

    @property
    def epoch_size(self) -> int:
        return self.count

    @property
    def largest_batch(self) -> int:
        """How many distinct samples a batch can have."""
        return self.count

    @property
    def reads_ahead(self) -> bool:
        """Whether the next batch is read on another thread: it is in files, and draws nothing."""
        return False

    def _on_rare_classes(
        self, rows: Array, level: Level, positions: Array, seed: int, numbers: Array
    ) -> Array:
        """Return `positions`, with some moved onto rare classes. `numbers` count the regions."""
        return positions

    def _check_labels(self, labels: Array, name: str) -> None:
        """Refuse a label that no class has. Of much data, only a part was checked at the start."""
        if self._classes is None:
            return
        outside = (labels < 0) | (labels >= self._classes)
        if outside.any() and len(wrong := np.setdiff1d(labels[outside], self._ignore_index)):
            raise DamagedSampleError(
                f"{name} has the label {wrong[-1]:g}, but the classes are numbered 0 to "
                f"{self._classes - 1}. Correct that label, or remove its sample."
            )

    def _batches(self, read: Callable[[T], Batch], orders: Iterator[T]) -> Iterator[Batch]:
        if not self.reads_ahead:
            return map(read, orders)
        return (
            self.restricted(Batch(b.tensors, b.entries), b.level)
            if isinstance(b, _Unrestricted)
            else b
            for b in map_ahead(read, orders, 1)
        )
