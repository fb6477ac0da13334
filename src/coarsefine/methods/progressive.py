"""One model, trained on ever finer grids."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from statistics import geometric_mean

from coarsefine.errors import CoarsefineError, check_choice, check_positive, format_shape
from coarsefine.grids.level import RULES, Level, Rule
from coarsefine.methods.common.filling import filled_plan, may_fill
from coarsefine.methods.common.levels import (
    SMALLEST_EDGE,
    WORTHWHILE,
    Factor,
    checked_factors,
    coarsened,
    for_each_level,
    is_worthwhile,
    warn_full_size_only,
    why_rejected,
)
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe

FACTORS = (4, 8 / 3, 2, 8 / 5, 4 / 3, 1)
SHARES = (0.08, 0.24, 0.31, 0.20, 0.12, 0.05)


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
    _: KW_ONLY
    shares: Sequence[float] | None = None
    restriction: Rule = "antialias"

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        if self.factors is None:
            if self.shares is not None:
                raise CoarsefineError("shares needs factors, to say which levels they are for.")
            return
        factors = checked_factors(self.factors)
        coarseness = [geometric_mean(f) if isinstance(f, Sequence) else f for f in factors]
        if any(later > earlier + 1e-9 for earlier, later in pairwise(coarseness)):
            raise CoarsefineError(f"factors must start with the coarsest; got {self.factors}.")
        shares = [1.0] * len(factors)
        if self.shares is not None:
            shares = for_each_level("shares", self.shares, factors)
        nonzero = [share for share in shares if share != 0]
        for share in nonzero if nonzero else shares:  # Some may be zero, but not all.
            check_positive("A share", share)
        object.__setattr__(self, "factors", factors)
        object.__setattr__(self, "shares", tuple(map(float, shares)))

    def plan(self, probe: Probe) -> Plan:
        proposed = list(zip(self.factors or FACTORS, self.shares or SHARES, strict=True))
        return progressive_plan(
            probe, proposed, self.restriction, None if self.factors else lambda _: True
        )


def progressive_plan(
    probe: Probe,
    proposed: Sequence[tuple[Factor, float]],
    rule: Rule,
    suits: Callable[[Level], bool] | None,
) -> Plan:
    """Return a stage for each factor and share. One left out gives its share to the next finer.

    With `suits` the levels are only proposals: each must be clearly cheaper than the next finer,
    and the first for which `suits` is false rules out all coarser ones.
    """
    full = probe.full
    levels, shares = [full], [proposed[-1][1]]
    declined, fills = False, suits is not None and _is_idle(probe, proposed[0][0], rule)
    for factor, share in reversed(proposed[:-1]):
        wanted = coarsened(full.grid, factor, SMALLEST_EDGE if suits else 1, probe.spacing)
        level = levels[-1] if declined or wanted == full.grid else probe.nearest(wanted, rule)
        if level is None:
            left_out = (
                f"The level {format_shape(wanted)} is left out: {why_rejected(probe, wanted)}"
            )
            (probe.reasons if suits else probe.warnings).append(left_out)
        if (
            level is None
            or level == levels[-1]
            or (suits and not fills and not is_worthwhile(probe, level, levels[-1]))
        ):
            shares[-1] += share
        elif suits and not suits(level):
            shares[-1] += share
            declined = True
        else:
            levels.append(level)
            shares.append(share)
    if fills:
        plan = filled_plan(probe, list(zip(levels, shares, strict=True)), WORTHWHILE)
        if len(plan) == 1 and plan[0].batch_size == probe.batch_size:
            warn_full_size_only(probe)
        return plan
    if levels == [full] and suits and not declined:
        warn_full_size_only(probe)
    return Plan(
        Stage(level, share / sum(shares), probe.batch_size)
        for level, share in zip(reversed(levels), reversed(shares), strict=True)
        if share > 0
    )


def _is_idle(probe: Probe, factor: Factor, rule: Rule) -> bool:
    """Return whether the level of `factor` shows that batches have to grow to fill the device."""
    wanted = coarsened(probe.full.grid, factor, SMALLEST_EDGE, probe.spacing)
    if wanted == probe.full.grid or not probe.times_costs or probe.traits.is_trained:
        return False
    return (level := probe.nearest(wanted, rule)) is not None and may_fill(probe, level)
