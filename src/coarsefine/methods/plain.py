"""Training at full resolution throughout: the baseline."""

from dataclasses import dataclass

from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe


@dataclass(frozen=True)
class Plain:
    """Full resolution from start to end, on the same tuned path as every other method."""

    def plan(self, probe: Probe) -> Plan:
        return Plan([Stage(probe.full, 1.0, probe.batch_size)])
