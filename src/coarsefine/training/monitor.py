"""What happens between steps: reading the loss, telling the outside, and evaluating."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coarsefine.config.budget import Clock
from coarsefine.errors import DivergedError
from coarsefine.grids.level import level_name
from coarsefine.optim.schedule import Schedule
from coarsefine.tasks.goal import Goal
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator
from coarsefine.training.events import Log
from coarsefine.training.stages import Pace, Stint

TICK_SECONDS = 0.25
"""How often the loss is read, which on an accelerator means waiting for it."""
LOSS_POINTS = 200
EVALUATION_POINTS, EVALUATION_SHARE = 20, 0.2
"""Unless told how often, evaluate at up to this many points, within this share of extra time."""


@dataclass
class Monitor:
    problem: Problem
    evaluator: Evaluator
    schedule: Schedule
    pace: Pace
    clock: Clock
    log: Log
    checkpoint: Path | None
    readings: Callable[[], dict[str, float]]
    goal: Goal | None
    stint: Stint | None = None
    _unread: list[Tensor] = field(default_factory=list)
    _unlogged: list[float] = field(default_factory=list)
    _next_tick: float = 0.0
    _next_loss: float = 0.0
    _loss: float = math.nan

    def follow(self, stint: Stint | None) -> None:
        self.stint, self._next_tick, self._next_loss = stint, 0.0, 0.0

    def after_step(self, stint: Stint, loss: Tensor | None, now: float) -> None:
        """Every decision here rests on values that all ranks of the stage agree on."""
        self._unread += [] if loss is None else [loss]
        stage, epoch = self.pace.plan[stint.stage], self.problem.train.epoch_size
        ticks = now >= self._next_tick
        run_epoch = self.schedule.watches_loss and self.pace.seen(stint) % epoch < stage.batch_size
        own_epoch = (
            bool(stage.plateau) and stint.steps * stage.batch_size % epoch < stage.batch_size
        )
        if (loss is not None and loss.is_cpu) or ticks or run_epoch or own_epoch:
            self.read_losses(log=ticks and self.pace.progress() >= self._next_loss)
        if ticks and loss is not None:
            self._next_tick = now + TICK_SECONDS
            self.emit("tick", loss=self._loss)
        if run_epoch:
            self.schedule.after_epoch()
        if own_epoch:
            self.pace.after_epoch(stint)
        if stint.model is None and self._evaluation_due(now):
            self.read_losses()
            with self.clock.phase("evaluation"):
                metrics = self.evaluator.score_aside(self.pace.course.calibration_batches)
            self.emit("evaluation", metrics=metrics)
            if self.goal and self.problem.group.broadcast_numbers(self.goal.is_met(metrics))[0]:
                stint.ended = "stop_at"

    def after_stage(self, stint: Stint) -> None:
        """Score a coarse stage on its own grid, to show whether the task needs a finer one."""
        stage, problem = self.pace.plan[stint.stage], self.problem
        whole = stage.level.window is None and not problem.task.spatial
        coarse = stage.level.grid != problem.grid and stint.model is None and not stage.scored
        wanted = problem.feed.recipe.evaluations != 1 and problem.val is not None
        if whole and coarse and wanted and self._can_evaluate(self.clock.agreed(problem.group)):
            batches = self.pace.course.calibration_batches
            with self.clock.phase("evaluation"):
                metrics = self.evaluator.score_aside(batches, stage.level)
            self.emit("coarse-evaluation", grid=stage.level.grid, metrics=metrics)

    def read_losses(self, log: bool = False) -> None:
        if (unread := self._unread) and self.stint is not None:
            losses = [unread[0].item()] if len(unread) == 1 else torch.stack(unread).tolist()
            unread.clear()
            if not math.isfinite(sum(losses)):
                raise self.diverged("The loss")
            self._unlogged += losses
            self._loss = math.fsum(self._unlogged[-20:]) / len(self._unlogged[-20:])
            if self.schedule.watches_loss:
                self.schedule.epoch_losses += losses
            if self.pace.plan[self.stint.stage].plateau:
                self.stint.epoch_losses += losses
        if log and self._unlogged:
            mean = math.fsum(self._unlogged) / len(self._unlogged)
            self.emit("loss", loss=mean, lr=self.schedule.lr, **self.readings())
            self._unlogged.clear()
            self._next_loss = self.pace.progress() + 1 / LOSS_POINTS

    def where(self) -> str:
        plan, index = self.pace.plan, self._stage()
        level = plan[index].level
        return f"stage {index + 1} of {len(plan)} ({level_name(level.grid, level.window)})"

    def diverged(self, what: str) -> DivergedError:
        message = (
            f"{what} became NaN or infinite by step {self._steps()}, in {self.where()}. "
            "Lower lr, or scale the inputs and targets."
        )
        if self.checkpoint is not None and self.checkpoint.exists():
            message += f" The last good checkpoint is kept in {self.checkpoint}."
        self.emit("diverged", message=message)
        return DivergedError(message)

    def emit(self, kind: str, **fields: Any) -> None:
        place = {"step": self._steps(), "stage": self._stage(), "progress": self.pace.progress()}
        self.log.emit(kind, seconds=self.clock.now(), **place, **fields)

    def _steps(self) -> int:
        position = self.pace.position
        return position.steps + sum(stint.steps for stint in position.current)

    def _stage(self) -> int:
        return len(self.pace.plan) - 1 if self.stint is None else self.stint.stage

    def _evaluation_due(self, now: float) -> bool:
        asked, position = self.problem.feed.recipe.evaluations, self.pace.position
        points = asked or EVALUATION_POINTS
        point = int(self.pace.progress() * points + 1e-9)
        if not position.evaluations < point < points:
            return False
        position.evaluations = point
        return self.goal is not None or self._can_evaluate(now)

    def _can_evaluate(self, now: float) -> bool:
        [spent] = self.problem.group.broadcast_numbers(self.clock.phases["evaluation"])
        affordable = self.problem.val is not None and spent <= EVALUATION_SHARE * now
        return self.problem.feed.recipe.evaluations is not None or affordable
