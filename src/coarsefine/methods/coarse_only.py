"""The control that shows whether a task needs its resolution."""

from dataclasses import dataclass

from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.grids.level import RULES, Rule
from coarsefine.methods.common import levels
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe


@dataclass(frozen=True)
class CoarseOnly:
    """Trains and is scored on coarse data, as if the finer data did not exist."""

    factor: levels.Factor = 2.0
    restriction: Rule = "mean"

    def __post_init__(self) -> None:
        check_choice("restriction", self.restriction, RULES)
        object.__setattr__(self, "factor", levels.checked_factor(self.factor))

    def plan(self, probe: Probe) -> Plan:
        if probe.full.target_grid is not None:
            raise CoarsefineError(
                "coarse-only would be scored against coarser targets than the other arms. For "
                "label maps and fields use {name: progressive, factors: [2], shares: [1, 0]}."
            )
        grid = levels.coarsened(probe.full.grid, self.factor)
        if (level := probe.level(grid, self.restriction)) is None:
            raise CoarsefineError(
                f"coarse-only needs another factor: {levels.refusal(probe, grid)}"
            )
        return Plan([Stage(level, 1.0, probe.batch_size, scored=True)])
