"""Grids and levels, as plain data."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from coarsefine.errors import CoarsefineError, format_shape

Grid = tuple[int, ...]
"""The number of cells along each spatial axis."""

MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
"""Networks with skip connections want edges that halve evenly several times."""
Factor = float | Sequence[float]
"""How many times coarser a grid is: one number, or one for each axis."""

Rule = Literal["antialias", "mean", "decimate"]
RULES: tuple[Rule, ...] = ("antialias", "mean", "decimate")
EntryRule = Literal[Rule, "alternate"]
"""The rule of one tensor of a batch. Label maps have one of their own, which no level names."""


@dataclass(frozen=True)
class Level:
    """The resolution at which a step sees its samples, and how much of each.

    Args:
        grid: The number of cells along each spatial axis of the inputs.
        target_grid: That of a label map or field. The probe fills it in.
        rule: How the coarse samples are made: "antialias", "mean" or "decimate".
        window: The size of a random crop of `grid`. None is the whole sample. If the samples are
            cut into patches, `grid` is that of one patch, and a window may be larger.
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


def grid_name(factor: float) -> str:
    """Return the name of the grid that is `factor` times coarser than the samples."""
    return "full resolution" if factor == 1 else f"1/{factor:.3g} of the edge"


def level_name(grid: Sequence[int], window: Sequence[int] | None) -> str:
    if window and any(edge > whole for edge, whole in zip(window, grid, strict=True)):
        return f"{format_shape(window)}, coarse"  # It covers more than a patch at full resolution.
    return f"{format_shape(window)} of {format_shape(grid)}" if window else format_shape(grid)


def scaled(grid: Grid, old: Grid, new: Grid) -> Grid:
    """Return `grid` scaled by `new / old` along each axis."""
    return tuple(max(1, round(edge * n / o)) for edge, o, n in zip(grid, old, new, strict=True))


def coarsened(
    grid: Grid,
    factor: Factor,
    smallest: int = 1,
    spacing: Sequence[float] | None = None,
    kept: Collection[int] = (),
) -> Grid:
    """Return `grid` divided by `factor`, with no edge made shorter than `smallest`.

    With the `spacing` of its cells, a single factor is that of the finest axis, and the others are
    coarsened only once it has caught up with them. The `kept` axes stay as they are.
    """
    factors = factor if isinstance(factor, Sequence) else [factor] * len(grid)
    if spacing and not isinstance(factor, Sequence):
        finest = min((x for axis, x in enumerate(spacing) if axis not in kept), default=1)
        factors = [max(1, factor * finest / length) for length in spacing]
    if len(factors) != len(grid):
        raise CoarsefineError(
            f"The factor {factor} has {len(factors)} entries, but the samples are "
            f"{format_shape(grid)}. Give one number, or one for each spatial axis."
        )
    edges = [max(min(n, smallest), round(n / f)) for n, f in zip(grid, factors, strict=True)]
    return with_kept_axes(edges, grid, kept)


def spacing_on(grid: Grid, full: Grid, spacing: Sequence[float]) -> list[float]:
    """Return the lengths of a cell of `grid`, given the `spacing` of the `full` one."""
    axes = zip(spacing, full, grid, strict=True)
    return [length * fine / coarse for length, fine, coarse in axes]


def with_kept_axes(edges: Sequence[int], whole: Grid, kept: Collection[int]) -> Grid:
    """Return `edges`, but those of `whole` on the `kept` axes."""
    return tuple(whole[axis] if axis in kept else edge for axis, edge in enumerate(edges))
