"""What MRT and MRMF share: halving levels, and a model that is split into bottom and top."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from coarsefine.errors import (
    CoarsefineError,
    check_choice,
    check_integer,
    check_positive,
    format_shape,
)
from coarsefine.grids.level import RULES, Factor, Level, Rule, coarsened
from coarsefine.methods.common import levels
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plateau, Stage

RESTART_LR_FACTOR = 0.4
"""The authors' MRT restarts Adam at 8e-4 after 2e-3."""
FULL_COST, RESTARTED_COST = 0.6, 0.7
"""By default full resolution gets this share of the run's cost, or the second if its top has yet to
be fitted. So it gets more of the steps where coarse ones save little, as on signals."""
FULL_STEPS, RESTARTED_STEPS = 0.15, 0.2
"""Under a budget of steps or epochs, it gets at least these shares of them."""
COARSEST_STEPS = 0.18
"""The share of the coarse steps that the levels below half resolution get."""
MAX_HANDOVERS = 24


@dataclass(frozen=True, kw_only=True)
class TransferOptions:
    """The options of both methods. `MRMF` describes them."""

    factors: Sequence[Factor] | None = None
    shares: Sequence[float] | None = None
    batch_sizes: Sequence[int] | None = None
    lrs: Sequence[float] | None = None
    split: str | None = None
    patience: int | None = None
    threshold: float = 0.01
    restriction: Rule = "mean"

    COUNT: ClassVar[str]
    """The option that counts the handovers."""
    USUAL: ClassVar[int]
    """The default number of handovers."""

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        if self.patience is not None:
            check_integer("patience", self.patience)
        if self.threshold != 0:
            check_positive("threshold", self.threshold)
        # A config file reads the name of a Sequential's child as a number.
        if isinstance(self.split, Integral):
            object.__setattr__(self, "split", str(self.split))
        if not isinstance(self.split, str | None):
            raise CoarsefineError(f"split must name a layer, such as 'fc1'; got {self.split!r}.")
        if (count := getattr(self, self.COUNT)) is not None:
            check_integer(self.COUNT, count)
        if self.factors is not None:
            object.__setattr__(self, "factors", levels.checked_factors(self.factors))
            if len(self.factors) == 1 or count not in (None, len(self.factors) - 1):
                raise CoarsefineError(
                    f"factors needs one coarse level for each of the {self.COUNT}, such as (4, 2) "
                    f"for two; got {self.factors}."
                )
        for option in ("shares", "batch_sizes", "lrs"):
            if (given := getattr(self, option)) is not None:
                values = levels.for_each_level(option, given, self._factors() or ())
                check = check_integer if option == "batch_sizes" else check_positive
                checked = tuple(check(f"An entry of {option}", value) for value in values)
                object.__setattr__(self, option, checked)

    def level_stages(self, probe: Probe, restarts: bool) -> list[Stage]:
        """Return each level's stage, coarsest first. `restarts` lowers later learning rates."""
        found = self._levels(probe)
        count = len(found)
        shares = self.shares or _default_shares(probe, found, restarts)
        sizes = [probe.batch_size] * count
        if self.batch_sizes:
            sizes = [size * probe.accumulate for size in self.batch_sizes]
        lr_factors = [1.0] + [RESTART_LR_FACTOR if restarts else 1.0] * (count - 1)
        if self.lrs is not None:
            lr_factors = [lr / probe.lr for lr in self.lrs]
        plateau = Plateau(int(self.patience), float(self.threshold)) if self.patience else None
        top = probe.top(self.split) if count > 1 else ()
        stages = [
            Stage(
                level,
                share / sum(shares),
                size,
                lr_factor=lr_factor,
                top=top,
                plateau=None if level == probe.full else plateau,
            )
            for level, share, size, lr_factor in zip(found, shares, sizes, lr_factors, strict=True)
        ]
        for stage in stages:
            if stage.batch_size != probe.batch_size:
                probe.timer.stage_seconds(stage)
        return stages

    def _factors(self) -> Sequence[Factor] | None:
        """Return the factors, if the options tell how many there are."""
        count = getattr(self, self.COUNT)
        for option in ("shares", "batch_sizes", "lrs"):
            if count is None and (given := getattr(self, option)) is not None:
                count = max(1, len(levels.listed(option, given)) - 1)
        if self.factors:
            return self.factors
        return _halvings(min(count, MAX_HANDOVERS)) if count else None

    def _levels(self, probe: Probe) -> list[Level]:
        asked = self._factors()
        found = [probe.full]
        for factor in reversed((asked or _halvings(self.USUAL))[:-1]):
            smallest = 1 if asked else levels.SMALLEST_EDGE
            grid = coarsened(probe.full.grid, factor, smallest, probe.spacing, probe.kept_axes)
            finer = found[0]
            level = finer if grid == finer.grid else probe.nearest(grid, self.restriction)
            if (
                level
                and levels.is_coarser(level, finer)
                and (asked or levels.is_worthwhile(probe, level, finer))
            ):
                found.insert(0, level)
            elif asked:
                why = f"{format_shape(grid)} is no coarser than {format_shape(finer.grid)}."
                if grid in probe.rejected:
                    why = levels.why_rejected(probe, grid)
                remedy = f"at most {len(found) - 1}" if len(found) > 1 else "smaller factors"
                raise CoarsefineError(
                    f"Too many {self.COUNT} for this model on samples of "
                    f"{format_shape(probe.full.grid)}: {why} Ask for {remedy}, with the coarsest "
                    "level first, or use a shallower model."
                )
        if len(found) == 1:
            levels.warn_full_size_only(probe)
        return found


def _halvings(count: int) -> tuple[float, ...]:
    return tuple(2.0**power for power in range(count, -1, -1))


def _default_shares(probe: Probe, found: list[Level], restarts: bool) -> list[float]:
    """Return the levels' parts of the budget, in any scale."""
    *coarse, full = found
    if not coarse:
        return [1.0]
    of_cost, of_steps = (RESTARTED_COST, RESTARTED_STEPS) if restarts else (FULL_COST, FULL_STEPS)
    steps = [COARSEST_STEPS / (len(coarse) - 1) for _ in coarse[1:]] + [1 - COARSEST_STEPS]
    if probe.budget.timed:
        times = [share * probe.cost(level) for share, level in zip(steps, coarse, strict=True)]
        return [*times, sum(times) * _odds(of_cost)]
    work = sum(share * probe.work(level) for share, level in zip(steps, coarse, strict=True))
    return [*steps, max(work / probe.work(full) * _odds(of_cost), sum(steps) * _odds(of_steps))]


def _odds(share: float) -> float:
    return share / (1 - share)
