"""One run from checked data to a trained model: probe and plan or resume, then the loop."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn

from coarsefine.config.budget import OFF_THE_CLOCK, Budget, Clock
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.executors.compiling import with_compiled_stages
from coarsefine.executors.data_parallel import DataParallel
from coarsefine.executors.pipeline.executor import Pipeline
from coarsefine.executors.replica import Manner, SingleDevice
from coarsefine.optim.schedule import Schedule
from coarsefine.plan import Plan, Stage
from coarsefine.planning.batch_size import check_batch_size, choose_batch_sizes
from coarsefine.planning.execution import choose_manner
from coarsefine.planning.forecast import forecast
from coarsefine.planning.probe import FORWARD_SHARE, Probe
from coarsefine.runs.checkpoints import Checkpoints, check_storable
from coarsefine.runtime.devices import synchronise
from coarsefine.runtime.process import peak_memory
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.norms import tracking_norms
from coarsefine.tasks.goal import Goal
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator
from coarsefine.training.events import Log
from coarsefine.training.handover import Handovers
from coarsefine.training.previews import previews
from coarsefine.training.stages import Course, Pace, Position
from coarsefine.training.trainer import Loop

CALIBRATION_SAMPLES, CALIBRATION_SHARE = 256, 0.02


class Training:
    def __init__(
        self,
        model: nn.Module,
        problem: Problem,
        budget: Budget,
        log: Log,
        windowed: bool = False,
        layered: bool = False,
    ) -> None:
        """A `windowed` method's batch size counts windows. A `layered` one cuts the model."""
        self.problem, self.budget, self.log = problem, budget, log
        self._windowed = windowed
        self.batch_size, self._whole_batch = choose_batch_sizes(problem, windowed)
        self.executor = _executor(model, problem, layered)
        self.executor.expect(self.batch_size)
        self.evaluator = Evaluator(self.executor, problem, self._whole_batch)
        self.peak_lr = max(float(group["lr"]) for group in self.executor.optimizer.param_groups)
        self.schedule = Schedule(
            self.executor.optimizer,
            problem.feed.recipe,
            budget.steps(problem.train.epoch_size, self.batch_size),
        )
        self.clock = Clock(lambda: synchronise(problem.feed.device))
        self._exchange_seconds = self.executor.time_exchange()
        self._goal: Goal | None = None

    def begin(
        self, planner: Callable[[Probe], Plan], checkpoints: Checkpoints | None, **facts: Any
    ) -> Loop:
        """Probe and plan. Nothing is trained or written yet. `facts` join the start event."""
        group = self.problem.group
        if checkpoints is not None:
            check_storable([self.schedule.state_dict(), self.executor.optimizer.state_dict()])
        self.clock.restore(0.0, {})
        # Timings differ between ranks, so one of them plans for all.
        course, manner = group.run_on_leader(lambda: self._plan(planner, facts))
        if not group.is_leader:
            self.executor.adopt(manner)
            self._accept(course.plan)
            self._check_evaluation()
        return self._loop(course, checkpoints, Position.at_start(course.plan))

    def try_plan(self, planner: Callable[[Probe], Plan]) -> tuple[Plan, Probe]:
        """The plan alone, with no step tuned."""
        probe = self._probe()
        probe.accept_full()
        return planner(probe), probe

    def forecast(self, planner: Callable[[Probe], Plan]) -> dict[str, Any]:
        """The plan that `begin` would make, with its reasons and what its stages should take."""
        self.clock.restore(0.0, {})
        course, probe = self._course(planner)
        return {
            "probing_seconds": course.first_second,
            "stages": forecast(course, probe, self.executor, self.problem),
            "reasons": probe.reasons,
            "warnings": probe.notes,
        }

    def resume(self, state: dict[str, Any], checkpoints: Checkpoints) -> Loop:
        """Take up the stored plan, since a new probe might time things differently."""
        plan = tuple(Stage.from_dict(stage) for stage in state["course"]["plan"])
        self.executor.accept(plan)
        probe = self._accept(plan)
        self._check_evaluation()
        position = Position.from_dict(state["position"])
        loop = self._loop(Course(**{**state["course"], "plan": plan}), checkpoints, position)
        loop.handovers.untrained, loop.aside = state["untrained"], state["aside"]
        self.executor.load_state_dict(state["executor"])
        self.schedule.load_state_dict(state["schedule"])
        self.clock.restore(state["seconds"], state["phases"])
        self.log.events = state["events"]
        self.log.emit(
            "resume",
            seconds=state["seconds"],
            step=position.steps + sum(stint.steps for stint in position.current),
            ranks=self.problem.ranks,
            **self._outline(plan, probe),
        )
        return loop

    def finish(self, loop: Loop) -> dict[str, Any]:
        """Run the loop, and sum up what it did."""
        recipe, device = self.problem.feed.recipe, self.problem.feed.device
        if device.type == "cuda" and recipe.tuning.resident and self.problem.group.size == 1:
            self.problem.train.move_to(device)
        metrics = loop.run()
        if not math.isfinite(metrics["loss"]):
            warn("The final loss is not finite. Lower lr, or look for extreme values in val.")
        seconds, phases = self.clock.agreed(self.problem.group), self.clock.phases
        position = loop.pace.position
        counted = {name: spent for name, spent in phases.items() if name not in OFF_THE_CLOCK}
        return {
            "metrics": metrics,
            "reached": self._goal and self._goal.is_met(metrics),
            "metrics_on": "train" if self.problem.val is None else "val",
            "seconds": seconds,
            "steps": position.steps,
            "epochs": position.seen / self.problem.train.epoch_size,
            "work_units": math.fsum(stint.work_units for stint in position.finished),
            "stages": [stint.record() for stint in position.finished],
            "phases": {**counted, "other": max(0.0, seconds - sum(counted.values()))},
            "off_the_clock": {name: phases[name] for name in OFF_THE_CLOCK},
            "half": self.executor.half_name,
            "peak_memory_gb": peak_memory() / 1e9,
        }

    def _plan(
        self, planner: Callable[[Probe], Plan], facts: dict[str, Any]
    ) -> tuple[Course, Manner]:
        course, probe = self._course(planner)
        with self.clock.phase("evaluation"):
            self._check_evaluation()
            pictures = previews(self.problem.train, [stage.level for stage in course.plan])
        self.log.emit(
            "start",
            **facts,
            budget=asdict(self.budget),
            **self._outline(course.plan, probe),
            layout="channels-last" if self.executor.channels_last else "channels-first",
            half=self.executor.half_name,
            probe=probe.findings(),
            previews=pictures,
            reasons=probe.reasons,
            warnings=probe.notes,
        )
        for note in probe.notes:
            warn(note)
        return course, self.executor.manner

    def _check_evaluation(self) -> None:
        names, stop_at = list(self.evaluator.check()), self.problem.feed.recipe.stop_at
        if stop_at is None:
            return
        if self.problem.val is None:
            raise CoarsefineError("stop_at needs val, since it is reached on held-out data.")
        self._goal = Goal.of(stop_at, names, self.problem.objective.metrics())

    def _course(self, planner: Callable[[Probe], Plan]) -> tuple[Course, Probe]:
        with self.clock.phase("probing"):
            probe = self._probe()
            settle = partial(choose_manner, self.executor, probe)
            probe.accept_full(None if self._windowed else partial(settle, probe.full))
            plan = planner(probe)
            if self._windowed:
                settle(max(plan, key=lambda stage: stage.share).level)
                probe.timer.stage_seconds(max(plan, key=lambda stage: math.prod(stage.level.shape)))
            asked = self.problem.feed.recipe.tuning.compile
            plan = with_compiled_stages(plan, probe, self.executor.model, asked)
        if self.budget.timed and self.clock.now() > 0.9 * self.budget.amount:
            probe.notes.append(
                "Probing took nearly the whole budget, so the model is hardly trained. "
                "Give it more seconds."
            )
        batches = min(32, max(4, CALIBRATION_SAMPLES // self._whole_batch))
        batches *= bool(tracking_norms(self.executor.model))
        first = last = self.clock.now()
        if self.budget.timed:
            share = FORWARD_SHARE * probe.mixed_gain
            forward = batches and share * probe.timer.step_seconds(probe.full)
            batches = batches and min(
                batches, max(2, int(CALIBRATION_SHARE * self.budget.amount / forward))
            )
            last = max(first + 1e-6, self.budget.amount - batches * forward)
        return Course(plan, batches, first, last), probe

    def _accept(self, plan: Plan) -> Probe:
        """Try the levels of a plan that was made elsewhere, which also sizes the head for them."""
        probe = self._probe()
        probe.accept_full()
        for stage in plan:
            check_batch_size(self.problem, stage.batch_size)
            for level in (stage.level, *stage.coarser):
                if probe.level(level.grid, level.rule, level.window) is None:
                    raise CoarsefineError(
                        f"Cannot go on: the run trains at {format_shape(level.shape)}, which now "
                        f"fails: {probe.rejected[level.shape]}. Use the model and loss that it had."
                    )
        return probe

    def _outline(self, plan: Plan, probe: Probe) -> dict[str, Any]:
        """The plan, and how long a share of the budget takes in each stage, relatively."""

        def cost(stage: Stage) -> float:
            samples = stage.batch_size / self.batch_size if self.budget.unit == "steps" else 1
            return 1.0 if self.budget.timed else samples * probe.cost(stage.level)

        costs = list(map(cost, plan))
        return {"plan": [asdict(stage) for stage in plan], "costs": costs}

    def _probe(self) -> Probe:
        reseed(self.problem.feed.recipe.seed, "probe")
        sizes = self.batch_size, self._whole_batch
        rest = self._windowed, self._exchange_seconds
        return Probe(self.executor, self.problem, self.budget, *sizes, self.peak_lr, *rest)

    def _loop(self, course: Course, checkpoints: Checkpoints | None, position: Position) -> Loop:
        self.evaluator.control = next((stage.level for stage in course.plan if stage.scored), None)
        pace = Pace(course, self.budget, self.problem.train.epoch_size, position)
        parts = self.executor, self.problem, self.evaluator, self.schedule, pace
        handovers = Handovers(self.executor, course.plan)
        return Loop(*parts, handovers, self.clock, self.log, checkpoints, self._goal)


def _executor(model: nn.Module, problem: Problem, layered: bool) -> SingleDevice:
    if layered:
        return Pipeline(model, problem)
    if problem.group.size > 1:
        return DataParallel(model, problem)
    return SingleDevice(model, problem.objective, problem.feed, problem.train.peek(2)[0])
