"""Builds a run's executor, evaluator and planner, and from them its first or its stored state."""

from dataclasses import replace
from typing import Any

from torch import nn

from coarsefine import methods
from coarsefine.errors import warn
from coarsefine.executors.base import Executor
from coarsefine.executors.data_parallel import DataParallel, check_data_parallel
from coarsefine.executors.pipeline.executor import PipelineExecutor
from coarsefine.executors.replica import ExecutionSettings, Replica
from coarsefine.executors.single_device import SingleDevice
from coarsefine.optim.schedule import LRSchedule
from coarsefine.plan import Method, Plan
from coarsefine.planning.batch_size import (
    BatchSizes,
    choose_batch_sizes,
    given_batch_size,
    resumed_batch_sizes,
    usual_batch_size,
)
from coarsefine.planning.planner import Planner
from coarsefine.planning.pretraining import decide_pretrained
from coarsefine.planning.probe import Probe
from coarsefine.planning.recipe import choose_recipe, choose_schedule, is_usual_recipe
from coarsefine.runtime.clock import Clock
from coarsefine.tasks.pictures import previews
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator, last_small_patches
from coarsefine.training.events import Log
from coarsefine.training.stages import StageController, TimedPlan
from coarsefine.training.state import TrainingState


class Setup:
    """All ranks of the problem's group make it together. Call `replica.release` when done."""

    def __init__(
        self, model: nn.Module, problem: Problem, method: Method, stored: BatchSizes | None = None
    ) -> None:
        group = problem.group
        problem, evidence = decide_pretrained(model, problem)
        choices, reasons = group.run_on_leader(lambda: choose_recipe(model, problem))
        self._reasons = [evidence, *reasons]
        self._lr_is_given = not group.run_on_leader(lambda: is_usual_recipe(model, problem))
        config = replace(problem.config, **choices)
        problem = problem.with_config(config)
        self.problem, self._method = problem, method
        self.executor = _make_executor(model, problem, method)
        self.replica = self.executor.replica
        if stored is None:
            windows = group.run_on_leader(lambda: methods.counts_windows(method, problem))
            usual, reason = group.run_on_leader(lambda: usual_batch_size(problem, self.replica))
            self.batch_sizes = choose_batch_sizes(problem, windows, usual)
            if given_batch_size(problem) is None and not windows:
                self._reasons.append(f"Batches of {self.batch_sizes.whole}: {reason}.")
        else:
            self.batch_sizes = resumed_batch_sizes(problem, stored)
        self.evaluator = Evaluator(self.replica, problem, self.batch_sizes.whole)
        steps = config.budget.steps(problem.train.epoch_size, self.batch_sizes.step)
        restarts_top = isinstance(method, methods.MRT | methods.MRMF)
        plateau, reason = choose_schedule(self.replica.optimizer, restarts_top)
        if config.scheduler is None:
            self._reasons.append(reason)
        self.lr_schedule = LRSchedule(self.replica.optimizer, config.scheduler, steps, plateau)
        self._exchange_seconds = self.executor.time_exchange()

    def planner(self) -> Planner:
        planner = Planner(self.replica, self.problem, self.batch_sizes, self._exchange_seconds)
        planner.probe.reasons += self._reasons
        planner.probe.lr_is_given = self._lr_is_given
        return planner

    def start(self, log: Log, facts: dict[str, Any]) -> TrainingState:
        """Start the clock and make a plan. `facts` join the start event."""
        group, clock = self.problem.group, Clock(self.problem.device)
        # Timings differ between ranks, so one of them plans for all.
        schedule, settings = group.run_on_leader(lambda: self._plan(clock, log, facts))
        if not group.is_leader:
            self.replica.adopt(settings)
            self._accept(schedule.plan)
        return self._state(schedule, clock, log)

    def resume(self, log: Log, checkpoint: dict[str, Any]) -> TrainingState:
        """Take up the stored plan, since a new probe might time things differently."""
        schedule = TimedPlan.from_dict(checkpoint["course"])
        probe = self._accept(schedule.plan)
        state = self._state(schedule, Clock(self.problem.device), log)
        state.load_state_dict(checkpoint)
        log.emit(
            "resume",
            seconds=checkpoint["seconds"],
            step=state.controller.total_steps,
            ranks=self.problem.ranks,
            **_outline(schedule.plan, probe),
        )
        return state

    def _plan(
        self, clock: Clock, log: Log, facts: dict[str, Any]
    ) -> tuple[TimedPlan, ExecutionSettings]:
        planner = self.planner()
        schedule, probe = planner.schedule(self._method, clock), planner.probe
        with clock.phase("evaluation"):
            self.evaluator.check()
            pictures = previews(self.problem.train, [stage.level for stage in schedule.plan])
        log.emit(
            "start",
            **facts,
            **_outline(schedule.plan, probe),
            layout="channels-last" if self.replica.channels_last else "channels-first",
            half=self.replica.precision.name,
            probe=probe.findings(),
            previews=pictures,
            reasons=probe.reasons,
            warnings=probe.warnings,
        )
        for warning in probe.warnings:
            warn(warning)
        return schedule, self.replica.settings

    def _accept(self, plan: Plan) -> Probe:
        planner = self.planner()
        planner.accept(plan)
        self.evaluator.check()
        return planner.probe

    def _state(self, schedule: TimedPlan, clock: Clock, log: Log) -> TrainingState:
        problem = self.problem
        self.evaluator.level = next((stage.level for stage in schedule.plan if stage.scored), None)
        self.evaluator.last_patches = last_small_patches(problem, schedule.plan)
        controller = StageController(schedule, problem.config.budget, problem.train.epoch_size)
        return TrainingState(
            problem, self.executor, self.evaluator, self.lr_schedule, controller, clock, log
        )


def _make_executor(model: nn.Module, problem: Problem, method: Method) -> Executor:
    parts = model, problem.config, problem.objective, problem.example()
    if isinstance(method, methods.LayerParallel):
        return PipelineExecutor(Replica(*parts, is_pipelined=True), problem)
    if problem.group.size > 1:
        check_data_parallel(model, problem.device, problem.group)
        return DataParallel(Replica(*parts), problem.group)
    return SingleDevice(Replica(*parts))


def _outline(plan: Plan, probe: Probe) -> dict[str, Any]:
    """Return the plan, and how long a share of the budget takes in each stage, relatively."""
    costs = [1.0] * len(plan)
    if probe.budget.unit == "epochs":
        costs = [probe.cost(stage.level) for stage in plan]
    elif probe.budget.unit == "steps":
        costs = [stage.batch_size / probe.batch_size * probe.cost(stage.level) for stage in plan]
    return {"plan": [stage.to_dict() for stage in plan], "costs": costs}
