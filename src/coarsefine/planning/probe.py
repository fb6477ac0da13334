"""Finds the grids that a model accepts and what a step costs on each, changing nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from coarsefine.data.batch import Batch
from coarsefine.data.patch_size import shortened
from coarsefine.errors import CoarsefineError, check_choice, check_integer, describe, format_shape
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import (
    MULTIPLES,
    RULES,
    Grid,
    Level,
    Rule,
    coarsened,
    scaled,
    with_kept_axes,
)
from coarsefine.grids.spacing import at_level
from coarsefine.grids.windows import strides
from coarsefine.planning.balance import LayerProfile
from coarsefine.planning.batch_size import BatchSizes
from coarsefine.planning.freezing import Freezing
from coarsefine.planning.pace import Pace
from coarsefine.planning.pacing import measure_pace
from coarsefine.planning.step_timer import StepTimer
from coarsefine.planning.traits import Traits
from coarsefine.runtime.devices import is_out_of_memory, to_device
from coarsefine.surgery.norms import mixes_samples, tracking_norms
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem
from coarsefine.tasks.step import DetectionTask
from coarsefine.training.reviews import can_review

TRIAL_CELLS = (2**12, 2**10, 2**8, 2**14, 2**16)
"""Steps on maps are timed on the first window of these sizes that the model takes."""
SHORT_RUN_STEPS, SHORT_RUN_WORK = 60, 2e9
"""Runs with fewer steps, or that compute fewer values, are over in seconds. Timing their layout
would not repay it, and would let two runs with one seed round differently."""
LEAST_SCALE_CHANGE = 0.1
"""Outputs follow the grid if they change by this share, and by half as much as its edge does."""


class _ScaleError(Exception):
    """A step would work at a level, but would teach the model outputs of the wrong size."""


class Probe:
    """The measurements from which a method makes its plan.

    A user-supplied method may rely on `full`, `batch_size`, `budget`, `epoch_size`, `level`,
    `nearest`, `cost`, `rejected` and `reasons`. The rest serves the built-in methods.
    """

    def __init__(
        self, replica: Replica, problem: Problem, sizes: BatchSizes, exchange_seconds: float
    ) -> None:
        self._replica, self._problem, self._sizes = replica, problem, sizes
        self._stored = stored = problem.train.peek(problem.group.largest_shard(sizes.whole))
        self._work: dict[Level, float] = {}
        dims = len(stored.grid)
        target_grid = tuple(stored.targets.shape[-dims:]) if problem.task.spatial else None
        self.full = Level(stored.grid, target_grid)
        """The level of the data as it is."""
        self.batch_size, self.budget = sizes.step, problem.config.budget
        self.epoch_size = problem.train.epoch_size
        self.rejected: dict[Grid, str] = {}
        """For each grid or window that has failed, the error."""
        self._failed: set[tuple[Grid, bool]] = set()
        """The same, with whether it was a whole grid. A window of its size may yet work."""
        self.checks_scale = _has_values_as_targets(problem)
        """Whether to refuse the levels on which the model's outputs change their scale."""
        self.scale_fault: str | None = None
        """Why the model can have no such levels, once one has shown it."""
        self.reasons: list[str] = []
        """Why the plan is as it is."""
        self.warnings: list[str] = []
        """How the plan differs from what was asked."""

        self.counts_windows, self.accumulate = sizes.counts_windows, problem.config.accumulate
        self.whole_batch = sizes.whole * self.accumulate
        self.fixed_batches = problem.train.makes_own_batches
        self.data_ranks, self.all_ranks = problem.group.size, problem.ranks
        self.lr, self.exchange_seconds = replica.updater.peak_lr, exchange_seconds
        self.task, self.spacing, self.kept_axes = problem.task, problem.spacing, problem.kept_axes
        self.without_gradient = {n for n, p in replica.model.named_parameters() if p.requires_grad}
        """The parameters that no trial step has given a gradient."""
        self._cuts_freely = problem.train.reads_windows_alone and target_grid == stored.grid
        """Whether a window can be tried without a slow step on the whole of its grid."""
        self.can_review = can_review(problem)
        self.resolution = problem.config.resolution or "full"
        self.details: dict[str, Any] = {}
        """Further fields of the start event and of `plan --json`."""
        self.may_time = True
        """False where each rank plans for itself, and all must come to the same plan."""
        self.mixed_gain = 1.0
        """How many times as long a pass takes in full precision as the steps timed here."""
        self.timer = StepTimer(replica, problem, stored, sizes.step, self._work, exchange_seconds)
        self.traits = Traits(replica, problem, stored)
        self.freezing = Freezing(replica, problem, self.timer.trial_batch, sizes.step)

    def level(
        self, grid: Sequence[int], rule: Rule = "antialias", window: Sequence[int] | None = None
    ) -> Level | None:
        """Return the level on `grid`, or None if a training step fails there.

        It is None too if the model's outputs change their scale there, and the targets do not.
        `rule` says how its samples are made, and `window` is the size of their random crops.
        """
        check_choice("rule", rule, RULES)
        grid = self.allowed(_checked_grid("grid", grid, self.full.grid))
        if window is not None:
            window = self.allowed(_checked_grid("window", window, self._room(grid, window)))
        whole = self.full if grid == self.full.grid else self._known(grid, rule)
        if whole is None and window is not None and tuple(window) != grid and self._cuts_freely:
            whole = Level(grid, grid, rule)
        whole = whole or self._attempt(Level(grid), lambda: self._step_at(Level(grid, None, rule)))
        if whole is None or window is None or tuple(window) == grid:
            return whole
        level = replace(whole, window=tuple(window))
        if level in self._work:
            return level
        return self._attempt(level, lambda: self._step_at_window(level))

    def nearest(self, grid: Sequence[int], rule: Rule = "antialias") -> Level | None:
        """Return a coarse level that works, within a third of `grid` on each axis, or None."""
        near = _near(self.allowed(_checked_grid("grid", grid, self.full.grid)), self.full.grid)
        return next(filter(None, (self.level(one, rule) for one in near)), None)

    def allowed(self, edges: Sequence[int]) -> Grid:
        """Return a grid or a window with the axes of `keep_axes` at their full length."""
        return with_kept_axes(edges, self.full.grid, self.kept_axes)

    def cost(self, level: Level) -> float:
        """Return a step's cost at a level, as a share of one at full resolution.

        It is timed under a budget of seconds, and on an accelerator. Otherwise it is counted, so
        that the plan, and with it the result, is the same on every run.
        """
        if level not in self._work:
            raise CoarsefineError(f"cost needs a level from probe.level or nearest; got {level!r}.")
        if not self.times_costs:
            return self._work[level] / self._work[self.full]
        return self.timer.whole_step_seconds(level) / self.timer.whole_step_seconds(self.full)

    @property
    def times_costs(self) -> bool:
        if self.budget.timed or self._problem.device.type == "cpu":
            return self.budget.timed
        return self.may_time and not self.is_short(self.full)

    @cached_property
    def pace(self) -> Pace:
        """What steps cost, and how many the budget buys."""
        levels = self._typical_level(), self.cheapest
        return measure_pace(self.timer, self._problem, self._sizes, *levels, self.times_costs)

    def _typical_level(self) -> Level:
        return (self.counts_windows and self.trial_window) or self.full

    @cached_property
    def trial_window(self) -> Level | None:
        """A small window that the model takes, of samples with maps."""
        if not self.task.spatial:
            return None
        grid = self.full.grid
        for cells in TRIAL_CELLS:
            window = shortened(grid, cells, self.spacing, self.kept_axes)
            if window != grid and (level := self.nearest_window(self.full, window)):
                return level
        return None

    @cached_property
    def cheapest(self) -> Level:
        """A level with far fewer cells than is typical, or else that level itself."""
        usual = self._typical_level()
        for factor in (4, 2):
            if (shape := coarsened(usual.shape, factor, 8, kept=self.kept_axes)) == usual.shape:
                break
            level = self.nearest_window(self.full, shape) if usual.window else self.nearest(shape)
            if level is not None:
                return level
        return usual

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def output(self) -> Any:
        """What the model returns at full resolution, as tensors with no values."""
        return self._replica.head.output_at(self.full.grid)

    @property
    def pools_values(self) -> bool:
        """Whether some target is a quantity, and the model's head fits any grid."""
        return _has_values_as_targets(self._problem) and not self._replica.head.resized

    @property
    def has_noisy_norms(self) -> bool:
        """Whether the targets are quantities, and a batch norm could use running statistics."""
        if self._problem.objective.step or self.task.categorical:
            return False
        return any(map(mixes_samples, tracking_norms(self._replica.model)))

    @property
    def stride(self) -> float:
        """The input's edge divided by that of the smallest feature map of a convolution."""
        edge, used = max(self.full.grid), self._replica.head.convolutions_at(self.full.grid)
        return edge / min((one.output_edge for one in used if one.mixes_cells), default=edge)

    def why_not_coarse(self) -> str | None:
        """Return why the model cannot stay on a coarse grid, or None if it can."""
        head = self._replica.head
        # A two-stage detector flattens each region's features, which have one size on any grid.
        if head.resized if isinstance(self.task, DetectionTask) else head.keeps_positions:
            return (
                "it flattens its features, so the size of its head depends on the grid. Pool "
                "before the flatten"
            )
        return self._problem.must_stay_full

    def check_full(
        self, choose_settings: Callable[[Level], None] | None = None, on_whole_samples: bool = False
    ) -> None:
        """Try a step at full resolution.

        With `choose_settings`, call it with a level to time, and then try a whole batch. If that
        does not fit in memory, the replica is made to accumulate over smaller passes. A
        method that counts windows tries only a window, unless the step is `on_whole_samples`.
        """
        replica, samples = self._replica, len(self._stored)
        while True:
            try:
                self._try_full(choose_settings, self.counts_windows and not on_whole_samples)
                break
            except Exception as error:
                may_divide = not replica.is_pipelined and samples > len(self.timer.trial_batch)
                if choose_settings is not None and may_divide and _ran_out_of_memory(error):
                    samples = math.ceil(samples / 2)
                    replica.pass_cells = samples * math.prod(self.full.grid)
                elif not self._refined_after(error):
                    if isinstance(error, CoarsefineError):
                        raise
                    raise _failed_step(self._stored, error) from error
        if samples < len(self._stored):
            self.warnings.append(
                f"A pass on {len(self._stored)} samples runs out of memory, so at full resolution "
                f"the gradient is accumulated over passes of {samples}."
            )

    def _try_full(self, choose_settings: Callable[[Level], None] | None, on_window: bool) -> None:
        level = None
        if on_window or (choose_settings is not None and self.timer.is_slow):
            self._work[self.full] = self._replica.head.work + self._stored.inputs[0].numel()
        if on_window and (level := self.trial_window):
            # Whole samples may never be trained on, and a step on them can take seconds.
            return choose_settings(level) if choose_settings else None
        if choose_settings is not None and self.timer.is_slow:
            factor = self.timer.factor_to_time()
            level = self.nearest([max(1, edge // factor) for edge in self.full.grid], "mean")
        level = level or self._step_at(Level(self.full.grid))
        if choose_settings is not None:
            # Adam's moments will take as much memory, and so will the batch that comes next.
            moments = [torch.ones_like(p) for p in self._replica.trained for _ in range(2)]
            if (device := self._problem.device).type != "cpu":
                moments += [to_device(tensor, device) for tensor in self._stored.tensors]
            choose_settings(level)
            self.timer.run_whole_batch(self.full)
            moments.clear()
        return None

    def _refined_after(self, error: Exception) -> bool:
        """Give up autocast that nobody asked for, in case it is why a step fails."""
        precision = self._replica.precision
        if (
            precision.dtype is None
            or self._replica.tuning.mixed_precision
            or _ran_out_of_memory(error)
        ):
            return False
        self.reasons.append(f"No {precision.name}: a step in it fails with {describe(error)}.")
        precision.disable_autocast()
        return True

    def trial_at(self, level: Level) -> Batch:
        """Return a few samples as a step at `level` would get them."""
        return self._problem.prepare_at(self.timer.trial_batch, level)

    def nearest_window(self, whole: Level, window: Grid) -> Level | None:
        """Return a window of `whole` that works, within a third of `window` on each axis."""
        near = _near(self.allowed(window), self._room(whole.grid, window))
        levels = (self.level(whole.grid, whole.rule, one) for one in near)
        return next(filter(None, levels), None)

    def _room(self, grid: Grid, window: Sequence[int]) -> Grid:
        """Return the bound on a window's edges. One on a coarse grid may be larger than a patch."""
        if not self._cuts_freely or grid == self.full.grid:
            return grid
        return tuple(2 * max(pair) for pair in zip(grid, window, strict=True))

    def can_join(self, level: Level) -> bool:
        """Return whether `level` can add to the full-size model's gradient."""

        def step() -> Level:
            batch = self._problem.prepare_at(self.timer.trial_batch, level, training=True)
            with self._replica.trial_step():
                self._replica.gradient([Term(batch, level)])
            return level

        return self._attempt(level, step) is not None

    def work(self, level: Level) -> float:
        """Return the number of values that the model computes for one sample."""
        return self._work[level]

    def top(self, first: str | None) -> tuple[str, ...]:
        """Return the tensors from the layer `first` on, or from the first that is resized."""
        return self._replica.head.top(first)

    def profile(self, level: Level) -> LayerProfile:
        """Return where the model can be cut at `level`, and the time of the layers between."""
        stored = self._problem.train.peek(self.batch_size) if self.data_ranks > 1 else self._stored
        passes = self.timer.affordable_passes(level)
        return LayerProfile(self._replica, self._problem, level, stored, passes)

    def is_short(self, level: Level) -> bool:
        """Return whether the run is so short that it should be repeatable, not tuned by timing."""
        if (steps := self.budget.steps(self.epoch_size, self.batch_size)) is None:
            return False
        return (
            steps < SHORT_RUN_STEPS or steps * self.batch_size * self._work[level] < SHORT_RUN_WORK
        )

    def accepted(self) -> list[Level]:
        """Return the levels that have worked, full resolution first."""
        return list(self._work)

    def findings(self) -> list[dict[str, Any]]:
        """Return the field `probe` of the start event."""
        accepted = [
            {"grid": lv.shape, "step_seconds": self.timer.seconds.get(lv)} for lv in self._work
        ]
        return accepted + [{"grid": grid, "rejected": why} for grid, why in self.rejected.items()]

    def _known(self, grid: Grid, rule: Rule) -> Level | None:
        """Return the level if a step on its grid has worked. The rule does not affect that."""
        for level, work in self._work.items():
            if level.grid == grid and level.window is None:
                self._work[known := replace(level, rule=rule)] = work
                return known
        return None

    def _attempt(self, level: Level, step: Callable[[], Level]) -> Level | None:
        if (key := (level.shape, level.window is None)) not in self._failed:
            try:
                return step()
            except Exception as error:
                self._failed.add(key)
                is_scale = isinstance(error, _ScaleError)
                self.rejected[level.shape] = str(error) if is_scale else describe(error)
        return None

    def _step_at_window(self, level: Level) -> Level:
        if any(edge % stride for edge, stride in zip(level.shape, strides(level), strict=True)):
            raise ValueError(
                f"only multiples of {format_shape(strides(level))} cover whole target cells"
            )
        return self._step_at(level)

    def _step_at(self, level: Level) -> Level:
        """Try a step, and return `level` with its target grid, which only a window comes with."""
        replica, few = self._replica, self.timer.trial_batch
        batch = self._problem.prepare_at(few, level)
        example = batch.map_inputs(torch.Tensor.contiguous)
        with self._problem.objective.state_preserved(), at_level(self.full.grid, level):
            work = replica.precision.autocast(lambda: replica.head.survey(example))
        self._check_scale(level)
        with replica.trial_step(level):
            if level.window is None:
                level = replace(level, target_grid=self._target_grid(batch))
            term = Term(self._problem.prepare_at(few, level, training=True), level)
            self.timer.note_first_step(level, replica.time_gradient([term]))
            reached = (name for name, p in replica.model.named_parameters() if p.grad is not None)
            self.without_gradient.difference_update(reached)
        self._work[level] = work + batch.inputs[0].numel()
        return level

    def _check_scale(self, level: Level) -> None:
        """Refuse a level on which the outputs change their scale, since the targets do not."""
        if not self.checks_scale or level.shape == self.full.grid:
            return
        if self.scale_fault is None:
            edges = zip(level.shape, self.full.grid, strict=True)
            shrinkage = 1 - min(edge / full for edge, full in edges)
            if (change := self.traits.scale_change(level)) > max(LEAST_SCALE_CHANGE, shrinkage / 2):
                self.scale_fault = (
                    f"the model's outputs change by {change:.0%} from "
                    f"{format_shape(self.full.grid)} to {format_shape(level.shape)}, as positions "
                    "in cells and sums over cells do, while the targets stay the same. For coarse "
                    "levels, have the model give positions as shares of the edge and means over "
                    "cells, times a constant if need be"
                )
        if self.scale_fault is not None:
            raise _ScaleError(self.scale_fault)

    def _target_grid(self, batch: Batch) -> Grid | None:
        grid, full = batch.grid, self.full.target_grid
        if full is None or grid == self.full.grid:
            return full
        output = tuple(main_output(self._replica.head.output_at(grid)).shape[-len(grid) :])
        in_proportion = scaled(full, self.full.grid, grid)
        # The output of a stride may round either way. Any other difference is a cropped
        # border, and a target squeezed to match it would no longer line up.
        slack = [
            1 if _is_strided(*edges) else 0 for edges in zip(self.full.grid, full, strict=True)
        ]
        fits = len(output) == len(in_proportion) and all(
            abs(a - b) <= most for a, b, most in zip(output, in_proportion, slack, strict=True)
        )
        return output if fits or output == full else in_proportion


def _has_values_as_targets(problem: Problem) -> bool:
    """Return whether some target may be a quantity, which unlike a class has a scale."""
    if problem.objective.step or any(entry.has_coordinates for entry in problem.train.entries):
        return False  # Coordinates follow the level, and what a step compares is not known.
    if sum(entry.role == "target" for entry in problem.train.entries) > 1:
        return True
    return not (problem.task.categorical or problem.task.tied_to_cells)


def _is_strided(input_edge: int, output_edge: int) -> bool:
    stride = round(input_edge / output_edge)
    return stride > 1 and abs(output_edge - input_edge / stride) <= 1


def _checked_grid(name: str, edges: Any, largest: Grid) -> Grid:
    if isinstance(edges, Sequence) and len(edges) == len(largest):
        grid = tuple(check_integer(f"An edge of a {name}", edge) for edge in edges)
        if all(edge <= most for edge, most in zip(grid, largest, strict=True)):
            return grid
    raise CoarsefineError(
        f"A {name} must have an edge for each axis of {format_shape(largest)}, and none larger; "
        f"got {edges!r}."
    )


def _near(wanted: Grid, full: Grid) -> Iterator[Grid]:
    for multiple in MULTIPLES:
        for rounding in (round, math.floor, math.ceil):
            grid = tuple(
                edge if edge == top else min(top, multiple * rounding(edge / multiple))
                for edge, top in zip(wanted, full, strict=True)
            )
            if grid != full and all(abs(a - b) <= b / 3 for a, b in zip(grid, wanted, strict=True)):
                yield grid


def _ran_out_of_memory(error: BaseException) -> bool:
    return is_out_of_memory(error) or bool(error.__cause__ and is_out_of_memory(error.__cause__))


def _failed_step(batch: Batch, error: Exception) -> CoarsefineError:
    if is_out_of_memory(error):
        return CoarsefineError(
            f"A step on {len(batch)} samples of {format_shape(batch.inputs.shape[1:])} runs out of "
            f"memory: {describe(error)}. Lower batch_size or the samples' size, "
            "or for label maps and fields set a smaller patch."
        )
    if batch.form is not None:
        return CoarsefineError(
            f"step fails on a batch of shape {tuple(batch.inputs.shape)}: {describe(error)}. Check "
            "that it takes any number of samples, and that augment suits them."
        )
    return CoarsefineError(
        f"A training step fails on inputs of shape {tuple(batch.inputs.shape)} and targets of "
        f"shape {tuple(batch.targets.shape)}: {describe(error)}. Check that the model's output "
        "suits the loss and the targets, that augment takes (inputs, targets), and that "
        "batch_size suits the model and the memory."
    )
