"""Builds a run's executor, evaluator and planner, and from them its first or its stored state."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from coarsefine import methods, models
from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, warn
from coarsefine.executors.base import Executor
from coarsefine.executors.data_parallel import DataParallel, check_data_parallel
from coarsefine.executors.pipeline.executor import PipelineExecutor
from coarsefine.executors.replica import ExecutionSettings, Replica
from coarsefine.executors.single_device import SingleDevice
from coarsefine.optim.schedule import LRSchedule
from coarsefine.planning.batch_size import (
    BatchSizes,
    choose_batch_sizes,
    given_batch_size,
    resumed_batch_sizes,
    usual_batch_size,
)
from coarsefine.planning.execution import adopt_settings, check_stored_layout
from coarsefine.planning.planner import Planner
from coarsefine.planning.pretraining import decide_pretrained
from coarsefine.planning.probe import Probe
from coarsefine.planning.recipe import choose_recipe, choose_schedule
from coarsefine.plans import Method, Plan
from coarsefine.runtime.clock import Clock
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.surgery.coarse_model import CoarseModel
from coarsefine.tasks.pictures import previews
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator
from coarsefine.training.events import Log
from coarsefine.training.resolution import required_multiple, resolution_of, with_refiner
from coarsefine.training.stages import StageController, TimedPlan
from coarsefine.training.state import Learner, TrainingState


class Setup:
    """All ranks of the problem's group make it together. Call `replica.release` when done."""

    def __init__(
        self, model: nn.Module, problem: Problem, method: Method, stored: BatchSizes | None = None
    ) -> None:
        group = problem.group
        asked = problem.config.resolution
        self._resolution = methods.resolution_for(method, asked, models.is_built_in(model))
        problem, evidence = decide_pretrained(model, problem)
        choices, reasons = group.run_on_leader(lambda: choose_recipe(model, problem))
        self._reasons = [evidence, *reasons]
        config = replace(problem.config, **choices)
        problem = problem.with_config(config)
        self.problem, self._method = problem, method
        self.executor = _make_executor(model, problem, method)
        self.replica = self.executor.replica
        if stored is None:
            windows = group.run_on_leader(
                lambda: methods.counts_windows(method, problem, self._resolution)
            )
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
        self._reasons += _reasons_from_data(problem)
        self._exchange_seconds = self.executor.time_exchange()

    def planner(self) -> Planner:
        planner = Planner(self.replica, self.problem, self.batch_sizes, self._exchange_seconds)
        planner.probe.reasons += self._reasons
        planner.probe.resolution = self._resolution
        return planner

    def start(self, log: Log, facts: dict[str, Any]) -> TrainingState:
        """Start the clock and make a plan. `facts` join the start event."""
        group, clock = self.problem.group, Clock(self.problem.device)
        # Timings differ between ranks, so one of them plans for all.
        schedule, settings = group.run_on_leader(lambda: self._plan(clock, log, facts))
        if not group.is_leader:
            self.replica.adopt(settings)
            self._accept(schedule)
        return self._state(clock, log)

    def resume(self, log: Log, checkpoint: dict[str, Any]) -> TrainingState:
        """Take up the stored plan, since a new probe might time things differently."""
        schedule = TimedPlan.from_dict(checkpoint["course"])
        probe = self._accept(schedule)
        state = self._state(Clock(self.problem.device), log)
        state.load_state_dict(checkpoint)
        check_stored_layout(self.replica, probe, schedule.plan.final.level)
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
            self._follow(schedule)
            pictures = previews(self.problem.train, [stage.level for stage in schedule.plan])
        log.emit(
            "start",
            **facts,
            **_outline(schedule.plan, probe),
            layout="channels-last" if self.replica.channels_last else "channels-first",
            half=self.replica.precision.name,
            probe=probe.findings(),
            **probe.details,
            previews=pictures,
            reasons=probe.reasons,
            warnings=probe.warnings,
        )
        for warning in probe.warnings:
            warn(warning)
        return schedule, self.replica.settings

    def _accept(self, schedule: TimedPlan) -> Probe:
        planner = self.planner()
        planner.accept(schedule.plan)
        self._follow(schedule)
        return planner.probe

    def _follow(self, schedule: TimedPlan) -> None:
        """Make what the user will get back from this plan, and check that it can be scored."""
        problem, plan = self.problem, schedule.plan
        self._controller = StageController(
            schedule, problem.config.budget, problem.train.epoch_size
        )
        self._coarse_model: CoarseModel | None = None
        if plan.final.scored:
            multiple = required_multiple(self.replica, problem, plan.final.level)
            resolution = replace(resolution_of(problem, plan.final), multiple=multiple)
            if (last := plan.intended[-1]).refines:
                outputs = self.replica.head.output_at(problem.grid).shape[1]
                resolution = with_refiner(resolution, problem, last.level, outputs)
            with generators_preserved():
                reseed(problem.config.seed, "refiner")
                self._coarse_model = models.coarse_model(self.replica.model, resolution)
        self.evaluator.follow(self._controller, self._coarse_model)
        self.evaluator.check()

    def _state(self, clock: Clock, log: Log) -> TrainingState:
        parts = self.problem, self.executor, self.evaluator, self.lr_schedule, self._controller
        with clock.phase("handover"):
            return TrainingState(*parts, clock, log, self._refiner())

    def _refiner(self) -> Learner | None:
        """A refiner is the library's own network, so it has the usual optimizer and schedule."""
        if self._coarse_model is None or (refiner := self._coarse_model.refiner) is None:
            return None
        problem, stage = self.problem, self._controller.plan.intended[-1]
        channels = problem.train.peek(1).inputs.shape[1] + len(refiner.get_buffer("scales"))
        inputs = torch.zeros(2, channels, *stage.level.shape, dtype=problem.preprocessor.dtype)
        recipe = Recipe(optimizer="muon", tuning=problem.config.tuning)
        example = Batch.of_inputs(inputs.to(problem.device))
        replica = Replica(refiner, recipe, problem.objective, example)
        adopt_settings(replica, self.replica.settings)
        plateau, _ = choose_schedule(replica.optimizer, restarts_top=False)
        schedule = LRSchedule(replica.optimizer, None, None, plateau)
        if problem.group.size > 1:
            return Learner(DataParallel(replica, problem.group), schedule)
        return Learner(SingleDevice(replica), schedule)


