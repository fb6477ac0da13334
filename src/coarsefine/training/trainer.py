"""The one training loop. It carries out a plan, whichever method made it."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from coarsefine.config.budget import Clock
from coarsefine.estimators.multilevel import Multilevel
from coarsefine.estimators.one_level import Estimator, Numbered, OneLevel
from coarsefine.executors.compiling import compiled, try_compiling
from coarsefine.executors.replica import SingleDevice
from coarsefine.optim.schedule import Schedule
from coarsefine.runs.checkpoints import Checkpoints
from coarsefine.runtime import interrupts
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.seeds import reseed
from coarsefine.tasks.goal import Goal
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator
from coarsefine.training.events import Log
from coarsefine.training.fusion import Pair
from coarsefine.training.handover import Handovers, State
from coarsefine.training.monitor import Monitor
from coarsefine.training.reviews import Watch
from coarsefine.training.stages import Pace, Stint


@dataclass
class Loop:
    executor: SingleDevice
    problem: Problem
    evaluator: Evaluator
    schedule: Schedule
    pace: Pace
    handovers: Handovers
    clock: Clock
    log: Log
    checkpoints: Checkpoints | None
    goal: Goal | None
    aside: list[State] = field(default_factory=list)
    """The two models of a pair, until they are fused."""

    def __post_init__(self) -> None:
        parts = self.problem, self.evaluator, self.schedule, self.pace, self.clock, self.log
        path = self.checkpoints.path if self.checkpoints else None
        self._monitor = Monitor(*parts, path, self.executor.readings, self.goal)
        self._watch = Watch(self.executor, self.problem, self.pace, self.evaluator.batch_size)
        self._recipe = self.problem.feed.recipe
        self._next_checkpoint = math.inf

    def run(self) -> dict[str, float]:
        """Train to the end of the budget. Returns the metrics at full resolution."""
        pace, world = self.pace, self.problem.group
        self.save()
        while pace.position.stage < len(pace.plan):
            stints = pace.open(self.clock.agreed(world))
            if any(stint.steps or pace.goes_on(stint) for stint in stints):
                with self.clock.phase("handover"):
                    self.problem.train.cache_levels(
                        [pace.plan[stint.stage].level for stint in stints]
                    )
                    if len(stints) == 1 and not stints[0].steps:
                        self.handovers.enter(pace.plan[stints[0].stage])
                if len(stints) == 1:
                    self.train(stints[0], world, self._pause)
                else:
                    Pair(self).run()
            pace.close(self.clock.agreed(world))
        self._monitor.follow(None)
        self._pause()
        with self.clock.phase("handover"):
            self.executor.enter(self.evaluator.grid)
        with self.clock.phase("calibration"):
            self.evaluator.calibrate(pace.course.calibration_batches)
        with self.clock.phase("evaluation"):
            metrics, examples = self.evaluator.score(), self.evaluator.examples()
        self._monitor.emit("evaluation", metrics=metrics)
        if examples:
            self._monitor.emit("examples", examples=examples)
        return metrics

    def train(self, stint: Stint, group: ProcessGroup, pause: Callable[[], None]) -> None:
        """Take a stage's steps on the ranks of `group`. `pause` is called to write a checkpoint."""
        pace, monitor, stage = self.pace, self._monitor, self.pace.plan[stint.stage]
        self.executor.assign(group, stage.top if stage.handover == "branch" else None)
        self.executor.expect(stage.batch_size)
        monitor.follow(stint)
        stint.ranks = group.size * self.problem.pipeline_group.size
        stint.coupling = stage.split.coupling if stage.split else None
        if not stint.steps:
            self._announce(stint, group)
        with self.executor.running(stage, monitor.emit), self._compiled(stint):
            self._take_steps(stint, group, pause)
        monitor.read_losses(log=True)
        if stint.stage < len(pace.plan) - 1:
            stint.last_loss = self._loss_at(stint, group)
            monitor.after_stage(stint)
        stint.ended = stint.ended or "budget"

    def _compiled(self, stint: Stint) -> AbstractContextManager[None]:
        stage = self.pace.plan[stint.stage]
        if not stage.compiled or False in (stint.compiled, self._recipe.tuning.compile):
            return nullcontext()
        with self.clock.phase("compiling"):
            fast, text = try_compiling(self.executor, self.problem, stage, bool(stint.compiled))
        stint.compiled = fast is not None
        self._monitor.emit("decision", text=text)
        return compiled(self.executor, fast)

    def _estimator(self, stint: Stint, group: ProcessGroup) -> Estimator:
        stage, seen = self.pace.plan[stint.stage], self.pace.seen(stint)
        if stage.coarser:
            return Multilevel(self.executor, self.problem, self.pace, stint, self.clock, group)
        if stage.split is not None and stage.split.stores:
            return Numbered(self.problem, stage, seen)
        return OneLevel(self.problem, stage, seen, group)

    def _take_steps(self, stint: Stint, group: ProcessGroup, pause: Callable[[], None]) -> None:
        pace, monitor, estimator = self.pace, self._monitor, self._estimator(stint, group)
        last = self.clock.now()
        while pace.goes_on(stint):
            try:
                if found := estimator.measure(pace.steps(stint)):
                    stint.work_units += estimator.work_units
                    monitor.emit("allocation", **found)
                loss = self._step(estimator, stint, group)
            except Exception as error:
                if interrupts.received() and group.size == 1:
                    pause()  # The signal has also ended a loader's workers.
                error.add_note(f"This was step {pace.steps(stint) + 1}, in {monitor.where()}.")
                raise
            now = self.clock.agreed(group)
            pace.advance(stint, now)
            stint.seconds, last = stint.seconds + now - last, now
            monitor.after_step(stint, loss, now)
            if self._watch.is_due(stint):
                with self.clock.phase("reviews"):
                    monitor.emit("decision", **self._watch.review(stint))
            if (now >= self._next_checkpoint or self.clock.signalled) and not stint.ended:
                pause()

    def check_weights(self) -> None:
        self._monitor.read_losses()
        if not self.executor.weights_are_finite():
            raise self._monitor.diverged("A weight")

    def save(self) -> None:
        """All ranks call it together, and the first writes."""
        if (checkpoints := self.checkpoints) is None:
            return
        world, start = self.problem.group, self.clock.now()
        with self.clock.phase("checkpoints"):
            world.run_on_leader(lambda: checkpoints.save(self.state_dict()))
        # However large the model, at least 95% of the time is left to training.
        interval = self._recipe.checkpoint_seconds
        wait = interval and max(interval, 20 * (self.clock.now() - start))
        [self._next_checkpoint] = world.broadcast_numbers(start + wait)
        unfinished = self.pace.position.stage < len(self.pace.plan)
        if (number := max(world.all_gather(interrupts.received()))) and unfinished:
            raise interrupts.Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved in {checkpoints.path.parent}. "
                "To go on, run it again with resume=True, or --resume.",
                number,
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "course": asdict(self.pace.course),
            "position": asdict(self.pace.position),
            "executor": self.executor.state_dict(),
            "schedule": self.schedule.state_dict(),
            "untrained": self.handovers.untrained,
            "aside": self.aside,
            "seconds": self.clock.now(),
            "phases": dict(self.clock.phases),
            "events": self.log.events,
        }

    def _pause(self) -> None:
        self.check_weights()
        self.save()

    def _announce(self, stint: Stint, group: ProcessGroup) -> None:
        stage, earlier = self.pace.plan[stint.stage], self.pace.position.finished[-2:]
        where = {"grid": stint.grid, "window": stint.window, "coupling": stint.coupling}
        self._monitor.emit("stage", **where, model=stint.model, ranks=stint.ranks)
        if len(self.pace.plan) > 1:
            stint.first_loss = self._loss_at(stint, group)
        fused = bool(earlier) and earlier[-1].model == "dense" and not stage.is_dense
        moved = bool(earlier) and earlier[-1].grid != stint.grid and stage.handover != "fresh"
        if fused or moved:
            self._monitor.emit(
                "handover",
                rule="fusion" if fused else stage.handover,
                before=[other.last_loss for other in (earlier if fused else earlier[-1:])],
                after=stint.first_loss,
            )

    def _loss_at(self, stint: Stint, group: ProcessGroup) -> float:
        with self.clock.phase("evaluation"):
            return self.evaluator.training_loss(self.pace.plan[stint.stage].level, group)

    def _step(self, estimator: Estimator, stint: Stint, group: ProcessGroup) -> Tensor | None:
        train, executor, phases = self.problem.train, self.executor, self.clock.phases
        start, steps = time.perf_counter(), self.pace.steps(stint)
        resampled, exchanged = train.resampling_seconds, executor.exchange_seconds
        reseed(self._recipe.seed, "step", steps, group.rank)
        terms = estimator.draw(steps)
        rate = self.pace.plan[stint.stage].rate
        self.schedule.before_step(steps, self.pace.scheduled(stint, 0.5), rate)
        drawn = time.perf_counter()
        loss = executor.step(terms)
        exchange = executor.exchange_seconds - exchanged
        computing = time.perf_counter() - drawn - exchange
        resampling = train.resampling_seconds - resampled
        phases["model"] += computing
        phases["resampling"] += resampling
        phases["batches"] += drawn - start - resampling
        if stint.ranks > 1:
            phases["exchange"] += exchange
        stint.work_units += estimator.work_units
        stint.model_seconds += computing
        stint.resampling_seconds += resampling
        stint.exchange_seconds += exchange
        return loss
