"""From a method's factors and shares to grids: the checks and arithmetic that all share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from coarsefine.errors import CoarsefineError, check_positive, format_shape
from coarsefine.grids.level import Factor, Grid, Level
from coarsefine.planning.pace import Pace
from coarsefine.planning.probe import Probe
from coarsefine.plans import Stage

SMALLEST_EDGE = 8
WORTHWHILE = 0.85
"""A default level is kept only if a sample costs less than this share of one on the next finer."""


def listed(option: str, value: Any) -> list[Any]:
    """Return an option's value as a list, if it is a sequence that is not empty."""
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) == 0:
        raise CoarsefineError(f"{option} must be a list of numbers, such as (4, 2); got {value!r}.")
    return list(value)


def checked_factor(given: Any) -> Factor:
    """Return a factor as one float, or as one for each axis."""
    if isinstance(given, Real):
        return _factor(given)
    return tuple(map(_factor, listed("factors", given)))


def checked_factors(given: Any) -> tuple[Factor, ...]:
    """Return the factors as floats, with full resolution at the end."""
    factors = [checked_factor(factor) for factor in listed("factors", given)]
    full = set(factors[-1] if isinstance(factors[-1], tuple) else [factors[-1]]) == {1}
    return tuple(factors) if full else (*factors, 1.0)


def for_each_level(option: str, given: Any, factors: Sequence[Factor]) -> list[Any]:
    """Return an option's value as a list, if it has one entry for each factor."""
    values = listed(option, given)
    if len(values) != len(factors):
        raise CoarsefineError(
            f"{option} has {len(values)} entries for the {len(factors)} levels {list(factors)}. "
            "Give one for each level, full resolution included."
        )
    return values


def is_coarser(level: Level, finer: Level) -> bool:
    return level.grid != finer.grid and all(map(int.__le__, level.grid, finer.grid))


def is_worthwhile(probe: Probe, level: Level, finer: Level) -> bool:
    """Return whether a sample at `level` is clearly cheaper than at `finer`. If not, say why."""
    if not (cheaper := len(worthwhile_stages([(level, 1), (finer, 1)], probe.pace)) == 2):
        probe.reasons.append(
            f"The level {format_shape(level.grid)} is left out: its step is hardly cheaper than "
            f"one at {format_shape(finer.grid)}."
        )
    return cheaper


def worthwhile_stages(
    proposed: Sequence[tuple[Level, float]], pace: Pace, coarse_batch: int = 0
) -> list[Stage]:
    """Return a stage for each level and share, which run from coarse to fine.

    A level on which a sample is hardly cheaper than on the next finer one gives that its share.
    The coarser levels' usual batches grow towards `coarse_batch`, as far as their cells allow.
    """
    stages: list[Stage] = []
    finer_cost, finest = math.inf, proposed[-1][0]
    for level, share in reversed(proposed):
        own = pace.with_smaller_samples(level.work_units(finest.grid), coarse_batch)
        size = max(own.batch_size, pace.best_batch(cells := math.prod(level.grid)))
        if (cost := pace.cost(size * cells, size) / size) > WORTHWHILE * finer_cost:
            stages[0] = replace(stages[0], share=stages[0].share + share)
            continue
        stages.insert(0, Stage(level, share, size, lr_factor=own.lr_factor(size)))
        finer_cost = cost
    return stages


def why_rejected(probe: Probe, grid: Grid) -> str:
    """Return why the probe rejected `grid`, to end a message."""
    if probe.rejected[grid] == probe.scale_fault:
        return f"{probe.scale_fault}."
    return f"a step at {format_shape(grid)} fails with {probe.rejected[grid]}."


def warn_full_size_only(probe: Probe) -> None:
    """Add a warning that says why no coarser level is used."""
    full = probe.full.grid
    why = f"a step is hardly cheaper on a grid coarser than {format_shape(full)}."
    if max(full) <= SMALLEST_EDGE:
        why = f"the samples are only {format_shape(full)}."
    elif probe.scale_fault:
        why = f"{probe.scale_fault}."
    elif all(level.shape in probe.rejected for level in probe.accepted()[1:]) and probe.rejected:
        why = (
            f"{why_rejected(probe, next(iter(probe.rejected)))} The model, the loss and augment "
            "must all accept smaller grids for coarse levels to be used. For weights on the "
            "grid, call coarsefine.to_level, and for an axis that must stay, set keep_axes."
        )
    probe.warnings.append(f"Training at full size only: {why}")


def _factor(value: Any) -> float:
    check_positive("A factor", value)
    if value < 1:
        raise CoarsefineError(f"A factor must be 1 or more, as 2 halves an edge; got {value}.")
    return float(value)
