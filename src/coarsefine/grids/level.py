"""Grids and levels, as plain data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from coarsefine.errors import format_shape

Grid = tuple[int, ...]
"""The number of cells along each spatial axis."""

Rule = Literal["antialias", "mean", "decimate"]
RULES: tuple[Rule, ...] = ("antialias", "mean", "decimate")


@dataclass(frozen=True)
class Level:
    """The resolution at which a step sees its samples, and how much of each.

    Args:
        grid: The number of cells along each spatial axis of the inputs.
        target_grid: That of a label map or field. The probe fills it in.
        rule: How the coarse samples are made: "antialias", "mean" or "decimate".
        window: The size of a random crop of `grid`. None is the whole sample.
    """

    grid: Grid
    target_grid: Grid | None = None
    rule: Rule = "antialias"
    window: Grid | None = None

    @property
    def shape(self) -> Grid:
        """The grid of what the model is given."""
        return self.window or self.grid

    @property
    def whole(self) -> "Level":
        """The same level without a window."""
        return replace(self, window=None)

    def work_units(self, full: Grid) -> float:
        """Return a sample's cells here, as a share of a whole sample's at full resolution."""
        return math.prod(self.shape) / math.prod(full)


def level_name(grid: Sequence[int], window: Sequence[int] | None) -> str:
    return f"{format_shape(window)} of {format_shape(grid)}" if window else format_shape(grid)


def scaled(grid: Grid, old: Grid, new: Grid) -> Grid:
    """Return `grid` scaled by `new / old` along each axis."""
    return tuple(max(1, round(edge * n / o)) for edge, o, n in zip(grid, old, new, strict=True))
