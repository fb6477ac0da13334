"""The control that shows whether a task needs its resolution."""

from dataclasses import dataclass

from coarsefine.config.options import Options, option
from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.grids.level import RULES, Factor, Rule, coarsened
from coarsefine.methods.common import levels
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage


@dataclass(frozen=True)
class CoarseOnly(Options):
    """Trains and is scored on coarse data, as if the finer data did not exist."""

    factor: Factor = option(2.0, check=lambda _, value: levels.checked_factor(value))
    restriction: Rule = "mean"

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        super().__post_init__()

    def plan(self, probe: Probe) -> Plan:
        if probe.full.target_grid is not None:
            raise CoarsefineError(
                "coarse-only would be scored against coarser targets than the other arms. For "
                "label maps and fields, give auto a resolution, such as --resolution 2."
            )
        grid = coarsened(probe.full.grid, self.factor, 1, probe.spacing, probe.kept_axes)
        if (level := probe.level(grid, self.restriction)) is None:
            raise CoarsefineError(
                f"coarse-only needs another factor: {levels.why_rejected(probe, grid)}"
            )
        return Plan([Stage(level, 1.0, probe.batch_size, scored=True)])
