"""Windows: crops that cover the same region of an input and of its target."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.rows import Array, LazyArray, Rows
from coarsefine.grids.level import Grid, Level

Box = tuple[Any, ...]
"""An index that crops the trailing axes of one sample."""


def box(starts: Iterable[int], sizes: Iterable[int]) -> Box:
    return (..., *(slice(at, at + size) for at, size in zip(starts, sizes, strict=True)))


def strides(level: Level) -> Grid:
    """How many input cells lie between two faces that are also faces of the target's cells."""
    pairs = zip(level.grid, level.target_grid or level.grid, strict=True)
    return tuple(edge // math.gcd(edge, other) for edge, other in pairs)


def boxes(level: Level, lots: Array, grid: Grid) -> list[Box]:
    """Each sample's window, on the input's or the target's `grid`.

    `lots` place them: a number in [0, 1) for each sample and axis.
    """
    edges, window, stride = np.array(level.grid), np.array(level.shape), np.array(strides(level))
    starts = (lots * ((edges - window) // stride + 1)).astype(np.int64) * stride
    corners, sizes = ((cells * np.array(grid) // edges).tolist() for cells in (starts, window))
    return [box(corner, sizes) for corner in corners]


def cut(samples: Sequence[Tensor] | Tensor, where: Sequence[Box]) -> Tensor:
    return torch.stack([sample[part] for sample, part in zip(samples, where, strict=True)])


def take_windows(array: Rows, rows: Array, where: Sequence[Box]) -> Array:
    """Of an array in memory or mapped into it, only the windows are read."""
    samples = array[rows] if isinstance(array, LazyArray) else [array[row] for row in rows]
    return np.stack([sample[part] for sample, part in zip(samples, where, strict=True)])
