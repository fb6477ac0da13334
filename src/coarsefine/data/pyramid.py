"""An array of samples with cached copies on coarser grids."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    as_tensor,
    is_channels_last,
    spaced_rows,
    take,
)
from coarsefine.data.store import Store
from coarsefine.grids.level import Grid, Rule
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import Box
from coarsefine.runtime.clock import Stopwatch

# Rounding adds noise with a deviation of 0.29. Past this spread that is under 2% of the signal.
ROUNDABLE_SPREAD = 16.0

Cached = list[Array]
"""The samples, and a flag for each that has been filled in. Empty where nothing is kept."""


class Pyramid:
    """Restricts each sample when a cached level first asks for it, and never again.

    A short stage therefore pays only for the samples that it sees. With no store nothing is kept.
    """

    def __init__(self, full: Rows, store: Store | None, resampling: Stopwatch) -> None:
        self.full, self.store, self._resampling = full, store, resampling
        self._levels: dict[tuple[Grid, Rule], Cached] = {}
        self._read: Cached | None = None
        self._roundable: bool | None = None

    def cache_levels(self, levels: Iterable[tuple[Grid | None, Rule]]) -> None:
        """Make room for `levels`, and free all others. The ranks of a machine call it together."""
        wanted = [(grid, rule) for grid, rule in levels if grid and not self._is_full(grid)]
        self._levels = {key: level for key, level in self._levels.items() if key in wanted}
        if (store := self.store) is None:
            return
        if self._read is None and isinstance(self.full, LazyArray):
            # What is on a disk already is worth keeping only in memory, and the levels come first.
            fits = 2 * self.full.size * self.full.dtype.itemsize <= store.free_bytes
            allocate = partial(self._allocate, store, self.full.shape, self.full.dtype)
            self._read = store.share_arrays(allocate if fits else list)
        for grid, rule in wanted:
            if (grid, rule) not in self._levels:
                shape = (*self.full.shape[: -len(grid)], *grid)
                allocate = partial(self._allocate, store, shape, self._dtype(rule))
                self._levels[grid, rule] = store.share_arrays(allocate)

    def fetch(
        self,
        rows: Array,
        grid: Grid | None,
        rule: Rule,
        keep: bool = True,
        windows: Sequence[Box] | None = None,
    ) -> Tensor:
        """Return the samples `rows` on `grid`. The values do not depend on what is cached."""
        pick = take if windows is None else partial(_take_windows, windows=windows)
        if not grid or self._is_full(grid):
            return as_tensor(pick(self._at_full(rows), rows))
        make = partial(self._restrict, grid=grid, rule=rule)
        if keep and (cached := self._levels.get((grid, rule))):
            return as_tensor(pick(_filled(cached, rows, make), rows))
        return as_tensor(make(rows) if windows is None else pick(make(rows), np.arange(len(rows))))

    def _is_full(self, grid: Grid) -> bool:
        return self.full.shape[-len(grid) :] == grid

    def _allocate(self, store: Store, shape: tuple[int, ...], dtype: np.dtype) -> Cached:
        return [
            store.allocate(shape, dtype, is_channels_last(self.full)),
            np.zeros(len(self.full), bool),
        ]

    def _at_full(self, rows: Array) -> Rows:
        """Return an array that has the samples `rows` at full resolution, in their own places."""
        return _filled(self._read, rows, partial(take, self.full)) if self._read else self.full

    def _restrict(self, rows: Array, grid: Grid, rule: Rule) -> Array:
        with self._resampling:
            x, dtype = as_tensor(take(self._at_full(rows), rows)), self._dtype(rule)
            if dtype.kind == "f" and not x.is_floating_point():
                x = x.float()
            x = resample(x, grid, rule)
            if dtype.kind != "f" and x.is_floating_point():
                x = x.round()
        return x.numpy().astype(dtype, copy=False)

    def _dtype(self, rule: Rule) -> np.dtype:
        """Return the source's dtype, unless means of small integers would be lost by rounding."""
        dtype = self.full.dtype.newbyteorder("=")
        if rule == "decimate" or dtype.kind == "f":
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


def _take_windows(array: Rows, rows: Array, windows: Sequence[Box]) -> Array:
    """Return a window of each sample. Of an array that is mapped, nothing else is read."""
    samples = array[rows] if isinstance(array, LazyArray) else [array[row] for row in rows]
    return np.stack([sample[part] for sample, part in zip(samples, windows, strict=True)])
