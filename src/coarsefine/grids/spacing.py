"""What a model is being shown, for layers that work in physical units.

A tensor's shape cannot tell, since a window is as small as a coarse sample.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from coarsefine.grids.level import Grid, Level

# Not a context variable, which autograd's threads would not see when they recompute a layer.
_shown: list[tuple[Grid, Level]] = []


@contextmanager
def at_level(full: Grid, level: Level) -> Iterator[None]:
    _shown.append((full, level))
    try:
        yield
    finally:
        _shown.pop()


def cell_edges(grid: Grid, extent: tuple[float, ...] | None) -> list[float]:
    """For a tensor on `grid`: in the units of a whole sample's `extent`, or else in cells of the
    full resolution."""
    full, level = _shown[-1] if _shown else (grid, Level(grid))
    if len(full) != len(grid):  # The layer acts on slices of the sample.
        full, level = grid, Level(grid)
    if extent is None:
        return [fine / coarse for fine, coarse in zip(full, level.grid, strict=True)]
    axes = zip(extent, level.shape, level.grid, grid, strict=True)
    return [length * window / whole / edge for length, window, whole, edge in axes]
