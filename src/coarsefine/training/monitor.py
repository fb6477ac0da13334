"""What happens between steps: reading the loss, evaluating, and emitting events."""

import math
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.samples import Samples
from coarsefine.errors import DivergedError
from coarsefine.executors.replica import FORWARD_SHARE
from coarsefine.grids.level import level_name
from coarsefine.plans import Stage
from coarsefine.runtime.clock import Stopwatch
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.metric_sums import pooled_means
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState

TICK_SECONDS = 0.25
"""How often the loss is read, which on an accelerator means waiting for it."""
LOSS_POINTS, SMOOTHED_STEPS = 200, 20
EXPLOSION = 1e4
"""A loss that is this many times a stage's first is taken to be diverging."""
EVALUATION_POINTS, EVALUATION_SHARE = 20, 0.1
"""Unless told how often, evaluate at up to this many points, within this share of extra time."""


class Monitor:
    """Each of its decisions rests on values that all ranks of the stage agree on."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._problem, self._controller, self._clock = state.problem, state.controller, state.clock
        self._unread: list[Tensor] = []
        self._unlogged: list[float] = []
        self._logged: dict[str, tuple[Any, int]] = {}
        """The sum and the count of each further number that a user's step has returned."""
        self._group = state.problem.group
        self._evaluation_seconds: float | None = None
        """Those of the last evaluation."""
        self.set_stage(None)

    def set_stage(self, state: StageState | None) -> None:
        """Name the stage that the coming events belong to. None is the end of the run."""
        self._current = state
        self._next_tick = self._next_loss_event = 0.0
        self._first_loss = self._recent_loss = math.nan

    @property
    def loss_has_exploded(self) -> bool:
        return self._recent_loss > EXPLOSION * abs(self._first_loss) > 0

    def before_stage(self, state: StageState, group: ProcessGroup) -> None:
        """Announce a stage that is not being resumed, and what its handover did to the loss."""
        self.set_stage(state)
        self._group = group
        state.ranks = group.size * self._problem.pipeline_group.size
        if state.steps > 0:
            return
        plan = self._controller.plan
        stage, earlier = plan[state.stage], self._controller.position.finished[-2:]
        level = {"grid": state.grid, "window": state.window, "coupling": state.coupling}
        self.emit("stage", **level, model=state.model, ranks=state.ranks)
        if stage.refines:  # It starts from the same predictions.
            return
        if self._controller.last_index > 0:
            state.first_loss = self._training_loss(stage, group)
        if not earlier:
            return
        if earlier[-1].model == "dense" and not stage.is_dense:
            before = [other.last_loss for other in earlier]
            self.emit("handover", rule="fusion", before=before, after=state.first_loss)
        elif earlier[-1].grid != state.grid and stage.handover != "fresh":
            before = [earlier[-1].last_loss]
            self.emit("handover", rule=stage.handover, before=before, after=state.first_loss)

    def after_step(self, state: StageState, loss: Tensor | None, now: float) -> None:
        controller, lr_schedule = self._controller, self._state.learner.lr_schedule
        stage, epoch = controller.plan[state.stage], self._problem.train.epoch_size
        size, tick_is_due = stage.batch_size, now >= self._next_tick
        ends_run_epoch = lr_schedule.watches_loss and controller.seen(state) % epoch < size
        ends_stage_epoch = stage.plateau is not None and state.steps * size % epoch < size
        if loss is not None:
            self._unread.append(loss)
        for name, value in self._state.learner.executor.replica.logged.items():
            total, count = self._logged.get(name, (0.0, 0))
            self._logged[name] = total + value, count + 1
        if (loss is not None and loss.is_cpu) or tick_is_due or ends_run_epoch or ends_stage_epoch:
            self.read_losses(log=tick_is_due and controller.progress() >= self._next_loss_event)
        if tick_is_due and loss is not None:
            self._next_tick = now + TICK_SECONDS
            self.emit("tick", loss=self._recent_loss)
        if ends_run_epoch:
            lr_schedule.after_epoch()
        if ends_stage_epoch:
            controller.after_epoch(state)
        if state.model is None and self._evaluation_is_due(now):
            self.read_losses(log=True)
            self.emit("evaluation", metrics=(metrics := self._evaluate()))
            state.ended = self._problem.group.broadcast(self._ending(state, metrics)) or state.ended
        if state.model is None and self._clock.ends_early and not controller.is_hurrying:
            state.ended = state.ended or "callback"

    def _ending(self, state: StageState, metrics: dict[str, float]) -> str | None:
        """Return why the stage ends after an evaluation, if it does."""
        evaluator, controller, run = self._state.evaluator, self._controller, self._state
        if evaluator.goal and evaluator.goal.is_met(metrics):
            return "stop_at"
        patience = self._problem.config.patience
        awaits_review = controller.plan[state.stage].reviewed and not controller.position.reviews
        is_last = controller.is_at_last_level(state) and not awaits_review
        if patience and evaluator.criterion and is_last:
            run.selection.count_final(evaluator.criterion.merit(metrics))
            if run.selection.stale >= patience:
                return "patience"
        return "callback" if run.log.stop_requested and not controller.is_hurrying else None

    def after_stage(self, state: StageState, group: ProcessGroup) -> None:
        """Log a stage's last loss. Score a coarse grid, to show if the task needs a finer one."""
        self.read_losses(log=True)
        stage, problem = self._controller.plan[state.stage], self._problem
        if stage.refines or (
            state.stage == self._controller.last_index and state.ended != "decision"
        ):
            return
        state.last_loss = self._training_loss(stage, group)
        comparable = stage.level.window is None and not problem.task.is_dense
        coarse = stage.level.grid != problem.grid and state.model is None and not stage.scored
        wanted = problem.config.evaluations != 1 and problem.val is not None
        if (
            comparable
            and coarse
            and wanted
            and self._has_time(self._clock.broadcast(problem.group))
        ):
            self.emit("coarse-evaluation", grid=stage.level.grid, metrics=self._evaluate(stage))

    def read_losses(self, log: bool = False) -> None:
        """Fetch the recent steps' losses from the device. With `log`, emit their mean."""
        lr_schedule = self._state.learner.lr_schedule
        if (unread := self._unread) and self._current is not None:
            if len(unread) == 1 or any(loss.is_cpu for loss in unread):
                losses = [loss.item() for loss in unread]
            else:
                losses = torch.stack(unread).tolist()
            unread.clear()
            if not math.isfinite(sum(losses)):
                raise self.diverged("The loss")
            if math.isnan(self._first_loss):
                self._first_loss = losses[0]
            self._unlogged += losses
            self._recent_loss = _mean(self._unlogged[-SMOOTHED_STEPS:])
            if lr_schedule.watches_loss:
                lr_schedule.epoch_losses += losses
            if self._controller.plan[self._current.stage].plateau:
                self._current.epoch_losses += losses
        if log and self._unlogged:
            statistics: dict[str, Any] = self._state.executor.pop_statistics()
            if self._problem.objective.step is not None:
                sums = {name: (float(total), n) for name, (total, n) in self._logged.items()}
                statistics["logged"], self._logged = pooled_means(self._group.all_gather(sums)), {}
            self.emit("loss", loss=_mean(self._unlogged), lr=lr_schedule.lr, **statistics)
            self._unlogged.clear()
            self._next_loss_event = self._controller.progress() + 1 / LOSS_POINTS

    def describe_stage(self) -> str:
        """Return the current stage in words, for a message."""
        plan, index = self._controller.plan, self._stage_index()
        level = plan[index].level
        count = self._controller.last_index + 1
        return f"stage {index + 1} of {count} ({level_name(level.grid, level.window)})"

    def diverged(self, what: str) -> DivergedError:
        """Return the error to raise."""
        return DivergedError(
            f"{what} became NaN or infinite by step {self._controller.total_steps}, in "
            f"{self.describe_stage()}."
        )

    def emit(self, kind: str, **fields: Any) -> None:
        """Emit an event, with the run's time and position."""
        self._state.log.emit(
            kind,
            seconds=self._clock.read(),
            step=self._controller.total_steps,
            stage=self._stage_index(),
            progress=self._controller.progress(),
            **fields,
        )

    def _stage_index(self) -> int:
        return self._controller.last_index if self._current is None else self._current.stage

    def _training_loss(self, stage: Stage, group: ProcessGroup) -> float:
        with self._clock.phase("evaluation"):
            return self._state.evaluator.training_loss(stage, group)

    def _evaluate(self, stage: Stage | None = None) -> dict[str, float]:
        batches = self._controller.schedule.calibration_batches
        with self._clock.phase("evaluation"), Stopwatch() as evaluating:
            self._state.executor.gather_weights()
            evaluator = self._state.evaluator
            with evaluator.as_if_finished(batches, stage):
                metrics = evaluator.score()
                if stage is None and evaluator.criterion and self._problem.config.keep == "best":
                    self._state.selection.offer(
                        self._problem.group.broadcast(evaluator.criterion.merit(metrics)),
                        self._controller.total_steps,
                        evaluator.model,
                        self._state.executor.replica.outside,
                    )
        self._evaluation_seconds = evaluating.seconds
        return metrics

    def _evaluation_is_due(self, now: float) -> bool:
        position = self._controller.position
        points = self._problem.config.evaluations or EVALUATION_POINTS
        point = int(self._controller.progress() * points + 1e-9)
        if not position.evaluations < point < points:
            return False
        position.evaluations = point
        evaluator = self._state.evaluator
        return bool(evaluator.goal or evaluator.criterion) or self._has_time(now)

    def _has_time(self, now: float) -> bool:
        """Return whether evaluations were asked for, or one more keeps within their share."""
        problem = self._problem
        if problem.config.evaluations is not None or problem.val is None:
            return problem.config.evaluations is not None
        next_one = self._evaluation_seconds or self._first_evaluation_seconds(problem.val)
        [spent] = problem.group.broadcast_numbers(self._clock.phases["evaluation"] + next_one)
        return spent <= EVALUATION_SHARE * now

    def _first_evaluation_seconds(self, val: Samples) -> float:
        """Return the lower of two estimates that are each rather too high."""
        each, state = self._state.evaluator.sample_seconds / self._problem.group.size, self._current
        if state is not None and state.work_units and val.patch is None:
            each = min(each, FORWARD_SHARE * state.seconds / state.work_units)
        return each * val.count


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values)
