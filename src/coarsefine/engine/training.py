"""One run from checked data to a trained model: probe and plan or resume, then the loop."""

import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import nn

from coarsefine.data.seeds import reseed
from coarsefine.engine.budget import OFF_THE_CLOCK, Budget, Clock
from coarsefine.engine.checkpoints import Checkpoints, check_storable
from coarsefine.engine.evaluation import Evaluator
from coarsefine.engine.events import Log
from coarsefine.engine.executor import SingleDevice, synchronise
from coarsefine.engine.intake import Problem
from coarsefine.engine.loop import Course, Loop, Position
from coarsefine.engine.optimisation import Schedule
from coarsefine.engine.plan import Plan, Stage
from coarsefine.engine.previews import previews
from coarsefine.engine.probe import Probe
from coarsefine.errors import CoarsefineError, by, warn

CALIBRATION_SAMPLES, CALIBRATION_SHARE = 256, 0.02
FORWARD_SHARE = 0.4
"""About what a forward pass costs, as a share of a step."""


def choose_batch_size(problem: Problem) -> int:
    """As asked. Otherwise up to 32, and fewer where samples are large or every cell is a target."""
    train, asked = problem.train, problem.feed.recipe.batch_size
    if train.makes_own_batches and asked not in (None, train.loader_batch_size):
        raise CoarsefineError(
            f"batch_size is {asked}, but train is a DataLoader that makes its own batches of "
            f"{train.loader_batch_size}. Leave batch_size out, or pass the loader's dataset."
        )
    cells = math.prod(train.peek(1)[0].shape[2:])
    usual = min(32, max(2, 2**17 // cells) if problem.task.spatial else max(4, 2**19 // cells))
    return min(asked or train.loader_batch_size or usual, train.count)


class Training:
    def __init__(self, model: nn.Module, problem: Problem, budget: Budget, log: Log) -> None:
        self.problem, self.budget, self.log = problem, budget, log
        self.batch_size = choose_batch_size(problem)
        self.executor = SingleDevice(model, problem)
        self.evaluator = Evaluator(self.executor, problem, self.batch_size)
        self.peak_lr = max(float(group["lr"]) for group in self.executor.optimizer.param_groups)
        self.schedule = Schedule(
            self.executor.optimizer,
            problem.feed.recipe,
            budget.steps(problem.train.epoch_size, self.batch_size),
        )
        self.clock = Clock(lambda: synchronise(problem.feed.device))

    def begin(
        self, planner: Callable[[Probe], Plan], checkpoints: Checkpoints | None, **facts: Any
    ) -> Loop:
        """Probe and plan. Nothing is trained or written yet. `facts` join the start event."""
        if checkpoints is not None:
            check_storable([self.schedule.state_dict(), self.executor.optimizer.state_dict()])
        self.clock.restore(0.0, {})
        with self.clock.phase("probing"):
            probe = self._probe()
            probe.accept_full(timed=True)
            plan = planner(probe)
        if self.budget.timed and self.clock.now() > 0.9 * self.budget.amount:
            probe.notes.append(
                "Probing took nearly the whole budget, so the model is hardly trained. "
                "Give it more seconds."
            )
        with self.clock.phase("evaluation"):
            self.evaluator.check()
            pictures = previews(self.problem.train, [stage.level for stage in plan])
        self.log.emit(
            "start",
            **facts,
            budget=asdict(self.budget),
            **self._outline(plan, probe),
            layout="channels-last" if self.executor.channels_last else "channels-first",
            probe=probe.findings(),
            previews=pictures,
            warnings=probe.notes,
        )
        for note in probe.notes:
            warn(note)

        batches = min(32, max(4, CALIBRATION_SAMPLES // self.batch_size))
        first = last = self.clock.now()
        if self.budget.timed:
            forward = FORWARD_SHARE * probe.step_seconds(probe.full)
            batches = min(batches, max(2, int(CALIBRATION_SHARE * self.budget.amount / forward)))
            last = max(first + 1e-6, self.budget.amount - batches * forward)
        return self._loop(Course(plan, batches, first, last), checkpoints, Position())

    def resume(self, state: dict[str, Any], checkpoints: Checkpoints) -> Loop:
        """Take up the stored plan, since a new probe might time things differently."""
        plan = tuple(Stage.from_dict(stage) for stage in state["course"]["plan"])
        probe = self._probe()
        probe.accept_full()
        for stage in plan:
            if probe.level(stage.level.grid, stage.level.rule) is None:
                raise CoarsefineError(
                    f"Cannot resume: the run trains at {by(stage.level.grid)}, which now fails: "
                    f"{probe.rejected[stage.level.grid]}. Use the model and loss that it had."
                )
        self.evaluator.check()
        self.executor.load_state_dict(state["executor"])
        self.schedule.load_state_dict(state["schedule"])
        self.clock.restore(state["seconds"], state["phases"])
        position = Position(**state["position"])
        self.log.events = state["events"]
        self.log.emit(
            "resume", seconds=state["seconds"], step=position.steps, **self._outline(plan, probe)
        )
        return self._loop(Course(**{**state["course"], "plan": plan}), checkpoints, position)

    def finish(self, loop: Loop) -> dict[str, Any]:
        """Run the loop, and sum up what it did."""
        recipe, device = self.problem.feed.recipe, self.problem.feed.device
        if device.type == "cuda" and recipe.tuning.resident:
            self.problem.train.move_to(device)
        metrics = loop.run()
        if not math.isfinite(metrics["loss"]):
            warn("The final loss is not finite. Lower lr, or look for extreme values in val.")
        seconds, phases = self.clock.now(), self.clock.phases
        counted = {name: spent for name, spent in phases.items() if name not in OFF_THE_CLOCK}
        return {
            "metrics": metrics,
            "metrics_on": "train" if self.problem.val is None else "val",
            "seconds": seconds,
            "steps": loop.position.steps,
            "epochs": loop.position.seen / self.problem.train.epoch_size,
            "stages": loop.position.stages,
            "phases": {**counted, "other": max(0.0, seconds - sum(counted.values()))},
            "off_the_clock": {name: phases[name] for name in OFF_THE_CLOCK},
            "peak_memory_gb": _peak_memory() / 1e9,
        }

    def _outline(self, plan: Plan, probe: Probe) -> dict[str, Any]:
        """The plan, and how long a share of the budget takes in each stage, relatively."""
        costs = [1.0 if self.budget.timed else probe.cost(stage.level) for stage in plan]
        return {"plan": [asdict(stage) for stage in plan], "costs": costs}

    def _probe(self) -> Probe:
        reseed(self.problem.feed.recipe.seed, "probe")
        return Probe(self.executor, self.problem, self.budget, self.batch_size)

    def _loop(self, course: Course, checkpoints: Checkpoints | None, position: Position) -> Loop:
        parts = self.executor, self.problem, self.evaluator, self.schedule
        return Loop(*parts, self.budget, course, self.clock, self.log, checkpoints, position)


def _peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
