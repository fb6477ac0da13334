"""Cuts samples of any size into fixed tiles of one size, each of which then counts as a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coarsefine.data.cases import open_cases
from coarsefine.data.patch_size import for_each_axis
from coarsefine.data.regions import Sample
from coarsefine.data.rows import Array, LazyArray
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.windows import tiles


def cut_into_tiles(
    data: Any, edges: Sequence[int], name: str, store: Store | None
) -> tuple[LazyArray, LazyArray]:
    """Return pairs of inputs and targets, in any form that `fit` takes, as two arrays of tiles.

    `edges` are in cells of the targets.
    """
    cases = list(open_cases(data, name, store))
    if len(cases[0].parts) > 2:
        raise CoarsefineError("A restoration has one input and one target. Join them as channels.")
    dims, scale = len(cases[0].grid), max(1, cases[0].target_grid[0] // cases[0].grid[0])
    patch = tuple(max(scale, edge - edge % scale) for edge in for_each_axis(edges, dims))
    places = []
    for row, case in enumerate(cases):
        if tuple(scale * edge for edge in case.grid) != case.target_grid:
            raise CoarsefineError(
                f"The input of {case.name} is {format_shape(case.grid)} and its target "
                f"{format_shape(case.target_grid)}. Make every target {scale} times its input."
            )
        if len(case.grid) != dims or np.less(case.target_grid, patch).any():
            raise CoarsefineError(
                f"{case.name} is {format_shape(case.target_grid)}, which does not hold a patch of "
                f"{format_shape(patch)}. Remove it, or lower patch."
            )
        places += [(row, region) for region in tiles(case.target_grid, patch, scale)]

    def column(samples: list[Sample], ratio: int) -> LazyArray:
        size = [edge // ratio for edge in patch]

        def read(rows: Array) -> Array:
            chosen = (places[row] for row in rows.tolist())
            return np.stack([region.crop(samples[row]) for row, region in chosen])

        first = samples[0]
        return LazyArray(read, (len(places), *first.shape[:-dims], *size), first.dtype)

    return column([c.inputs for c in cases], scale), column([c.targets for c in cases], 1)
