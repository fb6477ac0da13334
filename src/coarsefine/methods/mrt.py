"""Multi-resolution training, the predecessor of MRMF."""

from dataclasses import dataclass, replace

from coarsefine.methods.common.transfer import TransferOptions
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan


@dataclass(frozen=True)
class MRT(TransferOptions):
    """Trains on a coarse grid, then keeps the bottom and restarts the top and the optimizer.

    Args:
        transfers: How many times the resolution doubles. By default once.

    The other options are those of `MRMF`, from `factors` on.
    """

    transfers: int | None = None

    COUNT = "transfers"
    USUAL = 1

    def plan(self, probe: Probe) -> Plan:
        first, *later = self.level_stages(probe, restarts=True)
        return Plan([first, *(replace(stage, handover="transfer") for stage in later)])
