"""A level: the resolution at which a step sees its samples."""

from dataclasses import dataclass
from typing import Literal

Grid = tuple[int, ...]
"""The number of cells along each spatial axis."""

Rule = Literal["antialias", "mean", "decimate"]
RULES: tuple[Rule, ...] = ("antialias", "mean", "decimate")


@dataclass(frozen=True)
class Level:
    grid: Grid
    target_grid: Grid | None = None
    """The grid of a label map or field. None leaves the targets as they are."""
    rule: Rule = "antialias"


def scaled(grid: Grid, old: Grid, new: Grid) -> Grid:
    """`grid` changed in the proportion of `new` to `old`."""
    return tuple(max(1, round(edge * n / o)) for edge, o, n in zip(grid, old, new, strict=True))