def _reasons_from_data(problem: Problem) -> list[str]:
    reasons = []
    if noisy := [entry.name for entry in problem.train.entries if entry.kind == "noise"]:
        reasons.append(
            f"There is noise in {', '.join(noisy)}. Coarse levels pick cells there instead of "
            "averaging, which keeps its variance."
        )
    if count := sum(parameter.numel() for parameter in problem.objective.parameters):
        reasons.append(
            f"The loss depends on {count:,} parameters outside the model. They learn too."
        )
    return reasons


def _make_executor(model: nn.Module, problem: Problem, method: Method) -> Executor:
    parts = model, problem.config, problem.objective, problem.example()
    outside = problem.objective.stored_tensors
    if isinstance(method, methods.LayerParallel):
        if problem.objective.step is not None or outside:
            raise CoarsefineError(
                "layer-parallel cuts the model into stages, so it takes neither a step nor a loss "
                "with parameters. Give a loss whose parameters are frozen, or use another method."
            )
        return PipelineExecutor(Replica(*parts, is_pipelined=True), problem)
    if problem.group.size > 1:
        check_data_parallel(problem.device, problem.group)
        return DataParallel(Replica(*parts, outside=outside), problem.group)
    return SingleDevice(Replica(*parts, outside=outside))


def _outline(plan: Plan, probe: Probe) -> dict[str, Any]:
    """Return the plan, and how long a share of the budget takes in each stage, relatively."""
    costs = [1.0] * len(plan)
    for index, stage in enumerate(() if probe.budget.timed else plan):
        share = (
            stage.level.work_units(probe.full.grid) if stage.refines else probe.cost(stage.level)
        )
        samples = stage.batch_size / probe.batch_size if probe.budget.unit == "steps" else 1
        costs[index] = samples * share
    return {"plan": [stage.to_dict() for stage in plan], "costs": costs}
