"""From the coarsest grid upwards, with multiscale gradients from the current level down."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from coarsefine.errors import CoarsefineError, check_choice, check_positive
from coarsefine.estimators.allocation import work_units
from coarsefine.grids.level import Level, Rule
from coarsefine.methods.common.halving import ALLOCATIONS, check_options, doubling, hierarchy
from coarsefine.methods.common.levels import listed
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage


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
        shares = tuple(check_positive("A share", share) for share in listed("shares", self.shares))
        if self.levels not in (None, len(shares)):
            raise CoarsefineError(
                f"shares has {len(shares)} entries for {self.levels} levels. Give one for each."
            )
        object.__setattr__(self, "shares", shares)
        object.__setattr__(self, "levels", len(shares))

    def plan(self, probe: Probe) -> Plan:
        levels = hierarchy(probe, self.levels, self.restriction)
        stages = []
        for index in reversed(range(len(levels))):
            size = probe.batch_size if probe.fixed_batches else probe.batch_size * 2**index
            joined = levels[index:]
            multiples = doubling(joined) if self.schedule == "published" else None
            share = _step_cost(probe, joined, size) / 2 ** len(joined)
            stages.append(Stage(joined[0], share, size, coarser=joined[1:], multiples=multiples))
        shares = self.shares or [stage.share for stage in stages]
        pairs = zip(stages, shares, strict=True)
        return Plan(replace(stage, share=share / sum(shares)) for stage, share in pairs)


def _step_cost(probe: Probe, levels: Sequence[Level], batch_size: int) -> float:
    """Return the relative cost of a step of the published schedule, in the budget's unit."""
    if probe.budget.timed:
        return batch_size * work_units(levels, doubling(levels), probe.full.grid)
    return batch_size if probe.budget.unit == "epochs" else 1
