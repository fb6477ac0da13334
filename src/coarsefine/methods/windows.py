"""Training on random crops, at full resolution or on coarser grids."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from coarsefine.errors import (
    CoarsefineError,
    check_choice,
    check_integer,
    check_positive,
    format_shape,
)
from coarsefine.grids.level import RULES, Factor, Grid, Level, Rule, coarsened
from coarsefine.methods.common.levels import checked_factor, listed, why_rejected
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage

Size = int | Sequence[int] | None

CELLS = (256, 576, 1024)
SHARES = (0.5, 0.3, 0.2)
SMALLEST_EDGE = 16


@dataclass(frozen=True)
class Windows:
    """Each step sees a random window of each sample, and `batch_size` counts windows.

    Args:
        sizes: The window of each stage, in cells of the input: one edge, one for each axis, or None
            for the whole sample. A single number gives ordinary random crops. By default the
            windows grow, in 2D from 16 to 32.
        factors: For each stage, how many times coarser the grid is from which they are cut.
        shares: Each stage's part of the budget. By default the stages of `sizes` get equal parts.
        restriction: How coarse samples are made: "antialias", "mean" or "decimate".
    """

    sizes: int | Sequence[Size] | None = None
    _: KW_ONLY
    factors: Sequence[Factor] | None = None
    shares: Sequence[float] | None = None
    restriction: Rule = "antialias"

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        if self.sizes is None:
            if self.factors is not None or self.shares is not None:
                raise CoarsefineError("factors and shares need sizes, to say what they are for.")
            return
        given = [self.sizes] if isinstance(self.sizes, Real) else listed("sizes", self.sizes)
        object.__setattr__(self, "sizes", tuple(map(_checked_size, given)))
        for name, check in (("factors", checked_factor), ("shares", _checked_share)):
            values = getattr(self, name)
            values = [1] * len(given) if values is None else listed(name, values)
            if len(values) != len(given):
                raise CoarsefineError(
                    f"{name} has {len(values)} entries and sizes {len(given)}. Give one of each "
                    "for every stage."
                )
            object.__setattr__(self, name, tuple(map(check, values)))

    def plan(self, probe: Probe) -> Plan:
        if isinstance(self.sizes, Sequence) and self.factors and self.shares:
            pairs = zip(self.sizes, self.factors, strict=True)
            levels, shares = [self._requested_level(probe, *pair) for pair in pairs], self.shares
        else:
            levels, shares = default_levels(probe), SHARES
        return plan_of(probe, levels, shares)

    def _requested_level(self, probe: Probe, size: Size, factor: Factor) -> Level:
        grid = coarsened(probe.full.grid, factor, 1, probe.spacing, probe.kept_axes)
        whole = probe.full if grid == probe.full.grid else probe.nearest(grid, self.restriction)
        if whole is None:
            raise CoarsefineError(f"The factor {factor} is too large: {why_rejected(probe, grid)}")
        grid = whole.grid
        window = (size,) * len(grid) if isinstance(size, int) else tuple(size or grid)
        window = probe.allowed(window) if len(window) == len(grid) else window
        coarser = "" if whole == probe.full else f", {factor} times coarser"
        if len(window) != len(grid) or any(a > b for a, b in zip(window, grid, strict=True)):
            raise CoarsefineError(
                f"A window of {format_shape(window)} does not fit in samples of "
                f"{format_shape(grid)}{coarser}. "
                "Change sizes, or use larger samples (--patch)."
            )
        if (level := probe.level(grid, self.restriction, window)) is None:
            raise CoarsefineError(f"sizes needs another window: {why_rejected(probe, window)}")
        return level


def plan_of(probe: Probe, levels: Sequence[Level], shares: Sequence[float]) -> Plan:
    """Return a stage for each level and share, merging consecutive equal levels."""
    merged: list[tuple[Level, float]] = []
    for level, share in zip(levels, shares, strict=True):
        if merged and merged[-1][0] == level:
            merged[-1] = level, merged[-1][1] + share / sum(shares)
        else:
            merged.append((level, share / sum(shares)))
    return Plan(Stage(level, share, probe.batch_size) for level, share in merged)


def default_levels(probe: Probe) -> list[Level]:
    """Return the default windows. One that fails gives way to the next."""
    full = probe.full
    levels = [full]
    for cells in reversed(CELLS):
        wanted = probe.allowed(_window(cells, full.grid))
        level = None if wanted == full.grid else probe.nearest_window(full, wanted)
        levels.append(level or levels[-1])
    if levels[-1] == full and probe.rejected:
        probe.warnings.append(
            f"Training on whole samples: {why_rejected(probe, next(iter(probe.rejected)))}"
        )
    return list(reversed(levels[1:]))


def _window(cells: int, grid: Grid) -> Grid:
    """Return a window of about `cells` cells.

    Volumes get more cells, since their windows must be wide enough for their kernels.
    """
    edge = max(cells ** (1 / len(grid)), SMALLEST_EDGE * (cells / CELLS[0]) ** (1 / len(grid)))
    return tuple(min(top, 4 * round(edge / 4)) for top in grid)


def _checked_size(size: Any) -> Size:
    if size is None:
        return None
    if isinstance(size, Real):
        return check_integer("A window's edge", size)
    return tuple(check_integer("A window's edge", edge) for edge in listed("sizes", size))


def _checked_share(share: Any) -> float:
    return check_positive("A share", share)
