"""Windows: crops that cover the same region of an input and of its target."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coarsefine.grids.level import Grid, Level

Box = tuple[Any, ...]
"""An index that crops the trailing axes of one sample."""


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


def boxes(
    level: Level, positions: NDArray[Any], grid: Grid, periodic: Sequence[int] = ()
) -> list[Box]:
    """Return each sample's window, on the input's or the target's `grid`.

    `positions` place them: a number in [0, 1) for each sample and axis. On the `periodic` axes a
    window may run over the end, and go on at the start.
    """
    edges, window = np.array(level.grid), np.array(level.shape)
    stride = np.array(strides(level))
    places = (edges - window) // stride + 1
    places[list(periodic)] = (edges // stride)[list(periodic)]
    starts = (positions * places).astype(np.int64) * stride
    corners = (starts * np.array(grid) // edges).tolist()
    sizes = (window * np.array(grid) // edges).tolist()
    return [_wrapped(corner, sizes, grid) if periodic else box(corner, sizes) for corner in corners]


def _wrapped(starts: Sequence[int], sizes: Sequence[int], grid: Grid) -> Box:
    lines = zip(starts, sizes, grid, strict=True)
    return (..., *np.ix_(*(np.arange(at, at + size) % edge for at, size, edge in lines)))


def crop(samples: Sequence[Tensor] | Tensor, windows: Sequence[Box]) -> Tensor:
    """Return a batch of each sample's window."""
    return torch.stack([sample[part] for sample, part in zip(samples, windows, strict=True)])
