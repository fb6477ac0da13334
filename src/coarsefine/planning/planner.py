"""The planner: it probes the model, asks a method for its plan, and checks that plan."""

import math
from dataclasses import replace

from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.executors.replica import FORWARD_SHARE, Replica
from coarsefine.grids.level import Level
from coarsefine.planning.batch_size import BatchSizes, check_batch_size
from coarsefine.planning.execution import check_settings, choose_compiled_stages, choose_settings
from coarsefine.planning.probe import Probe
from coarsefine.plans import Method, Plan, Stage
from coarsefine.runtime.clock import Clock
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.norms import tracking_norms
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import (
    CALIBRATION_SAMPLES,
    MOST_CALIBRATION_BATCHES,
    calibrates_on_own_level,
)
from coarsefine.training.stages import TimedPlan

CALIBRATION_SHARE = 0.02
"""Of a budget of time, what the last calibration of batch norm may take."""
RESIZES, LEAST_WORK = 0.8, 1e5
"""A model resizes its inputs if a small level takes this share of its work, unless that is tiny."""


class Planner:
    """Makes or takes up one plan. It changes no weight, and `probe` keeps what it measured."""

    def __init__(
        self, replica: Replica, problem: Problem, sizes: BatchSizes, exchange_seconds: float = 0.0
    ) -> None:
        self._replica, self._problem, self._sizes = replica, problem, sizes
        replica.set_step(sizes.step, problem.group.size)
        reseed(problem.config.seed, "probe")
        self.probe = Probe(replica, problem, sizes, exchange_seconds)

    def plan(self, method: Method) -> Plan:
        """Return a method's plan, for a loop that is not ours to tune."""
        self.probe.check_full()
        return self._checked_plan(method)

    def schedule(self, method: Method, clock: Clock) -> TimedPlan:
        """Return a method's plan with its times, and choose the layout, precision and compiling."""
        probe, replica, budget = self.probe, self._replica, self.probe.budget
        with clock.phase("probing"):
            probe.check_full(lambda level: choose_settings(replica, probe, level))
            plan = self._checked_plan(method)
            self._try_larger_steps(plan)
            check_settings(replica, probe, plan)
            plan = choose_compiled_stages(replica, probe, plan)
        if budget.timed and clock.read() > 0.9 * budget.amount:
            probe.warnings.append(
                "Probing took nearly the whole budget, so the model is hardly trained. "
                "Give it more seconds."
            )
        self._warn_of_uncached_levels(plan)
        self._warn_of_idle_parameters()
        first = clock.read()
        batches, seconds = self._calibration(plan)
        last = max(first + 1e-6, budget.amount - seconds) if budget.timed else first
        return TimedPlan(plan, batches, first, last)

    def accept(self, plan: Plan) -> None:
        """Try a plan that another rank or an earlier attempt made, and learn the head's sizes."""
        ranks = self._problem.pipeline_group.size
        for pipeline in filter(None, (stage.pipeline for stage in plan)):
            if ranks not in (1, pipeline.size):
                raise CoarsefineError(
                    f"The model is cut into {pipeline.size} stages, and there are {ranks} "
                    f"ranks. Start a multiple of {pipeline.size}, or one that runs them in turn."
                )
        self.probe.checks_scale = False  # The levels have been chosen, and only have to run.
        self.probe.check_full()
        for stage in plan:
            self._checked_stage(stage, "Use the model and loss that the run had.")
        check_settings(self._replica, self.probe, plan)

    def _checked_plan(self, method: Method) -> Plan:
        remedy = "Take each level from probe.nearest, which finds a grid that works."
        plan = Plan(self._checked_stage(stage, remedy) for stage in Plan(method.plan(self.probe)))
        self._warn_of_resizing()
        return plan

    def _warn_of_resizing(self) -> None:
        probe = self.probe
        for level in (one for one in probe.accepted() if one.work_units(probe.full.grid) < 0.3):
            if probe.work(level) > RESIZES * probe.work(probe.full) > LEAST_WORK:
                probe.warnings.append(
                    f"The model computes nearly as much at {format_shape(level.shape)} as at full "
                    "resolution, so it seems to resize its inputs. For coarse levels to save "
                    "time, turn that off, and give it samples of the size that it should see."
                )
                return

    def _warn_of_idle_parameters(self) -> None:
        idle = self.probe.without_gradient
        names = [name for name, _ in self._replica.model.named_parameters() if name in idle]
        if layers := list(dict.fromkeys(name.rpartition(".")[0] or name for name in names)):
            more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
            self.probe.warnings.append(
                f"The loss gives no gradient to {', '.join(layers[:3])}{more}, which will not "
                "learn. For an auxiliary head, give a loss or a step that uses its output. To "
                "leave it as it is, call requires_grad_(False) on it."
            )

    def _checked_stage(self, stage: Stage, remedy: str) -> Stage:
        """Return the stage with its levels as the probe has tried them."""

        def tried(level: Level) -> Level:
            if found := self.probe.level(level.grid, level.rule, level.window):
                return found
            if fault := self.probe.scale_fault:
                raise CoarsefineError(
                    f"The plan trains at {format_shape(level.shape)}, but {fault}."
                )
            rejected = self.probe.rejected
            why = rejected.get(tuple(level.grid)) or rejected[tuple(level.shape)]
            raise CoarsefineError(
                f"The plan trains at {format_shape(level.shape)}, where a step fails: {why}. "
                f"{remedy}"
            )

        if stage.refines:  # The model does not run there.
            window = stage.level.window and self.probe.allowed(stage.level.window)
            return replace(stage, level=replace(stage.level, window=window))
        check_batch_size(self._problem, stage.batch_size)
        return replace(stage, level=tried(stage.level), coarser=tuple(map(tried, stage.coarser)))

    def _try_larger_steps(self, plan: Plan) -> None:
        """Take each step that has more input cells than the one that has been tried."""
        probe = self.probe
        tried = (self._sizes.counts_windows and probe.trial_window) or probe.full
        if tried != probe.full and any(stage.level == probe.full for stage in plan):
            probe.check_full(lambda level: None, on_whole_samples=True)
            tried = probe.full
        for stage in plan.intended:
            if (
                not stage.refines
                and stage.batch_size * stage.level.work_units(tried.shape) > self._sizes.step
            ):
                probe.timer.stage_seconds(stage)

    def _warn_of_uncached_levels(self, plan: Plan) -> None:
        train = self._problem.train
        for level in dict.fromkeys(stage.level.whole for stage in plan.intended):
            if train.lacks_room_for(level):
                self.probe.warnings.append(
                    f"The level {format_shape(level.grid)} takes "
                    f"{train.bytes_at(level) / 1e9:,.1f} GB, which fits neither in memory nor on "
                    "the cache's disk, so it is made on the fly. To keep it, point "
                    "COARSEFINE_CACHE at a disk with room."
                )

    def _calibration(self, plan: Plan) -> tuple[int, float]:
        """Return how many batches calibrate batch norm and, if time counts, their seconds."""
        probe = self.probe
        if not tracking_norms(self._replica.model):
            return 0, 0.0
        stage = plan.final
        on_own_level = calibrates_on_own_level(self._problem, stage)
        size = stage.batch_size // probe.accumulate if on_own_level else self._sizes.whole
        batches = min(MOST_CALIBRATION_BATCHES, max(4, CALIBRATION_SAMPLES // size))
        if not probe.budget.timed:
            return batches, 0.0
        if on_own_level:
            step = probe.pace.each * size * math.prod(stage.level.shape)
        else:
            step = probe.timer.step_seconds(probe.full)
        forward = FORWARD_SHARE * probe.mixed_gain * step
        batches = min(batches, max(2, int(CALIBRATION_SHARE * probe.budget.amount / forward)))
        return batches, batches * forward
