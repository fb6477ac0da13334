"""From a method's factors and shares to grids: the checks and arithmetic that all share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from coarsefine.errors import CoarsefineError, check_positive, format_shape
from coarsefine.grids.level import Grid, Level
from coarsefine.planning.probe import Probe

Factor = float | Sequence[float]

SMALLEST_EDGE = 8
WORTHWHILE = 0.85
"""A default level is kept only if its step costs less than this share of the next finer one's."""


def listed(option: str, value: Any) -> list[Any]:
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) == 0:
        raise CoarsefineError(f"{option} must be a list of numbers, such as (4, 2); got {value!r}.")
    return list(value)


def checked_factor(given: Any) -> Factor:
    return (
        _factor(given) if isinstance(given, Real) else tuple(map(_factor, listed("factors", given)))
    )


def checked_factors(given: Any) -> tuple[Factor, ...]:
    """As floats, with full resolution at the end."""
    factors = [checked_factor(factor) for factor in listed("factors", given)]
    full = set(factors[-1] if isinstance(factors[-1], tuple) else [factors[-1]]) == {1}
    return tuple(factors) if full else (*factors, 1.0)


def for_each_level(option: str, given: Any, factors: Sequence[Factor]) -> list[Any]:
    values = listed(option, given)
    if len(values) != len(factors):
        raise CoarsefineError(
            f"{option} has {len(values)} entries for the {len(factors)} levels {list(factors)}. "
            "Give one for each level, full resolution included."
        )
    return values


def coarsened(grid: Grid, factor: Factor, smallest: int = 1) -> Grid:
    factors = factor if isinstance(factor, Sequence) else [factor] * len(grid)
    if len(factors) != len(grid):
        raise CoarsefineError(
            f"The factor {factor} has {len(factors)} entries, but the samples are "
            f"{format_shape(grid)}. Give one number, or one for each spatial axis."
        )
    return tuple(
        max(min(edge, smallest), round(edge / f)) for edge, f in zip(grid, factors, strict=True)
    )


def is_coarser(level: Level, finer: Level) -> bool:
    return level.grid != finer.grid and all(map(int.__le__, level.grid, finer.grid))


def pays(probe: Probe, level: Level, finer: Level) -> bool:
    if not (cheaper := probe.is_cheaper(level, finer, WORTHWHILE)):
        probe.reasons.append(
            f"The level {format_shape(level.grid)} is left out: its step is hardly cheaper than "
            f"one at {format_shape(finer.grid)}."
        )
    return cheaper


def refusal(probe: Probe, grid: Grid) -> str:
    return f"a step at {format_shape(grid)} fails with {probe.rejected[grid]}."


def note_full_only(probe: Probe) -> None:
    full = probe.full.grid
    why = f"a step is hardly cheaper on a grid coarser than {format_shape(full)}."
    if max(full) <= SMALLEST_EDGE:
        why = f"the samples are only {format_shape(full)}."
    elif all(level.shape in probe.rejected for level in probe.accepted()[1:]) and probe.rejected:
        why = (
            f"{refusal(probe, next(iter(probe.rejected)))} The model, the loss and augment must "
            "all accept smaller grids for coarse levels to be used."
        )
    probe.warnings.append(f"Training at full size only: {why}")


def _factor(value: Any) -> float:
    check_positive("A factor", value)
    if value < 1:
        raise CoarsefineError(f"A factor must be 1 or more, as 2 halves an edge; got {value}.")
    return float(value)
