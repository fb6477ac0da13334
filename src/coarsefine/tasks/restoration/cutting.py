"""Cuts samples of any size into pieces of one size, which a restoration then takes as samples."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from coarsefine.data.cases import open_cases
from coarsefine.data.regions import Sample
from coarsefine.data.rows import Array, LazyArray
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.windows import box
from coarsefine.tasks.restoration.pairs import as_pairs

MIN_REMAINDER = 0.125
"""A remainder under this share of a patch gets no patch of its own."""


def corners(grid: Grid, patch: Grid, scale: int) -> list[Grid]:
    """Return the corners of evenly spread patches that cover `grid`, on whole input cells."""
    lines = [
        np.linspace(0, (edge - size) // scale, math.ceil(edge / size - MIN_REMAINDER))
        .round()
        .astype(int)
        for edge, size in zip(grid, patch, strict=True)
    ]
    return list(product(*((scale * line).tolist() for line in lines)))


def cut_into_patches(
    data: Any, edges: Sequence[int], name: str, store: Store | None
) -> tuple[LazyArray, LazyArray]:
    """Return clean samples or pairs, in any form that `fit` takes, as pairs of patches.

    `edges` are in cells of the clean samples.
    """
    cases = list(open_cases(as_pairs(data), name, store))
    dims, scale = len(cases[0].grid), max(1, cases[0].target_grid[0] // cases[0].grid[0])
    if len(edges) not in (1, dims):
        raise CoarsefineError(f"patch must be one edge or {dims}; got {len(edges)}.")
    patch = tuple(max(scale, edge - edge % scale) for edge in edges) * (dims // len(edges))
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
        places += [(row, corner) for corner in corners(case.target_grid, patch, scale)]

    def patches(samples: list[Sample], ratio: int) -> LazyArray:
        size = [edge // ratio for edge in patch]

        def read(rows: Array) -> Array:
            chosen = (places[row] for row in rows.tolist())
            return np.stack([samples[n][box((a // ratio for a in at), size)] for n, at in chosen])

        first = samples[0]
        return LazyArray(read, (len(places), *first.shape[:-dims], *size), first.dtype)

    return patches([c.inputs for c in cases], scale), patches([c.targets for c in cases], 1)
