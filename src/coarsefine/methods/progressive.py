"""One model, trained on ever finer grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from coarsefine.engine.plan import Plan, Stage
from coarsefine.engine.probe import Probe
from coarsefine.errors import CoarsefineError, by, check_choice, check_positive
from coarsefine.grids.level import RULES, Grid, Level, Rule

Factor = float | Sequence[float]

FACTORS = (4, 8 / 3, 2, 8 / 5, 4 / 3, 1)
SHARES = (0.08, 0.24, 0.31, 0.20, 0.12, 0.05)
SMALLEST_EDGE = 8
WORTHWHILE = 0.85
"""A default level is kept only if its step costs less than this share of the next finer one's."""


@dataclass(frozen=True)
class Progressive:
    """Trains coarse to fine. Weights, optimizer state and learning rate run on through the levels.

    Args:
        factors: How many times coarser each level is, coarsest first. An entry is one number, or
            one for each spatial axis. Full resolution is added at the end if it is missing.
            By default the probe chooses among 4, 8/3, 2, 8/5 and 4/3.
        shares: Each level's part of the budget, full resolution included. They are scaled to add
            up to one. By default the levels of `factors` get equal parts.
        restriction: How coarse samples are made: "antialias", "mean" or "decimate".
    """

    factors: Sequence[Factor] | None = None
    shares: Sequence[float] | None = None
    restriction: Rule = "antialias"

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        if self.factors is None:
            if self.shares is not None:
                raise CoarsefineError("shares needs factors, to say which levels they are for.")
            return
        factors = [
            _factor(f) if isinstance(f, Real) else tuple(map(_factor, _listed("factors", f)))
            for f in _listed("factors", self.factors)
        ]
        if set(factors[-1] if isinstance(factors[-1], tuple) else [factors[-1]]) != {1}:
            factors.append(1.0)
        shares = [1.0] * len(factors) if self.shares is None else _listed("shares", self.shares)
        if len(shares) != len(factors):
            raise CoarsefineError(
                f"shares has {len(shares)} entries for the {len(factors)} levels {factors}. "
                "Give one for each level, full resolution included."
            )
        for share in [share for share in shares if share != 0] or shares:
            check_positive("A share", share)
        object.__setattr__(self, "factors", tuple(factors))
        object.__setattr__(self, "shares", tuple(map(float, shares)))

    def plan(self, probe: Probe) -> Plan:
        chosen = self.factors is None
        full = probe.full
        rungs = list(zip(self.factors or FACTORS, self.shares or SHARES, strict=True))
        # From fine to coarse. A level that is left out gives its share to the next finer one.
        levels, shares = [full], [rungs[-1][1]]
        for factor, share in reversed(rungs[:-1]):
            wanted = _coarsened(full.grid, factor, SMALLEST_EDGE if chosen else 1)
            level = full if wanted == full.grid else probe.nearest(wanted, self.restriction)
            if level is None and not chosen:
                probe.notes.append(f"The level {by(wanted)} is left out: {_refusal(probe, wanted)}")
            if level is None or level == levels[-1] or (chosen and not _pays(probe, level, levels)):
                shares[-1] += share
            else:
                levels.append(level)
                shares.append(share)
        if levels == [full] and chosen:
            probe.notes.append(f"Training at full size only: {_why_full_only(probe)}")
        return tuple(
            Stage(level, share / sum(shares), probe.batch_size)
            for level, share in zip(reversed(levels), reversed(shares), strict=True)
            if share > 0
        )


def _listed(option: str, value: Any) -> list[Any]:
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) == 0:
        raise CoarsefineError(f"{option} must be a list of numbers, such as (4, 2); got {value!r}.")
    return list(value)


def _factor(value: Any) -> float:
    check_positive("A factor", value)
    if value < 1:
        raise CoarsefineError(f"A factor must be 1 or more, as 2 halves an edge; got {value}.")
    return float(value)


def _coarsened(grid: Grid, factor: Factor, smallest: int) -> Grid:
    factors = factor if isinstance(factor, Sequence) else [factor] * len(grid)
    if len(factors) != len(grid):
        raise CoarsefineError(
            f"The factor {factor} has {len(factors)} entries, but the samples are {by(grid)}. "
            "Give one number, or one for each spatial axis."
        )
    return tuple(
        max(min(edge, smallest), round(edge / f)) for edge, f in zip(grid, factors, strict=True)
    )


def _pays(probe: Probe, level: Level, finer: list[Level]) -> bool:
    return probe.is_cheaper(level, finer[-1], WORTHWHILE)


def _refusal(probe: Probe, grid: Grid) -> str:
    return f"a step at {by(grid)} fails with {probe.rejected[grid]}."


def _why_full_only(probe: Probe) -> str:
    full = probe.full.grid
    if max(full) <= SMALLEST_EDGE:
        return f"the samples are only {by(full)}."
    if probe.accepted() == [probe.full]:
        return (
            f"{_refusal(probe, next(iter(probe.rejected)))} The model, the loss and augment must "
            "all accept smaller grids for coarse levels to be used."
        )
    return f"a step is hardly cheaper on a grid coarser than {by(full)}."
