"""Multiscale gradient estimation, at full resolution throughout."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from coarsefine.errors import check_choice
from coarsefine.grids.level import Rule
from coarsefine.methods.common.halving import ALLOCATIONS, check_options, doubling, hierarchy
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage


@dataclass(frozen=True)
class MGE:
    """Estimates the gradient from large batches on coarse grids and small ones on fine grids.

    Args:
        levels: How many grids, each half the one before, full resolution included. By default
            four, or as many as the samples and the model allow.
        allocation: "adaptive" sizes the batches from measured variances and costs, and drops the
            levels that do not pay. "published" doubles the batch at each level.
        restriction: "decimate", "mean" or "antialias". By default "decimate" for restoration on
            one grid, since it keeps the noise's strength, and otherwise "mean".
    """

    levels: int | None = None
    _: KW_ONLY
    allocation: Literal["adaptive", "published"] = "adaptive"
    restriction: Rule | None = None

    def __post_init__(self) -> None:
        check_options(self.levels, self.restriction)
        check_choice("allocation", self.allocation, ALLOCATIONS)

    def plan(self, probe: Probe) -> Plan:
        levels = hierarchy(probe, self.levels, self.restriction)
        multiples = doubling(levels) if self.allocation == "published" else None
        stage = Stage(levels[0], 1.0, probe.batch_size, coarser=levels[1:], multiples=multiples)
        return Plan([stage])
