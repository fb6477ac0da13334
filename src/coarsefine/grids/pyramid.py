"""An array of samples with cached copies on coarser grids."""

import time

import numpy as np
import torch
from torch import Tensor

from coarsefine.grids.level import Grid, Rule
from coarsefine.grids.resample import resample
from coarsefine.grids.store import Array, Store, is_channels_last, take

# Rounding adds noise with a deviation of 0.29. Past this spread that is under 2% of the signal.
ROUNDABLE_SPREAD = 16.0


def as_tensor(array: Array) -> Tensor:
    """`array` as a tensor, in a byte order and dtype for which torch has kernels."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int32 if dtype.itemsize == 2 else np.int64)
    return torch.from_numpy(array.astype(dtype, copy=False))


def spaced_rows(count: int, most: int) -> Array:
    """Up to `most` sample numbers, spread evenly, since data is often sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


class Pyramid:
    """Restricts each sample when a level first asks for it, and never again.

    A short stage therefore pays only for the samples that it sees. With no store nothing is kept.
    """

    def __init__(self, full: Array, store: Store | None) -> None:
        self.full = full
        self.store = store
        self.resampling_seconds = 0.0
        self._levels: dict[tuple[Grid, Rule], tuple[Array, Array]] = {}
        self._roundable: bool | None = None

    def fetch(self, rows: Array, grid: Grid | None, rule: Rule, keep: bool = True) -> Tensor:
        """The samples `rows` on `grid`. The values do not depend on `keep`."""
        if not grid or self.full.shape[-len(grid) :] == grid:
            return as_tensor(take(self.full, rows))
        start = time.perf_counter()
        if self.store is None or not keep:
            values = self._restrict(rows, grid, rule)
            self.resampling_seconds += time.perf_counter() - start
            return as_tensor(values)
        if (grid, rule) not in self._levels:
            shape = (*self.full.shape[: -len(grid)], *grid)
            cells = self.store.allocate(shape, self._dtype(rule), is_channels_last(self.full))
            self._levels[grid, rule] = cells, np.zeros(len(self.full), bool)
        cells, made = self._levels[grid, rule]
        missing = rows[~made[rows]]
        if len(missing):
            missing = np.unique(missing)
            cells[missing] = self._restrict(missing, grid, rule)
            made[missing] = True
            self.resampling_seconds += time.perf_counter() - start
        return as_tensor(take(cells, rows))

    def retain(self, grids: set[Grid | None]) -> None:
        """Free every level but those on `grids`."""
        self._levels = {key: level for key, level in self._levels.items() if key[0] in grids}

    def _restrict(self, rows: Array, grid: Grid, rule: Rule) -> Array:
        x, dtype = as_tensor(take(self.full, rows)), self._dtype(rule)
        if dtype.kind == "f" and not x.is_floating_point():
            x = x.float()
        x = resample(x, grid, rule)
        if dtype.kind != "f" and x.is_floating_point():
            x = x.round()
        return x.numpy().astype(dtype, copy=False)

    def _dtype(self, rule: Rule) -> np.dtype:
        """The source's dtype, unless means of small integers would be lost by rounding."""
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
