"""A plan: what a method decides, as plain data that the loop carries out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from coarsefine.grids.level import Level

Handover = Literal["prolong", "transfer", "branch", "fresh"]
"""Where a stage's weights come from.

- `prolong`: the model so far, with its head resized.
- `transfer`: the bottom of the model so far, under an untrained top, with a new optimizer.
- `branch` and `fresh` start a dense model beside the stage before. When both have ended, that
  stage's bottom and the dense model's top are fused. A branch starts from the weights that the
  other starts from, and trains only its top. A fresh model starts untrained.
"""


@dataclass(frozen=True)
class Plateau:
    """A stage ends once `patience` epochs in a row improve its loss by less than `threshold`."""

    patience: int
    threshold: float


Coupling = Literal["serial", "streaming", "penalty", "augmented-lagrangian"]
STORED_LAG = 2
"""With stored variables nothing goes stale, so a reply is given time to spare."""


@dataclass(frozen=True)
class Split:
    """How the model is cut into parts for layer-parallel training, and what ties them together."""

    cuts: tuple[str, ...]
    coupling: Coupling
    downsample: float
    beta: float
    eta: float
    delay: int
    layer_seconds: float
    """A step of the whole model on one rank, as the probe timed it."""
    projected: float
    projection: tuple[tuple[int, float], ...]
    """The speed-up that the layers' times promise for these cuts, and for more parts."""

    @property
    def parts(self) -> int:
        return len(self.cuts) + 1

    @property
    def stores(self) -> bool:
        return self.coupling in ("penalty", "augmented-lagrangian")

    def lag(self, part: int) -> int:
        """How many further batches a part sends on before it acts on the reply to one."""
        each = STORED_LAG if self.stores else self.delay * (self.coupling == "streaming")
        return each * (len(self.cuts) - part)


@dataclass(frozen=True)
class Stage:
    level: Level
    share: float
    """The part of the budget spent here. A plan's shares add up to one."""
    batch_size: int
    coarser: tuple[Level, ...] = ()
    """Ever coarser levels, whose batches join a multilevel estimate of the gradient."""
    multiples: tuple[int, ...] | None = None
    """Each level's batch over `batch_size`, this level first. By default they are measured."""
    rate: float = 1.0
    """A factor on the scheduled learning rate."""
    handover: Handover = "prolong"
    top: tuple[str, ...] = ()
    """The names of the top's tensors, for the handovers that split the model."""
    plateau: Plateau | None = None
    effort: float | None = None
    """The stage's work, relative to its partner's, if the two may run at the same time."""
    scored: bool = False
    """For a control: the model is scored at this level, in place of full resolution."""
    split: Split | None = None
    watched: bool = False
    """Whether a review may end it, and leave out all later stages but the last."""
    compiled: bool = False

    @property
    def is_dense(self) -> bool:
        return self.handover in ("branch", "fresh")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Stage":
        plateau = stored["plateau"] and Plateau(**stored["plateau"])
        coarser = tuple(Level(**level) for level in stored["coarser"])
        nested = {"level": Level(**stored["level"]), "coarser": coarser, "plateau": plateau}
        split = stored.get("split") and Split(**stored["split"])
        return cls(**{**stored, **nested, "split": split})


Plan = tuple[Stage, ...]


def leg(plan: Plan, first: int) -> range:
    """The stage `first`, and its dense partner if it has one."""
    return range(first, first + 1 + any(stage.is_dense for stage in plan[first + 1 : first + 2]))
