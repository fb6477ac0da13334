"""Cases on a coarser grid, whole or in part. A coarse cell has the same value either way."""

from collections.abc import Sequence

import numpy as np

from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case
from coarsefine.data.entry import Entry
from coarsefine.data.rows import Array, as_tensor
from coarsefine.grids.level import Grid, Level, Rule
from coarsefine.grids.windows import Region

REACH = 1
"""No rule of restriction reads further than so many coarse cells beyond the one that it makes."""


class Coarsening:
    """Restricts cases by a whole `ratio` on each axis. All their parts on a grid share one.

    The few cells that fill no coarse one are left out, so that the scale is exact.
    """

    def __init__(self, ratio: Array, rule: Rule, entries: tuple[Entry, ...]) -> None:
        self._ratio, self._rule, self._entries = ratio, rule, entries

    def grids_of(self, cases: Sequence[Case]) -> Array:
        """Return the coarse grid of each case, as a row."""
        return np.maximum(1, np.array([case.grid for case in cases]) // self._ratio)

    def whole(self, case: Case) -> Case:
        return self._part(case, np.zeros_like(self._ratio), self.grids_of([case])[0])

    def around(self, case: Case, start: Array, size: Grid) -> tuple[Case, Array]:
        """Return a part of the coarse case that holds a region, and the region's start in it."""
        grid, periodic = self.grids_of([case])[0], list(self._entries[0].periodic)
        low, high = np.maximum(0, start - REACH), np.minimum(grid, start + size + REACH)
        low -= low % 2  # Which cell a label map gives depends on whether its place is odd or even.
        low[periodic], high[periodic] = 0, grid[periodic]  # The filter wraps around on these.
        return self._part(case, low, high - low), start - low

    def _part(self, case: Case, start: Array, size: Array) -> Case:
        region = Region((start * self._ratio).tolist(), (size * self._ratio).tolist(), case.grid)
        pairs = zip(case.parts, self._entries, strict=True)
        cells = (region.crop(part) if entry.on_grid else part for part, entry in pairs)
        fine = Batch(tuple(as_tensor(np.array(part))[None] for part in cells), self._entries)
        grid = tuple(size.tolist())
        parts = fine.at(Level(grid, grid, self._rule)).tensors
        return Case([part[0].numpy() for part in parts], case.name, self._entries)
