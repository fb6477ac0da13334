"""Multi-resolution model fusion (Wang et al., arXiv 2510.25170)."""

from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Literal

from coarsefine.errors import CoarsefineError, check_choice, check_positive
from coarsefine.executors.replica import FORWARD_SHARE
from coarsefine.methods.common.transfer import TransferOptions
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage

BRANCH_SHARE = 0.1
"""Under aligned fusion, the part of a level's share in which the two models are apart."""


@dataclass(frozen=True)
class MRMF(TransferOptions):
    """Trains a coarse and a dense model, and fuses the first's bottom with the second's top.

    Args:
        fusions: How many times the resolution doubles. By default two, or as many as fit.
        fusion: "aligned" branches the dense model from the coarse one late, so that their channels
            mean the same. "published" trains the two apart from the start.
        dense_share: The dense model's part of a coarse level's share. By default it gets as much
            time as the coarse model has beside it.
        concurrent: With several ranks, train the two models at once on separate groups.
        factors: How many times coarser each level is, coarsest first, in place of halving.
        shares: Each level's part of the budget, full resolution included.
        batch_sizes: Each level's batch size.
        lrs: Each level's peak learning rate.
        split: The name of the top's first layer. By default the first that depends on the grid.
        patience: End a coarse stage early, after this many epochs without improvement.
        threshold: The relative fall of the training loss that counts as an improvement.
        restriction: How coarse samples are made: "mean", "antialias" or "decimate".
    """

    fusions: int | None = None
    _: KW_ONLY
    fusion: Literal["aligned", "published"] = "aligned"
    dense_share: float | None = None
    concurrent: bool = True

    COUNT = "fusions"
    USUAL = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("fusion", self.fusion, ("aligned", "published"))
        if self.dense_share is not None:
            if check_positive("dense_share", self.dense_share) >= 1:
                raise CoarsefineError(f"dense_share must be below 1; got {self.dense_share}.")
            object.__setattr__(self, "dense_share", float(self.dense_share))

    def plan(self, probe: Probe) -> Plan:
        levels = self.level_stages(probe, restarts=self.fusion == "published")
        stages = [stage for pair in pairwise(levels) for stage in self._fusion_stages(probe, *pair)]
        return Plan([*stages, levels[-1]])

    def _fusion_stages(self, probe: Probe, coarse: Stage, finer: Stage) -> list[Stage]:
        """Return the stages that spend the share of `coarse` and end in a fusion at `finer`."""
        aligned = self.fusion == "aligned"
        dense = replace(
            finer,
            handover="branch" if aligned else "fresh",
            # A new model gets the first level's learning rate, unless its level has its own.
            lr_factor=finer.lr_factor if self.lrs else 1.0,
            plateau=coarse.plateau,
        )
        # How much of the budget the coarse model spends in the time that the dense one spends 1.
        speed = _cost(probe, dense) * (FORWARD_SHARE if aligned else 1) / _cost(probe, coarse)
        speed = 1.0 if probe.budget.timed else speed
        dense_share = self.dense_share or (BRANCH_SHARE if aligned else 1) / (1 + speed)
        beside = min(1 - dense_share, dense_share * speed) if aligned else 1 - dense_share
        pair = [
            replace(coarse, share=coarse.share * beside),
            replace(dense, share=coarse.share * dense_share),
        ]
        if self.concurrent:
            pair = [replace(stage, effort=_effort(probe, stage)) for stage in pair]
        alone = coarse.share * (1 - dense_share - beside)
        return [replace(coarse, share=alone), *pair] if alone > 1e-9 else pair


def _cost(probe: Probe, stage: Stage) -> float:
    """Return the cost of a share of steps or epochs. It is counted, so every run gets one plan."""
    return probe.work(stage.level) * (stage.batch_size if probe.budget.unit == "steps" else 1)


def _effort(probe: Probe, stage: Stage) -> float:
    """Return what the groups of ranks are sized by. Under a budget of time, it is the share."""
    if probe.budget.timed:
        return stage.share
    if probe.data_ranks <= 2:  # There is no choice yet, but the run may be resumed on more.
        effort = stage.share * _cost(probe, stage)
        return effort * FORWARD_SHARE if stage.handover == "branch" else effort
    samples = stage.batch_size if probe.budget.unit == "epochs" else 1
    return stage.share * probe.timer.stage_seconds(stage, passes=3) / samples
