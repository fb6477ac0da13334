"""Regions of samples. Windows, patches and tiles are all cropped here."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coarsefine.grids.level import Grid, Level

Box = tuple[Any, ...]
"""An index that crops the trailing axes of one sample."""
MIN_REMAINDER = 0.125
"""A remainder under this share of a tile gets no tile of its own."""


def box(starts: Iterable[int], sizes: Iterable[int]) -> Box:
    """Return the index that crops `sizes` cells from `starts` along the trailing axes."""
    return (..., *(slice(at, at + size) for at, size in zip(starts, sizes, strict=True)))


def box_of(parts: Iterable[slice]) -> Box:
    """Return the index that takes `parts` of the trailing axes."""
    return (..., *parts)


def blocks(grid: Grid, most_cells: int) -> list[Box]:
    """Return boxes of nearly equal edges that divide `grid`, each with at most `most_cells`."""
    counts = np.ones(len(grid), np.int64)
    while math.prod((edges := -(-np.array(grid) // counts)).tolist()) > most_cells:
        counts[edges.argmax()] += max(1, counts[edges.argmax()] // 8)
    lines = [
        [slice(*ends) for ends in pairwise(edge * n // count for n in range(count + 1))]
        for edge, count in zip(grid, np.minimum(counts, grid).tolist(), strict=True)
    ]
    return [(..., *parts) for parts in product(*lines)]


def strides(level: Level) -> Grid:
    """Return the spacing, in input cells, of the cell boundaries that the target's grid shares."""
    pairs = zip(level.grid, level.target_grid or level.grid, strict=True)
    return tuple(edge // math.gcd(edge, other) for edge, other in pairs)


class Region(NamedTuple):
    """A part of a sample, which covers the same space in its inputs and in its targets."""

    start: Sequence[int]
    size: Sequence[int]
    grid: Grid
    """That of the whole sample, in whose cells `start` and `size` are given."""
    wraps: bool = False
    """Whether it goes on at the start of an axis if it runs over the end. Otherwise it ends."""

    def on(self, grid: Grid) -> "Region":
        """Return the same region in the cells of another grid."""
        if grid == self.grid:
            return self
        axes = list(zip(self.start, self.size, self.grid, grid, strict=True))
        start = [at * new // old for at, _, old, new in axes]
        size = [max(1, edge * new // old) for _, edge, old, new in axes]
        return Region(start, size, grid, self.wraps)

    def crop(self, sample: Any) -> Any:
        """Return this region of a tensor or an array on any grid. Nothing else of it is read."""
        start, size, grid, wraps = self.on(sample.shape[-len(self.grid) :])
        if not wraps:
            return sample[box(start, size)]
        axes = zip(start, size, grid, strict=True)
        return sample[(..., *np.ix_(*(np.arange(at, at + n) % edge for at, n, edge in axes)))]


def windows(level: Level, positions: NDArray[Any], periodic: Sequence[int] = ()) -> list[Region]:
    """Return each sample's window at `level`.

    `positions` place them: a number in [0, 1) for each sample and axis. On the `periodic` axes a
    window may run over the end, and go on at the start. So does one that is larger than the grid,
    which is good enough for a trial step.
    """
    starts = (positions * _places(level, periodic)).astype(np.int64) * strides(level)
    wraps = bool(periodic) or bool(np.less(level.grid, level.shape).any())
    return [Region(start, level.shape, level.grid, wraps) for start in starts.tolist()]


def position_of(level: Level, corner: NDArray[Any], periodic: Sequence[int] = ()) -> NDArray[Any]:
    """Invert `windows`: return the position of the window that starts at or before `corner`."""
    places, place = _places(level, periodic), corner // strides(level)
    place[list(periodic)] %= places[list(periodic)]
    return np.asarray((place.clip(0, places - 1) + 0.5) / places)


def _places(level: Level, periodic: Sequence[int]) -> NDArray[Any]:
    """Return at how many places a window can start along each axis."""
    edges, stride = np.array(level.grid), np.array(strides(level))
    places = np.maximum(0, edges - level.shape) // stride + 1
    places[list(periodic)] = (edges // stride)[list(periodic)]
    return np.asarray(places)


def tiles(grid: Grid, size: Grid, stride: int) -> list[Region]:
    """Return evenly spread regions that cover `grid`. Each starts at a multiple of `stride`."""
    lines = []
    for edge, tile in zip(grid, size, strict=True):
        places = np.linspace(0, (edge - tile) // stride, math.ceil(edge / tile - MIN_REMAINDER))
        lines.append((stride * places.round().astype(int)).tolist())
    return [Region(start, size, grid) for start in product(*lines)]


def crop_each(samples: Iterable[Any], regions: Iterable[Region]) -> list[Any]:
    """Return each sample's own region."""
    return [region.crop(sample) for sample, region in zip(samples, regions, strict=True)]
