"""The level at which a model is running, for layers that work in physical units.

A tensor's shape cannot tell, since a window is as small as a coarse sample.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.resample import resample

# Not a context variable, which autograd's threads would not see when they recompute a layer.
_active_levels: list[tuple[Grid, Level]] = []


@contextmanager
def at_level(full: Grid, level: Level) -> Iterator[None]:
    """Tell `cell_edges` that the model is running at `level`, of samples on the grid `full`."""
    _active_levels.append((full, level))
    try:
        yield
    finally:
        _active_levels.pop()


def cell_edges(grid: Grid, extent: tuple[float, ...] | None) -> list[float]:
    """Return the size of a cell along each axis, for a tensor on `grid`.

    It is in the units of a whole sample's `extent`, or else in cells of the full resolution.
    """
    full, level = _active_levels[-1] if _active_levels else (grid, Level(grid))
    if len(full) != len(grid):  # The layer acts on slices of the sample.
        full, level = grid, Level(grid)
    if extent is None:
        return [fine / coarse for fine, coarse in zip(full, level.grid, strict=True)]
    axes = zip(extent, level.shape, level.grid, grid, strict=True)
    return [length * window / whole / edge for length, window, whole, edge in axes]


def to_level(weights: Tensor) -> Tensor:
    """Return a tensor on the full grid, such as weights by latitude, at the current level.

    Call it inside a loss, a step or a model. The last axes are the grid's, and one of length 1
    stays so. Each coarse cell gets the mean of the cells that it covers.
    """
    if not _active_levels:
        return weights
    full, level = _active_levels[-1]
    if level.window is not None:
        raise CoarsefineError(
            "to_level cannot tell where each sample's window lies. For windows, give the weights "
            "as a further target of each sample"
        )
    dims = min(weights.ndim, len(full))
    grid = scaled(tuple(weights.shape[weights.ndim - dims :]), full[-dims:], level.grid[-dims:])
    return resample(weights, grid, "mean")
