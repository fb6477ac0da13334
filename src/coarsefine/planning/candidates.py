"""The coarse levels among which `auto` chooses, by their factors. They follow from shapes alone."""

import math
from collections.abc import Sequence

from coarsefine.grids.level import Grid, Level, Rule, coarsened, scaled

HALVINGS = 6
SMALLEST_EDGE = 8
"""Of a sample with one target."""
SHORTEST_AXIS, SMALLEST_MAP = 16, 32
"""A map keeps so many cells on every axis that has them, and so many on its longest."""


def sample_levels(
    full: Grid, spacing: Sequence[float] | None, kept: Sequence[int] = ()
) -> dict[float, Level]:
    """Return the levels for one class or vector a sample. There are two for each halving.

    Volumes are averaged, which at the halvings is far faster than filtering them.
    """
    rule: Rule = "mean" if len(full) - len(kept) > 2 else "antialias"
    factors: dict[Grid, float] = {full: 1.0}
    for power in range(1, 2 * HALVINGS + 1):
        factor = 2 ** (power / 2)
        edges = zip(coarsened(full, factor, SMALLEST_EDGE, spacing, kept), full, strict=True)
        grid = tuple(top if n == top else min(top, _rounded(n)) for n, top in edges)
        factors.setdefault(grid, round(factor, 2))
    return {factor: Level(grid, None, rule) for grid, factor in factors.items() if grid != full}


def map_levels(
    full: Level, extent: Grid, spacing: Sequence[float], kept: Sequence[int] = ()
) -> dict[float, Level]:
    """Return the halvings for label maps and fields, whose whole samples have the edges `extent`.

    An axis of thick slices waits until the others have caught up, and a short one stops.
    """
    levels, ratios = {}, [1] * len(extent)
    spacing = [math.inf if axis in kept else length for axis, length in enumerate(spacing)]
    for factor in (2.0**power for power in range(1, HALVINGS + 1)):
        axes = zip(spacing, ratios, extent, full.grid, strict=True)
        halves = [
            length * ratio * math.sqrt(2) <= factor * min(spacing) < math.inf
            and whole >= 2 * ratio * SHORTEST_AXIS
            and edge >= 2 * ratio
            for length, ratio, whole, edge in axes
        ]
        ratios = [ratio * (1 + halved) for ratio, halved in zip(ratios, halves, strict=True)]
        if not any(halves) or max(coarsened(extent, ratios)) < SMALLEST_MAP:
            break
        levels[factor] = map_level(full, coarsened(full.grid, ratios))
    return levels


def map_level(full: Level, grid: Grid) -> Level:
    return Level(grid, scaled(full.target_grid or full.grid, full.grid, grid), "mean")


def _rounded(edge: int) -> int:
    """Return a near edge that a network's strides divide."""
    multiple = 8 if edge >= 32 else 4 if edge >= 8 else 1
    return multiple * round(edge / multiple)
