"""A plan: what a method decides, as plain data that the trainer carries out."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal, Protocol

from coarsefine.errors import CoarsefineError, check_integer, check_positive
from coarsefine.grids.level import Level

Handover = Literal["prolong", "transfer", "branch", "fresh"]
"""Where a stage's weights come from.

- `prolong`: the model so far, with its head resized.
- `transfer`: the bottom of the model so far, under an untrained top, with a new optimizer.
- `branch` and `fresh` start a dense model beside the stage before. When both have ended, that
  stage's bottom and the dense model's top are fused. A branch starts from the weights that the
  other starts from, and trains only its top. A fresh model starts untrained.
"""

Coupling = Literal["serial", "streaming", "penalty", "augmented-lagrangian"]
STORED_LAG = 2
"""With stored variables no gradient goes stale, so a reply is given time to spare."""
STORED_NAMES = {"lr_factor": "rate", "pipeline": "split", "reviewed": "watched"}
"""What checkpoints, events and `plan --json` call these fields of a stage."""


@dataclass(frozen=True)
class Plateau:
    """A stage ends once `patience` epochs in a row improve its loss by less than `threshold`."""

    patience: int
    threshold: float


@dataclass(frozen=True)
class Pipeline:
    """Where the model is cut into pipeline stages, and how those are coupled.

    `LayerParallel` describes the options. The field names are stored in checkpoints.
    """

    cuts: tuple[str, ...]
    coupling: Coupling
    downsample: float
    beta: float
    eta: float
    delay: int
    layer_seconds: float
    """A step of the whole model on one rank, as the probe timed it."""
    projected: float
    """The speed-up that the layers' times promise for these cuts."""
    projection: tuple[tuple[int, float], ...]
    """The same for other numbers of pipeline stages."""

    @property
    def size(self) -> int:
        """The number of pipeline stages."""
        return len(self.cuts) + 1

    @property
    def stores_variables(self) -> bool:
        """Whether each sample has an auxiliary variable at each cut."""
        return self.coupling in ("penalty", "augmented-lagrangian")

    def lag(self, index: int) -> int:
        """Return how many more batches a pipeline stage sends before it uses the reply to one."""
        later_stages = len(self.cuts) - index
        if self.stores_variables:
            return STORED_LAG * later_stages
        return self.delay * later_stages if self.coupling == "streaming" else 0


@dataclass(frozen=True)
class Stage:
    """A part of the budget that is spent at one level.

    Args:
        level: Where to train, as `probe.full`, `probe.level` or `probe.nearest` gives it.
        share: Its part of the budget.
        batch_size: The samples of one optimizer step, on all ranks together. `probe.batch_size`
            is the run's own.
        lr_factor: A factor on the scheduled learning rate.

    The other fields belong to the built-in methods, and may change between releases.
    """

    level: Level
    share: float
    batch_size: int
    _: KW_ONLY
    lr_factor: float = 1.0
    coarser: tuple[Level, ...] = ()
    """Ever coarser levels, whose batches join a multilevel estimate of the gradient."""
    multiples: tuple[int, ...] | None = None
    """Each level's batch over `batch_size`, this level first. By default they are measured."""
    handover: Handover = "prolong"
    top: tuple[str, ...] = ()
    """The names of the top's tensors, for the handovers that split the model."""
    trained: tuple[str, ...] = ()
    """The names of the only parameters to train, if the others are to be frozen."""
    freezes_norms: bool = False
    """Whether batch norm uses its running statistics, which then stay as they are for good."""
    plateau: Plateau | None = None
    effort: float | None = None
    """The stage's work, relative to its partner's, if the two may run at the same time."""
    scored: bool = False
    """Whether the model stays on this grid, so that what the user gets back restricts to it."""
    refines: bool = False
    """Whether it trains a refiner, which corrects the outputs of the stage before."""
    is_fallback: bool = False
    """Whether it runs only if a review fails, and then for all that is left of the budget."""
    pipeline: Pipeline | None = None
    reviewed: bool = False
    """Whether a review may end it, and move on to the last stage or the fallback."""
    compiled: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.level, Level):
            raise CoarsefineError(
                f"A stage's level must be a Level; got {self.level!r}. probe.level and "
                "probe.nearest return None for a grid that fails, and probe.rejected says why."
            )
        checks = {"share": check_positive, "batch_size": check_integer, "lr_factor": check_positive}
        for name, check in checks.items():
            object.__setattr__(self, name, check(f"A stage's {name}", getattr(self, name)))

    @property
    def is_dense(self) -> bool:
        """Whether it trains the dense model of a pair that will be fused."""
        return self.handover in ("branch", "fresh")

    @property
    def trained_tensors(self) -> tuple[str, ...] | None:
        """The names of the tensors that it trains, or None for all."""
        return self.top if self.handover == "branch" else self.trained or None

    def to_dict(self) -> dict[str, Any]:
        return {STORED_NAMES.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Stage":
        names = {stored_name: name for name, stored_name in STORED_NAMES.items()}
        values = {names.get(name, name): value for name, value in stored.items()}
        values["level"] = Level(**values["level"])
        values["coarser"] = tuple(Level(**level) for level in values["coarser"])
        for name, kind in (("plateau", Plateau), ("pipeline", Pipeline)):
            if values.get(name) is not None:
                values[name] = kind(**values[name])
        return cls(**values)


class Plan(tuple[Stage, ...]):
    """The stages of a run, in order. Their shares are scaled to add up to one."""

    def __new__(cls, stages: Iterable[Stage]) -> "Plan":
        listed = list(stages) if isinstance(stages, Iterable) else []
        if not listed or not all(isinstance(stage, Stage) for stage in listed):
            raise CoarsefineError(
                "A plan must be a list of one or more stages, as in "
                f"Plan([Stage(probe.full, 1, probe.batch_size)]); got {listed or stages!r}."
            )
        total = sum(stage.share for stage in listed if not stage.is_fallback)
        if not math.isclose(total, 1, abs_tol=1e-6):
            listed = [s if s.is_fallback else replace(s, share=s.share / total) for s in listed]
        return super().__new__(cls, listed)

    @property
    def intended(self) -> tuple[Stage, ...]:
        """The stages that run if no review fails."""
        return tuple(stage for stage in self if not stage.is_fallback)

    @property
    def final(self) -> Stage:
        """The last of those that trains the model itself, and not a refiner."""
        return [stage for stage in self.intended if not stage.refines][-1]


class Method(Protocol):
    """Anything that makes a plan. It is given a `planning.probe.Probe`."""

    def plan(self, probe: Any) -> Plan: ...
