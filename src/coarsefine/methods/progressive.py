"""One model, trained on ever finer grids."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from statistics import geometric_mean

from coarsefine.errors import CoarsefineError, check_choice, check_positive, format_shape
from coarsefine.grids.level import RULES, Factor, Level, Rule, coarsened
from coarsefine.methods.common.levels import (
    SMALLEST_EDGE,
    checked_factors,
    for_each_level,
    warn_full_size_only,
    why_rejected,
    worthwhile_stages,
)
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage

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
        levels = self._levels(probe)
        if self.factors:
            return Plan(Stage(level, share, probe.batch_size) for level, share in levels if share)
        stages = worthwhile_stages(levels, probe.pace)
        if len(stages) == 1:
            warn_full_size_only(probe)
        return Plan(stages)

    def _levels(self, probe: Probe) -> list[tuple[Level, float]]:
        """Return each level with its share. One that fails gives its share to the next finer."""
        full = probe.full
        *coarse, (_, last_share) = zip(self.factors or FACTORS, self.shares or SHARES, strict=True)
        levels = [(full, last_share)]
        for factor, share in reversed(coarse):
            wanted = coarsened(
                full.grid,
                factor,
                1 if self.factors else SMALLEST_EDGE,
                probe.spacing,
                probe.kept_axes,
            )
            level = full if wanted == full.grid else probe.nearest(wanted, self.restriction)
            if level is None:
                (probe.warnings if self.factors else probe.reasons).append(
                    f"The level {format_shape(wanted)} is left out: {why_rejected(probe, wanted)}"
                )
            finer, finer_share = levels[0]
            if level is None or level == finer:
                levels[0] = finer, finer_share + share
            else:
                levels.insert(0, (level, share))
        return levels
