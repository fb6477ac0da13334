"""The one training loop. It carries out a plan, whichever method made it."""

import math
import time
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

import torch

from coarsefine.data.seeds import reseed
from coarsefine.engine.budget import Budget, Clock
from coarsefine.engine.checkpoints import Checkpoints
from coarsefine.engine.estimators import ESTIMATORS, Estimator
from coarsefine.engine.evaluation import Evaluator
from coarsefine.engine.events import Log
from coarsefine.engine.executor import SingleDevice
from coarsefine.engine.intake import Problem
from coarsefine.engine.optimisation import Schedule
from coarsefine.engine.plan import Plan, Stage
from coarsefine.errors import DivergedError, by

TICK_SECONDS = 0.25
"""How often the loss is read, which on an accelerator means waiting for it."""
LOSS_POINTS = 200
EVALUATION_POINTS, EVALUATION_SHARE = 20, 0.2
"""Unless told how often, evaluate at up to this many points, within this share of extra time."""


@dataclass(frozen=True)
class Course:
    """What was settled before the first step."""

    plan: Plan
    calibration_batches: int
    first_second: float
    last_second: float
    """Under a budget of time, the steps run between these two readings of the clock."""


@dataclass
class Position:
    """How far the run has come. With the executor's state, it is all that a resume needs."""

    stage: int = 0
    steps: int = 0
    seen: int = 0
    evaluations: int = 0
    epoch_losses: list[float] = field(default_factory=list)
    stages: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Loop:
    executor: SingleDevice
    problem: Problem
    evaluator: Evaluator
    schedule: Schedule
    budget: Budget
    course: Course
    clock: Clock
    log: Log
    checkpoints: Checkpoints | None
    position: Position = field(default_factory=Position)

    def __post_init__(self) -> None:
        self._recipe = self.problem.feed.recipe
        self._ends = list(accumulate(stage.share for stage in self.course.plan))
        self._unread: list[torch.Tensor] = []
        self._unlogged: list[float] = []
        self._next_tick = self._next_checkpoint = self._next_loss = 0.0

    def run(self) -> dict[str, float]:
        """Train to the end of the budget. Returns the metrics at full resolution."""
        plan, position = self.course.plan, self.position
        self._save()
        while position.stage < len(plan):
            if self._stage_goes_on():
                self._run_stage(plan[position.stage])
            position.stage += 1
            self.problem.train.retain(stage.level for stage in plan[position.stage :])
        self._save(last=True)
        with self.clock.phase("handover"):
            self.executor.enter(self.executor.head.full)
        with self.clock.phase("calibration"):
            self.evaluator.calibrate(self.course.calibration_batches)
        with self.clock.phase("evaluation"):
            metrics = self.evaluator.score()
        self._emit("evaluation", metrics=metrics)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "course": asdict(self.course),
            "position": asdict(self.position),
            "executor": self.executor.state_dict(),
            "schedule": self.schedule.state_dict(),
            "seconds": self.clock.now(),
            "phases": dict(self.clock.phases),
            "events": self.log.events,
        }

    def progress(self, steps_ahead: float = 0) -> float:
        """The share of the budget used, now or some steps from now."""
        position, budget, course = self.position, self.budget, self.course
        if budget.timed:
            span = course.last_second - course.first_second
            return (self.clock.now() - course.first_second) / span
        if budget.unit == "steps":
            return (position.steps + steps_ahead) / budget.amount
        size = course.plan[min(position.stage, len(course.plan) - 1)].batch_size
        whole = -(-budget.amount * self.problem.train.epoch_size // size) * size
        return (position.seen + steps_ahead * size) / whole

    def _stage_goes_on(self) -> bool:
        position = self.position
        if position.stage < len(self._ends) - 1:
            # Looking a step ahead leaves the last step to the last stage, however few there are.
            return self.progress(1) <= self._ends[position.stage] + 1e-9
        begun = bool(position.stages) and position.stages[-1]["stage"] == position.stage
        return self.progress() < 1 - 1e-9 or not (begun and position.stages[-1]["steps"])

    def _run_stage(self, stage: Stage) -> None:
        position = self.position
        if not position.stages or position.stages[-1]["stage"] != position.stage:
            with self.clock.phase("handover"):
                self.executor.enter(stage.level.grid)
            totals = {"steps": 0, "seconds": 0.0, "model_seconds": 0.0, "resampling_seconds": 0.0}
            position.stages.append({"stage": position.stage, "grid": stage.level.grid, **totals})
            self._emit("stage", grid=stage.level.grid)
        estimator = ESTIMATORS[stage.estimator](self.problem, stage, position.seen)
        totals, last = position.stages[-1], self.clock.now()
        while self._stage_goes_on():
            try:
                self._step(estimator, stage, totals)
            except Exception as error:
                error.add_note(f"This was step {position.steps + 1}, in {self._where()}.")
                raise
            totals["steps"] += 1
            now = self.clock.now()
            totals["seconds"], last = totals["seconds"] + now - last, now
            self._after_step(stage, now)
        self._read_losses(log=True)

    def _step(self, estimator: Estimator, stage: Stage, totals: dict[str, Any]) -> None:
        position, train, phases = self.position, self.problem.train, self.clock.phases
        start, resampled = time.perf_counter(), train.resampling_seconds
        reseed(self._recipe.seed, "step", position.steps)
        terms = estimator.draw()
        self.schedule.before_step(position.steps, min(1.0, self.progress(0.5)))
        drawn = time.perf_counter()
        self._unread.append(self.executor.step(terms))
        computing = time.perf_counter() - drawn
        resampling = train.resampling_seconds - resampled
        phases["model"] += computing
        phases["resampling"] += resampling
        phases["batches"] += drawn - start - resampling
        position.steps += 1
        position.seen += stage.batch_size
        totals["model_seconds"] += computing
        totals["resampling_seconds"] += resampling

    def _after_step(self, stage: Stage, now: float) -> None:
        position, progress = self.position, self.progress()
        new_epoch = position.seen % self.problem.train.epoch_size < stage.batch_size
        plateau_due = new_epoch and self.schedule.watches_loss
        if self.executor.device.type == "cpu" or now >= self._next_tick or plateau_due:
            self._read_losses(log=progress >= self._next_loss and now >= self._next_tick)
        if now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._emit("tick", loss=self._loss)
        if plateau_due:
            self.schedule.after_epoch(math.fsum(position.epoch_losses) / len(position.epoch_losses))
            position.epoch_losses.clear()
        if self._evaluation_due(progress, now):
            self._read_losses()
            with self.clock.phase("evaluation"):
                metrics = self.evaluator.score_aside(self.course.calibration_batches)
            self._emit("evaluation", metrics=metrics)
        if now >= self._next_checkpoint:
            self._save()

    def _evaluation_due(self, progress: float, now: float) -> bool:
        asked = self._recipe.evaluations
        points = asked or EVALUATION_POINTS
        point = int(progress * points + 1e-9)
        if not self.position.evaluations < point < points:
            return False
        self.position.evaluations = point
        affordable = self.clock.phases["evaluation"] <= EVALUATION_SHARE * now
        return asked is not None or (self.problem.val is not None and affordable)

    def _read_losses(self, log: bool = False) -> None:
        if self._unread:
            unread = self._unread
            losses = [unread[0].item()] if len(unread) == 1 else torch.stack(unread).tolist()
            self._unread.clear()
            if not math.isfinite(sum(losses)):
                raise self._diverged("The loss")
            self._unlogged += losses
            self._loss = math.fsum(self._unlogged[-20:]) / len(self._unlogged[-20:])
            if self.schedule.watches_loss:
                self.position.epoch_losses += losses
        if log and self._unlogged:
            mean = math.fsum(self._unlogged) / len(self._unlogged)
            self._emit("loss", loss=mean, lr=self.schedule.lr)
            self._unlogged.clear()
            self._next_loss = self.progress() + 1 / LOSS_POINTS

    def _save(self, last: bool = False) -> None:
        self._read_losses()
        if (self.checkpoints is not None or last) and not self.executor.weights_are_finite():
            raise self._diverged("A weight")
        if self.checkpoints is None:
            self._next_checkpoint = math.inf
            return
        start = self.clock.now()
        with self.clock.phase("checkpoints"):
            self.checkpoints.save(self.state_dict())
        # However large the model, at least 95% of the time is left to training.
        interval = self._recipe.checkpoint_seconds
        self._next_checkpoint = start + (
            interval and max(interval, 20 * (self.clock.now() - start))
        )

    def _where(self) -> str:
        plan = self.course.plan
        index = min(self.position.stage, len(plan) - 1)
        return f"stage {index + 1} of {len(plan)} ({by(plan[index].level.grid)})"

    def _diverged(self, what: str) -> DivergedError:
        message = (
            f"{what} became NaN or infinite by step {self.position.steps}, in {self._where()}. "
            "Lower lr, or scale the inputs and targets."
        )
        if self.checkpoints is not None and self.checkpoints.path.exists():
            message += f" The last good checkpoint is kept in {self.checkpoints.path}."
        self._emit("diverged", message=message)
        return DivergedError(message)

    def _emit(self, kind: str, **fields: Any) -> None:
        self.log.emit(
            kind,
            seconds=self.clock.now(),
            step=self.position.steps,
            stage=min(self.position.stage, len(self._ends) - 1),
            progress=min(1.0, self.progress()),
            **fields,
        )
