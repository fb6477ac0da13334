"""A model's output for a sample of any size, from overlapping windows of one size."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.windows import Box, blocks, box, box_of, strides

OVERLAP = 0.25
"""The least share of its edge that a window has in common with the next."""
DEVIATION = 0.125
"""Of the Gaussian that weights a window's cells, as a share of its edge."""
FADE = 8
"""In the middle of a given overlap, one window fades into the next over so many cells."""
ALIGNMENT = 16
"""Such windows start at multiples of this, so that a network's strides meet the same cells."""
PIECE_VALUES = 2**26
"""Larger outputs come in pieces. The windows that two pieces share are computed twice."""
BATCH_CELLS = 2**18

Apply = Callable[[NDArray[Any]], Tensor]
"""Turns a batch of windows into outputs of shape (windows, channels, *grid)."""


def mirror_padded(cells: NDArray[Any], grid: Sequence[int]) -> NDArray[Any]:
    """Return (channels, *edges) with every axis that is shorter than `grid` mirrored at its end."""
    missing = np.maximum(0, np.subtract(grid, cells.shape[1:])).tolist()
    if not any(missing):
        return cells
    return np.pad(cells, [(0, 0), *((0, count) for count in missing)], "symmetric")


class Growth(NamedTuple):
    """How far windows may grow past the size at which a model was trained. Summaries store it."""

    cells: int
    multiples: Sequence[int]
    """Of a window's edges."""


