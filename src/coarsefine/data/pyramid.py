"""An array of samples with cached copies on coarser grids."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from coarsefine.data.allocator import Allocator
from coarsefine.data.disk_cache import Key
from coarsefine.data.rows import (
    CHUNK_VALUES,
    Array,
    LazyArray,
    Rows,
    as_tensor,
    is_channels_last,
    spaced_rows,
    take,
)
from coarsefine.data.store import Store
from coarsefine.errors import format_shape
from coarsefine.grids.level import EntryRule, Grid
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import Region, crop_each
from coarsefine.runtime.clock import Stopwatch
from coarsefine.runtime.threads import map_ahead, threads_for

# Rounding adds noise with a deviation of 0.29. Past this spread that is under 2% of the signal.
ROUNDABLE_SPREAD = 16.0

Cached = list[Array]
"""The samples, and a flag for each that has been filled in. Empty where nothing is cached."""


class Pyramid:
    """Restricts each sample when a cached level first asks for it, and never again.

    A short stage therefore pays only for the samples that it sees. With no store nothing is
    cached, and neither is a level that has no room. With a `key`, complete levels outlive the run.
    """

    def __init__(
        self, full: Rows, store: Store | None, resampling: Stopwatch, key: Key | None = None
    ) -> None:
        self.full, self.store, self._resampling, self._key = full, store, resampling, key
        self._levels: dict[tuple[Grid, EntryRule], Cached] = {}
        self.periodic: tuple[int, ...] = ()
        self._read: Cached | None = None
        self._roundable: bool | None = None

    def cache_levels(self, levels: Iterable[tuple[Grid | None, EntryRule]]) -> None:
        """Make room for `levels`, and free all others. The ranks of a machine call it together."""
        wanted = [(grid, rule) for grid, rule in levels if grid and not self._is_full(grid)]
        self._release([level for level in self._levels if level not in wanted])
        if (store := self.store) is None:
            return
        if self._read is None and isinstance(self.full, LazyArray):
            # What is on a disk already is worth keeping only in memory, and the levels come first.
            fits = 2 * self.full.size * self.full.dtype.itemsize <= store.free_bytes
            allocate = partial(self._allocate, store, self.full.shape, self.full.dtype)
            self._read = store.share_arrays(allocate if fits else list)
        for grid, rule in wanted:
            if (grid, rule) not in self._levels:
                saved = self._key and store.open_cached(self._key_at(self._key, grid, rule))
                if saved:
                    self._levels[grid, rule] = [*saved, np.ones(len(self.full), bool)]
                else:
                    allocate = partial(self._allocate, store, self._shape(grid), self._dtype(rule))
                    self._levels[grid, rule] = store.share_arrays(allocate)

    def close(self) -> None:
        """Free all levels. Each rank may call it by itself."""
        self._release(list(self._levels))
        if self.store is not None:
            self.store.finish_writing()

    def save_level(self, grid: Grid, rule: EntryRule) -> bool:
        """Make all of a level for later runs, on several threads. Return whether it had room."""
        assert self._key is not None and self.store is not None
        shape, dtype = self._shape(grid), self._dtype(rule)
        step = max(1, CHUNK_VALUES // math.prod(self.full.shape[1:]))
        tasks = np.split(np.arange(len(self.full)), range(step, len(self.full), step))
        threads = threads_for(4 * step * math.prod(self.full.shape[1:]))

        def make(allocator: Allocator) -> list[Array]:
            cells = allocator.allocate(shape, dtype, is_channels_last(self.full))
            made = map_ahead(partial(self._restrict, grid=grid, rule=rule), tasks, threads)
            for rows, values in zip(tasks, made, strict=True):
                cells[rows] = values
            return [cells]

        key = self._key_at(self._key, grid, rule)
        return self.store.save(key, self.bytes_at(grid, rule), make)

    def has_level(self, grid: Grid, rule: EntryRule) -> bool:
        return bool(self._levels.get((grid, rule)))

    def bytes_at(self, grid: Grid | None, rule: EntryRule) -> int:
        if not grid or self._is_full(grid):
            return self.full.size * self.full.dtype.itemsize
        return math.prod(self._shape(grid)) * self._dtype(rule).itemsize

    def fetch(
        self,
        rows: Array,
        grid: Grid | None,
        rule: EntryRule,
        windows: Sequence[Region] | None = None,
    ) -> Tensor:
        """Return the samples `rows` on `grid`. The values do not depend on what is cached."""
        pick = take if windows is None else partial(_take_windows, windows=windows)
        if not grid or self._is_full(grid):
            return as_tensor(pick(self._at_full(rows), rows))
        make = partial(self._restrict, grid=grid, rule=rule)
        if cached := self._levels.get((grid, rule)):
            return as_tensor(pick(_filled(cached, rows, make), rows))
        return as_tensor(make(rows) if windows is None else pick(make(rows), np.arange(len(rows))))

    def _is_full(self, grid: Grid) -> bool:
        return self.full.shape[-len(grid) :] == grid

    def _shape(self, grid: Grid) -> tuple[int, ...]:
        return (*self.full.shape[: -len(grid)], *grid)

    def _key_at(self, key: Key, grid: Grid, rule: EntryRule) -> Key:
        key = key.given(self.full.shape, self.full.dtype.str, self.periodic)
        return key.part(f"at {format_shape(grid)} ({rule})")

    def _release(self, levels: list[tuple[Grid, EntryRule]]) -> None:
        for level in levels:
            cached = self._levels.pop(level)
            if (
                self._key
                and self.store
                and cached
                and cached[0].flags.writeable
                and cached[1].all()
            ):
                self.store.save_later(self._key_at(self._key, *level), cached[0])

    def _allocate(self, store: Store, shape: tuple[int, ...], dtype: np.dtype) -> Cached:
        if not store.has_room(math.prod(shape) * dtype.itemsize):
            return []
        return [
            store.allocate(shape, dtype, is_channels_last(self.full)),
            np.zeros(len(self.full), bool),
        ]

    def _at_full(self, rows: Array) -> Rows:
        """Return an array that has the samples `rows` at full resolution, in their own places."""
        return _filled(self._read, rows, partial(take, self.full)) if self._read else self.full

    def _restrict(self, rows: Array, grid: Grid, rule: EntryRule) -> Array:
        with self._resampling:
            x, dtype = as_tensor(take(self._at_full(rows), rows)), self._dtype(rule)
            if dtype.kind == "f" and not x.is_floating_point():
                x = x.float()
            x = resample(x, grid, rule, self.periodic)
            if dtype.kind != "f" and x.is_floating_point():
                x = x.round()
        return x.numpy().astype(dtype, copy=False)

    def _dtype(self, rule: EntryRule) -> np.dtype:
        """Return the source's dtype, unless means of small integers would be lost by rounding."""
        dtype = self.full.dtype.newbyteorder("=")
        if rule in ("decimate", "alternate") or dtype.kind in "fc":
            return dtype
        if self._roundable is None:
            sample = take(self.full, spaced_rows(len(self.full), 4))
            channels = np.moveaxis(sample, 1, 0).reshape(sample.shape[1], -1)
            # Unlike a deviation, this spread is not widened by a few dense cells in sparse counts.
            low, high = np.percentile(channels.astype(np.float32), [16, 84], axis=1)
            self._roundable = dtype.itemsize <= 2 and (high - low).min() / 2 >= ROUNDABLE_SPREAD
        return dtype if self._roundable else np.dtype(np.float32)


def _filled(cached: Cached, rows: Array, make: Callable[[Array], Array]) -> Array:
    cells, made = cached
    if len(missing := rows[~made[rows]]):
        missing = np.unique(missing)
        cells[missing] = make(missing)
        made[missing] = True
    return cells


def _take_windows(array: Rows, rows: Array, windows: Sequence[Region]) -> Array:
    """Return a window of each sample. Of an array that is mapped, nothing else is read."""
    samples = array[rows] if isinstance(array, LazyArray) else [array[row] for row in rows]
    return np.stack(crop_each(samples, windows))
