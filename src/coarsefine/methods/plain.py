"""Training on one grid throughout: the baseline."""

from dataclasses import dataclass

from coarsefine.methods.auto import Auto
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage


@dataclass(frozen=True)
class Plain:
    """Full resolution from start to end, on the same tuned path as every other method.

    With the option `resolution` it trains on whole samples of that grid.
    """

    def plan(self, probe: Probe) -> Plan:
        if probe.resolution == "full":
            return Plan([Stage(probe.full, 1.0, probe.batch_size)])
        level = Auto().finest_level(probe)
        return Plan([Stage(level, 1.0, probe.batch_size, scored=level != probe.full)])
