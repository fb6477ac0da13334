"""The one training loop. It carries out a plan, whichever method made it."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import Tensor

from coarsefine.errors import warn
from coarsefine.estimators.base import Estimator
from coarsefine.estimators.multilevel import Multilevel
from coarsefine.estimators.one_level import FixedSamples, OneLevel
from coarsefine.estimators.refining import Refining
from coarsefine.executors.replica import Term
from coarsefine.optim.average import adopt_average, restart_average
from coarsefine.runtime import interrupts
from coarsefine.runtime.clock import OFF_THE_CLOCK, Stopwatch
from coarsefine.runtime.cudnn import searching
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.process import peak_memory
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.extra_state import extra_state_preserved
from coarsefine.surgery.norms import frozen, tracking_norms
from coarsefine.training.checkpointer import Checkpointer, CheckpointStore
from coarsefine.training.fast_paths import FastPaths
from coarsefine.training.fusion import FusionPair
from coarsefine.training.handover import hand_over
from coarsefine.training.monitor import Monitor
from coarsefine.training.reviews import Reviewer
from coarsefine.training.selection import Selection
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState


class Trainer:
    """`run` and `_train_stage` are the loop. All ranks of the problem's group run it together."""

    def __init__(self, state: TrainingState, store: CheckpointStore | None) -> None:
        self.run_state, self.problem, self.clock = state, state.problem, state.clock
        self.executor, self.replica = state.executor, state.executor.replica
        self.controller = state.controller
        self.monitor = Monitor(state)
        self.checkpointer = Checkpointer(state, self.monitor, store)
        self.reviewer, self.fast_paths = Reviewer(state), FastPaths(state, self.monitor.emit)

    def run(self) -> dict[str, Any]:
        """Train to the end of the budget. Return the measured part of the run's summary."""
        controller, group = self.controller, self.problem.group
        while not controller.finished:
            if controller.plan[controller.position.stage].refines and not controller.refines:
                self._finish_model()
                self.run_state.selection.stale = 0
            current = controller.begin(self.clock.broadcast(group))
            if any(stage.steps or controller.continues(stage) for stage in current):
                self._hand_over(current)
                if len(current) == 1:
                    self._train_stage(current[0], group, self.checkpointer.save)
                else:
                    FusionPair(self.run_state, self.checkpointer, self._train_stage).run()
            controller.end(self.clock.broadcast(group))
        self.monitor.set_stage(None)
        self.checkpointer.save()
        return self._summary(*self._final_metrics())

    def _train_stage(
        self, state: StageState, group: ProcessGroup, save: Callable[[], None]
    ) -> None:
        """Take a stage's steps on the ranks of `group`. `save` writes a checkpoint."""
        stage = self.controller.plan[state.stage]
        executor = self.run_state.learner.executor
        executor.replica.set_step(stage.batch_size, group.size, stage.trained_tensors)
        self.monitor.before_stage(state, group)
        norms = tracking_norms(self.replica.model) if self.controller.freezes_norms(state) else []
        with (
            frozen(norms) as keep_frozen,
            executor.running(stage, group, self.monitor.emit),
            self.fast_paths.for_stage(state, group),
        ):
            estimator, before = self._estimator(state, group), self.clock.read()
            while self.controller.continues(state):
                keep_frozen()
                try:
                    loss, term = self._step(estimator, state, group)
                except Exception as error:
                    self._step_failed(error, state, group, save)
                    raise
                now = self.clock.broadcast(group, self._stops_early(state))
                self.controller.count_step(state, now)
                state.seconds, before = state.seconds + now - before, now
                self.monitor.after_step(state, loss, now)
                self.fast_paths.after_step(state, group, term)
                del term  # Or its batch would take memory throughout the next step.
                if self.reviewer.is_due(state) and (decision := self.reviewer.review(state)):
                    self.monitor.emit("decision", **decision)
                if self.checkpointer.is_due(now) and not state.ended:
                    save()
        self.monitor.after_stage(state, group)
        state.ended = state.ended or "budget"

    def _stops_early(self, state: StageState) -> bool:
        """Return whether a callback has asked to stop. The two models of a fusion finish first."""
        return self.run_state.log.stop_requested and state.model is None

    def _step(
        self, estimator: Estimator, state: StageState, group: ProcessGroup
    ) -> tuple[Tensor | None, Term]:
        """Draw a batch, set the learning rate, and have the executor take the step.

        Return the loss, and the step's first term under autocast, or else its first of all.
        """
        controller, steps = self.controller, self.controller.steps(state)
        stage = controller.plan[state.stage]
        if allocation := estimator.measure(steps):
            state.work_units += estimator.work_units
            self.monitor.emit("allocation", **allocation)
        executor, lr_schedule = self.run_state.learner
        train, exchanged = self.problem.train, executor.exchange_seconds
        resampled, waited = train.resampling.seconds, train.waiting.seconds
        with Stopwatch() as drawing:
            reseed(self.problem.config.seed, "step", steps, group.rank)
            terms = estimator.draw(steps)
            progress = controller.lr_progress(state, steps_ahead=0.5)
            factor = stage.lr_factor * controller.position.lr_scale
            epochs = controller.seen(state) // train.epoch_size
            lr_schedule.before_step(steps, progress, factor, epochs)
        with Stopwatch() as computing, searching(is_long=stage.compiled):
            loss = executor.step(terms)
        state.work_units += estimator.work_units
        resampling = train.resampling.seconds - resampled
        waiting = max(0.0, train.waiting.seconds - waited - resampling)
        self.clock.phases["data"] += waiting
        exchange = executor.exchange_seconds - exchanged
        batches = drawing.seconds - resampling - waiting
        self._count_time(state, batches, resampling, computing.seconds - exchange, exchange)
        rounded = (one for one in terms if executor.replica.autocasts_at(one.level))
        return loss, next(rounded, terms[0])

    def _count_time(
        self, state: StageState, batches: float, resampling: float, model: float, exchange: float
    ) -> None:
        phases = self.clock.phases
        phases["model"] += model
        phases["resampling"] += resampling
        phases["batches"] += batches
        if state.ranks > 1:
            phases["exchange"] += exchange
        state.model_seconds += model
        state.resampling_seconds += resampling
        state.exchange_seconds += exchange

    def _step_failed(
        self, error: Exception, state: StageState, group: ProcessGroup, save: Callable[[], None]
    ) -> None:
        if interrupts.received() and group.size == 1:
            save()  # The signal has also ended a loader's workers, which is why the step failed.
        step = self.controller.steps(state) + 1
        error.add_note(f"This was step {step}, in {self.monitor.describe_stage()}.")

    def _hand_over(self, current: list[StageState]) -> None:
        """Cache the coming levels. Prepare the model for a single stage that has not yet begun."""
        stages = [self.controller.plan[state.stage] for state in current]
        with self.clock.phase("handover"):
            self.problem.train.cache_levels([stage.level for stage in stages])
            was_coarse = self.controller.plan.final.scored
            if stages[0].is_fallback and current[0].steps == 0 and was_coarse:
                self.run_state.selection = Selection()  # Its best model was on the coarse grid.
            if len(current) == 1 and current[0].steps == 0 and not stages[0].refines:
                hand_over(self.replica, stages[0], self.run_state.untrained)
        if self.controller.freezes_norms(current[0]) and current[0].steps == 0:
            restart_average(self.replica.optimizer)  # The statistics will be these weights'.
            self._calibrate()

    def _estimator(self, state: StageState, group: ProcessGroup) -> Estimator:
        stage, seen = self.controller.plan[state.stage], self.controller.seen(state)
        if stage.refines and (model := self.run_state.evaluator.coarse_model) is not None:
            return Refining(self.problem, self.controller.plan, state.steps, group, model)
        if stage.coarser:
            return Multilevel(self.problem, stage, seen, group, self.replica, state, self.clock)
        if stage.pipeline is not None and stage.pipeline.stores_variables:
            return FixedSamples(self.problem, stage, seen, group)
        return OneLevel(self.problem, stage, seen, group)

    def _finish_model(self) -> None:
        """Give the model its averaged weights, its final size and its running statistics."""
        with self.clock.phase("handover"):
            adopt_average(self.replica.optimizer)
            self.replica.resize(self.run_state.evaluator.grid)
        self._calibrate()

    def _calibrate(self) -> None:
        with self.clock.phase("calibration"), extra_state_preserved(self.replica.model):
            self.run_state.evaluator.calibrate(self.controller.schedule.calibration_batches)

    def _final_metrics(self) -> tuple[dict[str, float], int]:
        """Make the model what the user gets back. Return its metrics, and the step it is from."""
        evaluator = self.run_state.evaluator
        self._finish_model()
        with self.clock.phase("evaluation"):
            with extra_state_preserved(self.replica.model):
                evaluator.try_larger_windows()
            metrics, seen = self._score()
        self.monitor.emit("evaluation", metrics=metrics)
        selection, step = self.run_state.selection, self.controller.total_steps
        with self.clock.phase("evaluation"):
            if evaluator.criterion and selection.best_step is not None:
                merit = self.problem.group.broadcast(evaluator.criterion.merit(metrics))
                if selection.best_merit > merit:
                    evaluator.go_back_to(selection.best_weights, selection.best_outside)
                    (metrics, seen), step = self._score(), selection.best_step
            examples = evaluator.examples()
        if seen:
            self.monitor.emit("inspection", **seen)
        if examples:
            self.monitor.emit("examples", examples=examples)
        if not math.isfinite(metrics["loss"]):
            warn("The final loss is not finite. Lower lr, or look for extreme values in val.")
        return metrics, step

    def _score(self) -> tuple[dict[str, float], dict[str, Any] | None]:
        """Return the metrics, and what the report is to show of them if there is a report."""
        evaluator = self.run_state.evaluator
        with extra_state_preserved(self.replica.model):
            if self.checkpointer.has_file and not self.problem.task.shows_examples:
                return evaluator.score_and_inspect()
            return evaluator.score(), None

    def _summary(self, metrics: dict[str, float], kept_step: int) -> dict[str, Any]:
        position, goal = self.controller.position, self.run_state.evaluator.goal
        seconds, phases = self.clock.broadcast(self.problem.group), self.clock.phases
        counted = {name: spent for name, spent in phases.items() if name not in OFF_THE_CLOCK}
        coarse_model, growth = (
            self.run_state.evaluator.coarse_model,
            self.run_state.evaluator.growth,
        )
        return {
            "metrics": metrics,
            "resolution": None if coarse_model is None else asdict(coarse_model.resolution),
            "larger_windows": growth and growth._asdict(),
            "reached": None if goal is None else goal.is_met(metrics),
            "metrics_on": "train" if self.problem.val is None else "val",
            "seconds": seconds,
            "steps": position.steps,
            "kept_step": kept_step,
            "recoveries": position.recoveries,
            "epochs": position.seen / self.problem.train.epoch_size,
            "work_units": math.fsum(state.work_units for state in position.finished),
            "stages": [state.summary() for state in position.finished],
            "phases": {**counted, "other": max(0.0, seconds - sum(counted.values()))},
            "off_the_clock": {name: phases[name] for name in OFF_THE_CLOCK},
            "half": self.replica.precision.name,
            "peak_memory_gb": peak_memory() / 1e9,
        }