@dataclass(frozen=True)
class SlidingWindows:
    """Blends windows with weights that fall to almost nothing at their borders, so no seam shows.

    By default all windows have one size, as a model that was trained on patches needs, and share a
    quarter of their edge. If the overlap is given, a window's outer cells are only context, and the
    last one ends with the sample. The result is then that of one pass over the whole sample, for
    any model that looks no further than `(overlap - FADE) / 2` cells.

    Args:
        window: The grid of a window, and that of its output.
        channels: About how many the output has, to limit the memory.
        overlap: How many cells neighbouring windows share.
        growth: With it, each sample gets as few and as large windows as that allows. They share as
            many cells as `window`s would.
    """

    window: Level
    channels: int
    overlap: int | None = None
    growth: Growth | None = None
    shared: Grid | None = None
    """The cells that windows share on each axis, in place of a quarter."""

    def _grown_for(self, growth: Growth, edges: Grid) -> "SlidingWindows":
        least, shared = (
            np.array(self.window.grid),
            np.array(list(map(self._overlap, range(len(edges))))),
        )
        multiples, counts = np.lcm(growth.multiples, strides(self.window)), np.ones_like(least)
        while True:
            size = np.ceil((edges + (counts - 1) * shared) / counts / multiples) * multiples
            size = np.maximum(least, size.astype(int))
            if size.prod() <= max(growth.cells, least.prod()):
                break
            counts[(size / least).argmax()] += 1
        window = tuple(size.tolist())
        level = Level(window, self.output_grid(window))
        return SlidingWindows(level, self.channels, shared=tuple(shared.tolist()))

    @property
    def _output_window(self) -> Grid:
        return self.window.target_grid or self.window.grid

    def output_grid(self, grid: Grid) -> Grid:
        return scaled(grid, self.window.grid, self._output_window)

    def pieces(
        self, apply: Apply, cells: Any, grid: Grid | None = None
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yield the output for `cells`, of shape (channels, *edges), piece by piece with its place.

        Only a batch of windows is read at a time. With `grid`, the output is interpolated to that.
        """
        if self.growth is not None:
            yield from self._grown_for(self.growth, cells.shape[1:]).pieces(apply, cells, grid)
            return
        for place, positions in self._places(cells.shape[1:], grid):
            yield place, self._at_positions(apply, cells, positions)

    def window_count(self, edges: Grid, grid: Grid | None = None) -> int:
        """Return how many windows `pieces` takes for a sample with these `edges`."""
        if self.growth is not None:
            return self._grown_for(self.growth, edges).window_count(edges, grid)
        places = self._places(edges, grid)
        return sum(math.prod(map(len, self._windows(edges, _span(at)))) for _, at in places)

    def _places(self, edges: Grid, grid: Grid | None) -> Iterator[tuple[Box, list[Tensor]]]:
        """Yield each piece's place on `grid`, and where its cells lie on the output's own."""
        natural = self.output_grid(edges)
        grid = grid or natural
        most = max(PIECE_VALUES // self.channels, 2 ** len(grid) * math.prod(self._output_window))
        if grid != natural:  # Interpolating takes further copies.
            most = max(1, int(most / 2 * min(1, math.prod(grid) / math.prod(natural))))
        for place in blocks(grid, most):
            positions = []
            for part, old, new in zip(place[1:], natural, grid, strict=True):
                centres = torch.arange(part.start, part.stop, device="cpu").double() + 0.5
                positions.append((centres * old / new - 0.5).clamp(0, old - 1))
            yield place, positions

    def _at_positions(self, apply: Apply, cells: Any, positions: list[Tensor]) -> Tensor:
        source = _span(positions)
        values = self._blended(apply, cells, source)
        for axis, (line, part) in enumerate(zip(positions, source, strict=True), 1):
            if len(line) != values.shape[axis] or line.frac().any():
                values = _interpolated(values, axis, line - part.start)
        return values

    def _windows(self, edges: Grid, part: Sequence[slice]) -> list[list["_OnAxis"]]:
        return [self._windows_on(axis, edge, part[axis]) for axis, edge in enumerate(edges)]

    def _blended(self, apply: Apply, cells: Any, part: Sequence[slice]) -> Tensor:
        """Return a part of the output, from all windows that reach into it."""
        windows = product(*(on_axes := self._windows(cells.shape[1:], part)))
        total, count = None, math.prod(map(len, on_axes))
        for size, batch in _batches(windows):
            crops = (np.asarray(cells[box([on.start for on in one], size)]) for one in batch)
            outputs = apply(np.stack([mirror_padded(crop, size) for crop in crops]))
            if count == 1:  # There is nothing to blend.
                return outputs[0][box_of(on.source for on in batch[0])]
            if total is None:
                total = outputs.new_zeros(outputs.shape[1], *(p.stop - p.start for p in part))
            for one, output in zip(batch, outputs, strict=True):
                weights = reduce(lambda a, b: a[..., None] * b, (on.weights for on in one))
                used = output[box_of(on.source for on in one)]
                total[box_of(on.target for on in one)].addcmul_(used, weights.to(used))
        assert total is not None
        return total

    def _windows_on(self, axis: int, edge: int, part: slice) -> list["_OnAxis"]:
        """Return the windows along one axis of `edge` input cells that reach into `part`."""
        size, output_size = self.window.grid[axis], self._output_window[axis]
        starts = self._starts(axis, edge)
        sizes = [size if self.overlap is None else min(size, edge - start) for start in starts]
        places = [start * output_size // size for start in starts]
        cells = torch.arange(output_size, device="cpu").double() + 0.5
        weights = [torch.exp(-0.5 * ((cells / output_size - 0.5) / DEVIATION) ** 2)] * len(starts)
        if self.overlap is not None:
            context = max(0, (self._overlap(axis) - FADE) // 2)
            rising = ((cells * size / output_size - context) / FADE).clamp(0, 1)
            weights[1:] = [one * rising for one in weights[1:]]
            weights[:-1] = [one * rising.flip(0) for one in weights[:-1]]
        sums = cells.new_zeros(places[-1] + output_size)
        for place, one in zip(places, weights, strict=True):
            sums[place : place + output_size] += one
        found = []
        for start, length, place, one in zip(starts, sizes, places, weights, strict=True):
            low, high = max(place, part.start), min(place + output_size, part.stop)
            if low < high:
                source = slice(low - place, high - place)
                target = slice(low - part.start, high - part.start)
                found.append(_OnAxis(start, length, source, target, one[source] / sums[low:high]))
        return found

    def _starts(self, axis: int, edge: int) -> list[int]:
        size, stride = self.window.grid[axis], strides(self.window)[axis]
        room, step = max(0, edge - size), size - self._overlap(axis)
        if self.overlap is None:  # They are spread evenly.
            room = math.ceil(room / stride)
            count = 1 + math.ceil(room / max(1, step // stride))
            return (np.linspace(0, room, count).round().astype(int) * stride).tolist()
        if step >= math.lcm(stride, ALIGNMENT):
            stride = math.lcm(stride, ALIGNMENT)
        step = max(1, step // stride) * stride
        return list(range(0, room + step, step))

    def _overlap(self, axis: int) -> int:
        size = self.window.grid[axis]
        if self.overlap is None or self.overlap >= size:
            return math.ceil(OVERLAP * size) if self.shared is None else self.shared[axis]
        return self.overlap


@dataclass(frozen=True)
class _OnAxis:
    """A window along one axis."""

    start: int
    size: int
    """Both in cells of the input."""
    source: slice
    """The part of its output that is wanted."""
    target: slice
    """Where that lies in the piece."""
    weights: Tensor
    """They add up to one over the windows that cover a cell."""


def _batches(
    windows: Iterable[tuple[_OnAxis, ...]],
) -> Iterator[tuple[Grid, list[tuple[_OnAxis, ...]]]]:
    """Yield windows of one size, a few at a time, with that size."""
    by_size = defaultdict(list)
    for window in windows:
        by_size[tuple(on.size for on in window)].append(window)
    for size, alike in by_size.items():
        count = max(1, BATCH_CELLS // math.prod(size))
        for first in range(0, len(alike), count):
            yield size, alike[first : first + count]


def _span(positions: list[Tensor]) -> list[slice]:
    """Return the cells between which `positions` lie, on each axis."""
    return [slice(int(line[0]), math.ceil(line[-1]) + 1) for line in positions]


def _interpolated(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Return `x` at fractional `positions` along an axis, by linear interpolation."""
    below, above = (
        x.index_select(axis, i.long().to(x.device)) for i in (positions, positions.ceil())
    )
    return below.lerp_(above, positions.frac().to(x).view(-1, *[1] * (x.ndim - axis - 1)))
