"""From the coarsest grid upwards, with multiscale gradients from the current level down."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from coarsefine.errors import CoarsefineError, check_choice, check_positive
from coarsefine.estimators.allocation import work_units
from coarsefine.grids.level import Level, Rule
from coarsefine.methods.common.halving import ALLOCATIONS, check_options, doubling, hierarchy
from coarsefine.methods.common.levels import listed
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe


@dataclass(frozen=True)
class FullMultiscale:
    """Trains on each grid in turn. Each coarser one has twice the batch and twice the steps.

    Args:
        levels: As for `MGE`.
        schedule: "published" estimates each gradient from all coarser levels, with doubling
            batches. "adaptive" sizes those from measurements, as `MGE` does.
        shares: Each level's part of the budget, coarsest first, in place of doubling steps.
        restriction: As for `MGE`.
    """

    levels: int | None = None
    _: KW_ONLY
    schedule: Literal["adaptive", "published"] = "adaptive"
    shares: Sequence[float] | None = None
    restriction: Rule | None = None

    def __post_init__(self) -> None:
        check_options(self.levels, self.restriction)
        check_choice("schedule", self.schedule, ALLOCATIONS)
        if self.shares is None:
            return
        shares = listed("shares", self.shares)
        for share in shares:
            check_positive("A share", share)
        if self.levels not in (None, len(shares)):
            raise CoarsefineError(
                f"shares has {len(shares)} entries for {self.levels} levels. Give one for each."
            )
        object.__setattr__(self, "shares", tuple(map(float, shares)))
        object.__setattr__(self, "levels", len(shares))

    def plan(self, probe: Probe) -> Plan:
        levels = hierarchy(probe, self.levels, self.restriction)
        rungs = [
            (levels[index:], probe.batch_size * (1 if probe.fixed_batches else 2**index))
            for index in reversed(range(len(levels)))
        ]
        shares = self.shares or [_step_cost(probe, *rung) / 2 ** len(rung[0]) for rung in rungs]
        published = self.schedule == "published"
        return tuple(
            Stage(own[0], share / sum(shares), size, own[1:], doubling(own) if published else None)
            for (own, size), share in zip(rungs, shares, strict=True)
        )


def _step_cost(probe: Probe, levels: Sequence[Level], batch_size: int) -> float:
    """What a published step takes of the budget, relatively."""
    if probe.budget.timed:
        return batch_size * work_units(levels, doubling(levels), probe.full.grid)
    return batch_size if probe.budget.unit == "epochs" else 1
