"""The one size to which files are brought, where each has a class or a vector."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid

LONGEST_EDGE = 512
"""Photographs of differing sizes are not brought to a larger size than this."""
MAX_PADDING = 8
"""A grid to which files are padded may have this many times the cells of a typical one."""


def median_grid(grids: Collection[Grid]) -> Grid:
    """Return the size to which photographs are scaled: the median, with its aspect kept."""
    median = np.median(np.array([*grids]), 0)
    edges = median * min(1, LONGEST_EDGE / median.max())
    return tuple(edges.round().clip(1).astype(int).tolist())


def enclosing_grid(grids: Collection[Grid]) -> Grid:
    """Return the smallest grid that holds every file, but for a few that are far larger."""
    sizes = np.array([*grids], float)
    typical = max(sizes.prod(1).mean(), np.median(sizes, 0).prod())
    largest_first = np.sort(sizes, 0)[::-1]
    grid = next(row for row in largest_first if math.prod(row) <= MAX_PADDING * typical)
    return tuple(grid.astype(int).tolist())


def fitting_note(grids: Collection[Grid], grid: Grid, fitting: str) -> str | None:
    """Return what is done to files of these sizes, or None if all have the size `grid`."""
    if (counts := Counter(grids)).keys() == {grid}:
        return None
    by_cells = sorted(counts, key=math.prod)
    ends = dict.fromkeys(map(format_shape, (by_cells[0], by_cells[-1])))
    larger = sum(count for size, count in counts.items() if np.greater(size, grid).any())
    shape = format_shape(grid)
    done = {
        "resize": f"resized to {shape}",
        "letterbox": f"scaled to fit {shape} with their aspect kept, and padded with zeros",
    }.get(fitting, f"padded with zeros to {shape}")
    if fitting == "resize" and any(abs(h * grid[1] / (w * grid[0]) - 1) > 0.1 for h, w in counts):
        done += ", which stretches some. --keep-aspect pads them instead"
    elif fitting == "pad" and larger:
        done = f"cropped or {done}"
    elif fitting == "shrink" and larger:
        done += f", and the {larger:,} larger ones are shrunk to fit with their aspect kept"
    return f"Files of {' to '.join(ends)} are {done}."
