"""How far a run has come through its plan and its budget, and when a stage is over."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from coarsefine.config.budget import Budget
from coarsefine.grids.level import Grid
from coarsefine.plan import Plan, leg

ROUNDING = 1e-9


@dataclass(frozen=True)
class Course:
    """What was settled before the first step."""

    plan: Plan
    calibration_batches: int
    first_second: float
    last_second: float
    """Under a budget of time, the steps run between these two readings of the clock."""


@dataclass
class Stint:
    """What one stage has done so far."""

    stage: int
    grid: Grid
    model: str | None = None
    """In a pair that will be fused, whether it is the coarse or the dense one."""
    window: Grid | None = None
    coupling: str | None = None
    """Between the parts of a model that is cut."""
    ranks: int = 1
    steps: int = 0
    work_units: float = 0.0
    seconds: float = 0.0
    model_seconds: float = 0.0
    resampling_seconds: float = 0.0
    exchange_seconds: float = 0.0
    first_loss: float | None = None
    last_loss: float | None = None
    ended: str | None = None
    """Once it has: by "budget", a "plateau", a review's "decision", or reaching "stop_at"."""
    compiled: bool | None = None
    used: float = 0.0
    """The share of the whole budget."""
    epoch_losses: list[float] = field(default_factory=list)
    best_loss: float = math.inf
    stale_epochs: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    """What the estimator has to remember, as plain data."""

    def record(self) -> dict[str, Any]:
        working = ("used", "epoch_losses", "best_loss", "stale_epochs", "memory")
        return {name: value for name, value in asdict(self).items() if name not in working}


@dataclass
class Position:
    """With the weights and the optimizer's state, it is all that a resume needs.

    A leg is one stage, or a pair to be fused. Both of a pair count on from where their leg began,
    so each does the same whether they run at once or in turn.
    """

    ends: list[float]
    """The share of the budget at which each stage ends."""
    stage: int = 0
    begin: float = 0.0
    steps: int = 0
    seen: int = 0
    """With `stage`, `begin` and `steps`, as at the start of the current leg."""
    evaluations: int = 0
    reviews: int = 0
    current: list[Stint] = field(default_factory=list)
    finished: list[Stint] = field(default_factory=list)

    @classmethod
    def at_start(cls, plan: Plan) -> "Position":
        return cls([*accumulate(stage.share for stage in plan[:-1]), 1.0])

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Position":
        stints = {key: [Stint(**s) for s in stored[key]] for key in ("current", "finished")}
        return cls(**{**stored, **stints})


class Pace:
    def __init__(self, course: Course, budget: Budget, epoch_size: int, position: Position) -> None:
        self.course, self.plan, self.position = course, course.plan, position
        self._budget, self._epoch_size = budget, epoch_size
        self._span = course.last_second - course.first_second
        self._mark, self.timed = 0.0, budget.timed
        self.together = False
        """Whether the two stages of the current leg run at the same time."""

    def open(self, now: float) -> list[Stint]:
        """Begin the next leg, or take up the one that a checkpoint left."""
        position, self._mark = self.position, now
        if not position.current:
            stages = leg(self.plan, position.stage)
            models = ["coarse", "dense"] if len(stages) > 1 else [None]
            position.current = [
                Stint(index, self.plan[index].level.grid, model, self.plan[index].level.window)
                for index, model in zip(stages, models, strict=False)
            ]
            size = self.plan[position.stage].batch_size
            done = position.seen / size if self._budget.unit == "epochs" else position.steps
            position.begin = done * self._step_share(size)
            if self.timed:
                position.begin = (now - self.course.first_second) / self._span
        return position.current

    def close(self, now: float) -> None:
        """End the leg. What a plateau left of its budget goes to the later ones, in proportion."""
        position, stints = self.position, self.position.current
        later = stints[-1].stage + 1
        if any(stint.ended == "plateau" for stint in stints):
            reached, due = position.begin + sum(s.used for s in stints), position.ends[later - 1]
            if self.timed:
                reached = (now - self.course.first_second) / self._span
            position.ends[later:] = [
                1 - (1 - end) * (1 - reached) / (1 - due) for end in position.ends[later:]
            ]
        if stints[0].ended in ("decision", "stop_at"):
            position.ends[later - 1 : -1] = [self.progress()] * (len(self.plan) - later)
        position.steps += sum(stint.steps for stint in stints)
        position.seen += sum(stint.steps * self.plan[stint.stage].batch_size for stint in stints)
        position.finished += stints if any(stint.steps for stint in stints) else []
        skipped = {"decision": len(self.plan) - 1, "stop_at": len(self.plan)}
        position.stage = skipped.get(stints[0].ended or "", later)
        position.begin, position.current, self.together = position.ends[later - 1], [], False

    def goes_on(self, stint: Stint) -> bool:
        if stint.ended:
            return False
        end = self.position.ends[self.position.current[-1].stage]
        left = (end - self.position.begin) * self._part(stint) - stint.used
        if stint.stage == len(self.plan) - 1:
            return left > ROUNDING or not stint.steps
        # Looking a step ahead leaves the last step to the last stage, however few there are.
        return left + ROUNDING >= self._step_share(self.plan[stint.stage].batch_size)

    def advance(self, stint: Stint, now: float) -> None:
        """Count a step that ended at `now`."""
        stint.steps += 1
        if self.timed:
            stint.used += (
                (now - self._mark) / self._span * (self._part(stint) if self.together else 1)
            )
        else:
            stint.used = stint.steps * self._step_share(self.plan[stint.stage].batch_size)
        self._mark = now

    def steps(self, stint: Stint) -> int:
        return self.position.steps + stint.steps

    def seen(self, stint: Stint) -> int:
        return self.position.seen + stint.steps * self.plan[stint.stage].batch_size

    def scheduled(self, stint: Stint, steps_ahead: float = 0) -> float:
        """The stage's place in the learning-rate schedule. Each of a pair spans their whole leg."""
        ahead = steps_ahead * self._step_share(self.plan[stint.stage].batch_size)
        return min(1.0, self.position.begin + (stint.used + ahead) / self._part(stint))

    def progress(self) -> float:
        """The share of the budget used."""
        stints = self.position.current
        if self.together:
            return max(self.scheduled(stint) for stint in stints)
        return min(1.0, self.position.begin + sum(stint.used for stint in stints))

    def after_epoch(self, stint: Stint) -> None:
        """End a stage that has a plateau rule, if its loss has stopped falling."""
        rule = self.plan[stint.stage].plateau
        assert rule is not None
        loss, best = math.fsum(stint.epoch_losses) / len(stint.epoch_losses), stint.best_loss
        better = best == math.inf or loss < best - rule.threshold * abs(best)
        stint.epoch_losses, stint.best_loss = [], loss if better else best
        stint.stale_epochs = 0 if better else stint.stale_epochs + 1
        if stint.stale_epochs >= rule.patience:
            stint.ended = "plateau"

    def _part(self, stint: Stint) -> float:
        shares = [self.plan[other.stage].share for other in self.position.current]
        return self.plan[stint.stage].share / sum(shares)

    def _step_share(self, batch_size: int) -> float:
        steps = self._budget.steps(self._epoch_size, batch_size)
        return 0.0 if steps is None else 1 / steps
