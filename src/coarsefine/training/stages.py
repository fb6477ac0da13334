"""The stage controller: how far a run has come through its plan, and when a stage is over."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

from coarsefine.config.budget import Budget
from coarsefine.grids.level import Grid
from coarsefine.plans import Plan, Stage

ROUNDING = 1e-9
LAST_STRETCH = 0.15
"""A run that is stopped at a coarse level ends at the last one, for this share of its length."""

# The field names of the three dataclasses here are stored in checkpoints.


@dataclass(frozen=True)
class TimedPlan:
    """A plan, with what else was settled before the first step."""

    plan: Plan
    calibration_batches: int = 0
    """How many batches recompute batch norm's statistics before an evaluation."""
    first_second: float = 0.0
    last_second: float = 0.0
    """Under a budget of time, the steps run between these two readings of the clock."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": [stage.to_dict() for stage in self.plan]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TimedPlan":
        return cls(**{**stored, "plan": Plan(map(Stage.from_dict, stored["plan"]))})


@dataclass
class StageState:
    """What one stage has done so far."""

    stage: int
    """Its index in the plan."""
    grid: Grid
    model: str | None = None
    """In a pair that will be fused, whether it trains the "coarse" or the "dense" model."""
    window: Grid | None = None
    coupling: str | None = None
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
    """Once it has: "budget", "plateau", "decision", "stop_at", "patience" or "callback"."""
    compiled: bool | None = None
    used: float = 0.0
    """The share of the whole budget."""
    epoch_losses: list[float] = field(default_factory=list)
    best_loss: float = math.inf
    stale_epochs: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    """What the estimator has to remember, as plain data."""

    def summary(self) -> dict[str, Any]:
        """Return its entry in summary.json."""
        working = ("used", "epoch_losses", "best_loss", "stale_epochs", "memory")
        return {name: value for name, value in asdict(self).items() if name not in working}


@dataclass
class Position:
    """Where a run is in its plan.

    The current stages are one stage, or a pair to be fused. Both of a pair count on from where the
    pair began, so each does the same whether they run at once or in turn.
    """

    ends: list[float]
    """The share of the budget at which each stage ends."""
    stage: int = 0
    begin: float = 0.0
    steps: int = 0
    seen: int = 0
    """These four are the index, share, steps and samples at which the current stages began."""
    evaluations: int = 0
    reviews: int = 0
    haste: float = 1.0
    """How many times faster than planned the last stage uses the budget, after an early stop."""
    rounding_checked: tuple[int, int] = (0, 0)
    """The step and the twentieth of the budget at which the cost of rounding was last measured."""
    has_left_16_bits: bool = False
    recoveries: int = 0
    lr_scale: float = 1.0
    """How often the run has gone back after a divergence, and what that left of the rate."""
    current: list[StageState] = field(default_factory=list)
    finished: list[StageState] = field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Position":
        states = {key: [StageState(**s) for s in stored[key]] for key in ("current", "finished")}
        return cls(**{**stored, **states})


class StageController:
    """Spends a budget on the stages of a plan. It knows nothing of the model or the data."""

    def __init__(self, schedule: TimedPlan, budget: Budget, epoch_size: int) -> None:
        self.schedule, self.plan = schedule, schedule.plan
        ends = [*accumulate(stage.share for stage in self.plan.intended[:-1])]
        self.position = Position(ends + [1.0] * (len(self.plan) - len(ends)))
        self._budget, self._epoch_size = budget, epoch_size
        self._last_time = 0.0
        self.concurrent = False
        """Whether the two stages of the current pair run at the same time."""

    @property
    def finished(self) -> bool:
        return self.position.stage > self.last_index

    @property
    def has_fallen_back(self) -> bool:
        """Whether a review has failed, and so has moved the run to the end of its plan."""
        return any(state.ended == "decision" for state in self.position.finished)

    @property
    def last_index(self) -> int:
        """That of the last stage that will run."""
        return len(self.plan if self.has_fallen_back else self.plan.intended) - 1

    @property
    def final(self) -> Stage:
        """The last stage that trains the model itself, and not a refiner."""
        return self.plan[-1] if self.has_fallen_back else self.plan.final

    @property
    def refines(self) -> bool:
        """Whether the model's own training is over, and a refiner's has begun."""
        states = [*self.position.finished, *self.position.current]
        return any(self.plan[state.stage].refines for state in states)

    def freezes_norms(self, state: StageState) -> bool:
        """Return whether a stage freezes batch norm. A stopped run has no time to settle first."""
        return self.plan[state.stage].freezes_norms and not self.is_hurrying

    @property
    def has_frozen_norms(self) -> bool:
        """Whether the weights have been trained for running statistics that must now stay."""
        states = [*self.position.finished, *self.position.current]
        return not self.has_fallen_back and any(self.freezes_norms(s) and s.steps for s in states)

    @property
    def total_steps(self) -> int:
        return self.position.steps + sum(state.steps for state in self.position.current)

    @property
    def _span(self) -> float:
        return self.schedule.last_second - self.schedule.first_second

    def is_out_of_time(self, now: float) -> bool:
        return self._budget.timed and now >= self.schedule.last_second

    def fit_into_time_left(self, now: float) -> None:
        """After going back to an earlier position, have the rest of the plan still end on time."""
        self.concurrent, last = False, self.schedule.last_second
        if self._budget.timed and (done := self.progress()) < 1:
            self.schedule = replace(self.schedule, first_second=last - (last - now) / (1 - done))

    @property
    def is_hurrying(self) -> bool:
        """Whether the run has been stopped, and is taking its last steps."""
        return self.position.haste != 1

    def is_at_last_level(self, state: StageState) -> bool:
        stage = self.plan[state.stage]
        return stage.refines or stage.level == self.final.level

    def stage_at(self, step: int) -> Stage:
        """Return the stage of a step, for a loop that counts the steps of its budget itself."""
        if step + 1 >= self._budget.amount:
            return self.final
        middle = (step + 0.5) / self._budget.amount
        return self.plan[bisect_right(self.position.ends[:-1], middle)]

    def begin(self, now: float) -> list[StageState]:
        """Begin the next stage or pair, or take up what a checkpoint left. Return its states."""
        position, self._last_time = self.position, now
        if position.current:
            return position.current
        index = position.stage
        if index + 1 < len(self.plan) and self.plan[index + 1].is_dense:
            position.current = [
                self._new_state(index, "coarse"),
                self._new_state(index + 1, "dense"),
            ]
        else:
            position.current = [self._new_state(index, None)]
        size = self._samples_of_step(index)
        if self.is_hurrying:
            return position.current
        if self._budget.timed:
            position.begin = self._share_of_time(now)
        elif self._budget.unit == "epochs":
            position.begin = position.seen / size * self._share_of_step(size)
        else:
            position.begin = position.steps * self._share_of_step(size)
        return position.current

    def end(self, now: float) -> None:
        """End the current stage or pair, and choose the next."""
        position, states = self.position, self.position.current
        following = after = states[-1].stage + 1
        if any(state.ended == "plateau" for state in states):
            self._pass_on_unused_budget(now, following)
        if (why := states[0].ended) in ("decision", "stop_at", "patience", "callback"):
            done = self.progress()
            last = len(self.plan) - 1 if why == "decision" else self.last_index
            position.ends[following - 1 : last] = [done] * (last - following + 1)
            moves_to_refiner = why == "patience" and following <= last and self.plan[last].refines
            after = last if why == "decision" or moves_to_refiner else len(self.plan)
            if why == "callback" and not self.is_at_last_level(states[0]):
                after = last
                position.haste = max(1 + ROUNDING, (1 - done) / (LAST_STRETCH * done))
        position.steps += sum(state.steps for state in states)
        position.seen += sum(state.steps * self._samples_of_step(state.stage) for state in states)
        if any(state.steps for state in states):
            position.finished += states
        position.stage, position.begin = after, position.ends[following - 1]
        position.current, self.concurrent = [], False

    def continues(self, state: StageState) -> bool:
        """Return whether a current stage is to take another step."""
        if state.ended:
            return False
        end = self.position.ends[self.position.current[-1].stage]
        left = (end - self.position.begin) * self._part_of_pair(state) - state.used
        if state.stage == self.last_index:
            return left > ROUNDING or state.steps == 0
        # Looking a step ahead leaves the last step to the last stage, however few there are.
        return left + ROUNDING >= self._share_of_step(self._samples_of_step(state.stage))

    def count_step(self, state: StageState, now: float) -> None:
        """Count a step that ended at `now`."""
        state.steps += 1
        if self._budget.timed:
            share = self.position.haste * (now - self._last_time) / self._span
            state.used += share * self._part_of_pair(state) if self.concurrent else share
        else:
            state.used = state.steps * self._share_of_step(self._samples_of_step(state.stage))
        self._last_time = now

    def steps(self, state: StageState) -> int:
        """Return the steps that the model of a current stage has had, in all stages."""
        return self.position.steps + state.steps

    def seen(self, state: StageState) -> int:
        """Return the samples that the model of a current stage has seen, in all stages."""
        return self.position.seen + state.steps * self._samples_of_step(state.stage)

    def lr_progress(self, state: StageState, steps_ahead: float = 0) -> float:
        """Return a stage's place in the learning-rate schedule. Both of a pair span the pair.

        A model and its refiner each have a whole schedule.
        """
        stage = self.plan[state.stage]
        ahead = steps_ahead * self._share_of_step(self._samples_of_step(state.stage))
        reached = self.position.begin + (state.used + ahead) / self._part_of_pair(state)
        first, last = 0.0, 1.0
        if stage.refines:
            first = min(self.position.begin, 1 - ROUNDING)
        elif self.plan[self.last_index].refines:
            last = self.position.ends[self.last_index - 1]
        return min(1.0, (reached - first) / (last - first))

    def progress(self) -> float:
        """Return the share of the budget that has been used."""
        states = self.position.current
        if self.concurrent:
            return max(self.lr_progress(state) for state in states)
        return min(1.0, self.position.begin + sum(state.used for state in states))

    def after_epoch(self, state: StageState) -> None:
        """End a stage that has a plateau rule, if its loss has stopped falling."""
        rule = self.plan[state.stage].plateau
        assert rule is not None
        loss, best = math.fsum(state.epoch_losses) / len(state.epoch_losses), state.best_loss
        state.epoch_losses = []
        if best == math.inf or loss < best - rule.threshold * abs(best):
            state.best_loss, state.stale_epochs = loss, 0
        else:
            state.stale_epochs += 1
        if state.stale_epochs >= rule.patience:
            state.ended = "plateau"

    def _new_state(self, index: int, model: str | None) -> StageState:
        stage = self.plan[index]
        coupling = stage.pipeline.coupling if stage.pipeline else None
        return StageState(index, stage.level.grid, model, stage.level.window, coupling)

    def _pass_on_unused_budget(self, now: float, following: int) -> None:
        """Stretch the stages from `following` on, in proportion, over what a plateau has left."""
        position = self.position
        reached = position.begin + sum(state.used for state in position.current)
        if self._budget.timed:
            reached = self._share_of_time(now)
        planned = position.ends[following - 1]
        position.ends[following:] = [
            1 - (1 - end) * (1 - reached) / (1 - planned) for end in position.ends[following:]
        ]

    def _part_of_pair(self, state: StageState) -> float:
        shares = [self.plan[other.stage].share for other in self.position.current]
        return self.plan[state.stage].share / sum(shares)

    def _samples_of_step(self, index: int) -> int:
        """Return what a stage's step counts towards an epoch. A refiner's counts as the model's."""
        stage = self.plan[index]
        return (self.plan.final if stage.refines else stage).batch_size

    def _share_of_time(self, now: float) -> float:
        return (now - self.schedule.first_second) / self._span

    def _share_of_step(self, batch_size: int) -> float:
        steps = self._budget.steps(self._epoch_size, batch_size)
        return 0.0 if steps is None else self.position.haste / steps
