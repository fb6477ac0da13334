"""The size of the patches: the option `patch`, or one that suits the samples."""

import math
from collections.abc import Sequence

import numpy as np

from coarsefine.data.cases import Case, surveyed
from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Grid, with_kept_axes

WHOLE_CELLS = 2**21
"""By default a file with more cells is trained on in patches, and predicted by windows."""
PATCH_CELLS = {1: 2**14, 2: 2**14, 3: 2**18}
"""The most cells of a default patch, by the number of axes. Larger images would come two to a
batch, too few for batch norm where they differ in kind."""


def patch_of(
    cases: Sequence[Case],
    asked: Sequence[int] | None,
    spacing: Sequence[float] | None,
    kept: Sequence[int] = (),
) -> Grid:
    """Return the option `patch` with an edge for each axis, or else one that suits `cases`.

    A single edge is shortened on an axis where no sample fills half of it, as with a few slices.
    """
    dims = len(cases[0].grid)
    grids = [case.grid for case in surveyed(cases) if len(case.grid) == dims]
    largest = tuple(np.max(grids, 0).tolist())
    if asked is None:
        median = [_rounded_up(edge) for edge in np.median(grids, 0).astype(int).tolist()]
        cells = PATCH_CELLS.get(dims, PATCH_CELLS[3])
        return shortened(with_kept_axes(median, largest, kept), cells, spacing, kept)
    if len(patch := for_each_axis(asked, dims)) != len(asked):
        patch = tuple(_rounded_up(n) if 2 * n < asked[0] else asked[0] for n in largest)
    return with_kept_axes(patch, largest, kept)


def for_each_axis(edges: Sequence[int], dims: int) -> Grid:
    """Return the option `patch` with a single edge repeated for all `dims` axes."""
    if len(edges) not in (1, dims):
        raise CoarsefineError(f"patch must be one edge or {dims}; got {len(edges)}.")
    return tuple(edges) * (dims // len(edges))


def shortened(
    grid: Grid, cells: float, spacing: Sequence[float] | None, kept: Sequence[int] = ()
) -> Grid:
    """Return `grid`, shortened where it is longest in space until it has at most `cells`."""
    patch = list(grid)
    while math.prod(patch) > max(1, cells):
        lengths = np.where(np.greater(patch, 1), np.multiply(patch, spacing or 1), 0)
        lengths[list(kept)] = 0
        if not lengths.any():
            break
        axis = int(lengths.argmax())
        multiple = _multiple(patch[axis])
        patch[axis] -= patch[axis] % multiple or multiple * max(1, patch[axis] // 1024)
    return tuple(patch)


def _rounded_up(edge: int) -> int:
    return math.ceil(edge / _multiple(edge)) * _multiple(edge)


def _multiple(edge: int) -> int:
    """Networks with skip connections want edges that halve evenly several times."""
    return 16 if edge > 64 else 8 if edge > 16 else 1
