"""Finds the grids that a model accepts and what a step costs on each, changing nothing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from coarsefine.config.budget import Budget
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.estimators.one_level import Term
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Grid, Level, Rule, scaled
from coarsefine.grids.windows import strides
from coarsefine.planning.balance import Profile
from coarsefine.planning.step_timer import Timer
from coarsefine.planning.traits import Traits
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem
from coarsefine.training.reviews import can_review

# Networks with skip connections want edges that halve evenly several times.
MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
RETIMINGS = 2
FORWARD_SHARE = 0.4
"""About what a forward pass costs, as a share of a step."""
LAYOUT_WORK = 2e9
"""Runs that compute fewer values are over in seconds. Timing their layout would not repay it, and
would let two runs with one seed round differently."""


def _near(wanted: Grid, full: Grid) -> Iterator[Grid]:
    for multiple in MULTIPLES:
        for rounding in (round, math.floor, math.ceil):
            grid = tuple(
                edge if edge == top else min(top, multiple * rounding(edge / multiple))
                for edge, top in zip(wanted, full, strict=True)
            )
            if grid != full and all(abs(a - b) <= b / 3 for a, b in zip(grid, wanted, strict=True)):
                yield grid


class Probe:
    """What a method asks when it makes its plan."""

    def __init__(
        self,
        executor: SingleDevice,
        problem: Problem,
        budget: Budget,
        batch_size: int,
        whole_batch: int,
        lr: float,
        windowed: bool,
        exchange_seconds: float,
    ) -> None:
        """Levels are timed on one pass of `whole_batch` samples, or of a batch's windows."""
        recipe = problem.feed.recipe
        self.windowed, self.exchange_seconds = windowed, exchange_seconds
        self.passes, self.whole_batch = recipe.accumulate, whole_batch * recipe.accumulate
        self.batch_is_given = bool(recipe.batch_size or problem.train.loader_batch_size)
        self.can_review = can_review(problem)
        self.budget, self.batch_size, self.lr = budget, batch_size, lr
        self.ranks, self.corruption = problem.group.size, problem.feed.recipe.corruption
        self.all_ranks, self.epoch_size = problem.ranks, problem.train.epoch_size
        self.fixed_batches = problem.train.makes_own_batches
        self.rejected: dict[Grid, str] = {}
        self.notes: list[str] = []
        """Warnings for the user, about how the plan differs from what was asked."""
        self.reasons: list[str] = []
        """Why the plan is as it is."""
        self.mixed_gain = 1.0
        """How many times as long a pass takes in full precision as the steps timed here."""
        self._executor, self._problem = executor, problem
        self._stored = problem.train.peek(-(-whole_batch // self.ranks))
        self.traits = Traits(executor, problem, self._stored)
        self._work: dict[Level, float] = {}
        self.timer = Timer(executor, problem, budget, self._stored, batch_size, self._work)
        inputs, targets = self._stored
        dims = inputs.ndim - 2
        self.full = Level(
            tuple(inputs.shape[2:]), tuple(targets.shape[-dims:]) if problem.task.spatial else None
        )

    def accept_full(self, settle: Callable[[], None] | None = None) -> None:
        """Try a step at full resolution. With `settle`, call that and then try a whole batch."""
        try:
            self._accept(self.full.grid, self.full.rule)
            if settle is not None:
                # Adam's moments will take as much memory, and do not exist yet.
                moments = [torch.ones_like(p) for p in self._executor.trained for _ in range(2)]
                settle()
                self.timer.run_whole_batch(self.full)
                moments.clear()
        except CoarsefineError:
            raise
        except Exception as error:
            inputs, targets = self._stored
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
                raise CoarsefineError(
                    f"A step on {len(inputs)} samples of {format_shape(inputs.shape[1:])} runs out "
                    f"of memory: {describe(error)}. Lower batch_size, and raise accumulate to make "
                    "up for it."
                ) from error
            raise CoarsefineError(
                f"A training step fails on inputs of shape {tuple(inputs.shape)} and targets of "
                f"shape {tuple(targets.shape)}: {describe(error)}. Check that the model's output "
                "suits the loss and the targets, that augment takes (inputs, targets), and that "
                "batch_size suits the model and the memory."
            ) from error

    def level(
        self, grid: Grid, rule: Rule = "antialias", window: Grid | None = None
    ) -> Level | None:
        """The level on `grid`, or None if training there fails. `rejected` then says why."""
        whole = (
            self.full
            if grid == self.full.grid
            else self._tried(grid, partial(self._accept, grid, rule))
        )
        if whole is None or window in (None, grid):
            return whole
        level = replace(whole, window=window)
        return self._tried(level.shape, partial(self._accept_window, level))

    def nearest(self, wanted: Grid, rule: Rule = "antialias") -> Level | None:
        """A coarse level that the model accepts, within about a third of `wanted` on each axis."""
        return next(
            filter(None, (self.level(g, rule) for g in _near(wanted, self.full.grid))), None
        )

    def nearest_window(self, whole: Level, wanted: Grid) -> Level | None:
        """Likewise, a window of `whole`."""
        levels = (self.level(whole.grid, whole.rule, w) for w in _near(wanted, whole.grid))
        return next(filter(None, levels), None)

    def joins(self, level: Level) -> bool:
        """Whether `level` can add to the full-size model's gradient. `rejected` says why not."""

        def attempt() -> Level:
            with state_preserved(self._executor.model):
                self._executor.gradient(
                    [Term(*self._problem.batch_at(self.timer.few, level, True), level)]
                )
            return level

        return self._tried(level.shape, attempt) is not None

    def cost(self, level: Level) -> float:
        """A step's cost, as a share of one at full resolution.

        It is timed under a budget of seconds. Otherwise it is counted, so that the plan, and with
        it the result, is the same on every run.
        """
        if not self.budget.timed:
            return self._work[level] / self._work[self.full]
        return self.pass_seconds(level) / self.pass_seconds(self.full)

    def pass_seconds(self, level: Level) -> float:
        """With its part of a step's exchange between ranks."""
        return self.timer.step_seconds(level) + self.exchange_seconds / self.passes

    def work(self, level: Level) -> float:
        """The number of values that the model computes for one sample."""
        return self._work[level]

    def is_cheaper(self, level: Level, other: Level, ratio: float) -> bool:
        """Whether a step at `level` costs less than `ratio` of one at `other`."""
        if self.cost(level) < ratio * self.cost(other):
            return True
        # A busy moment on the machine must not cost a level, so time the two again side by side.
        retries, exchange = (
            RETIMINGS if self.budget.timed else 0,
            self.exchange_seconds / self.passes,
        )
        return any(
            self.timer.time(level, 1) + exchange < ratio * (self.timer.time(other, 1) + exchange)
            for _ in range(retries)
        )

    def top(self, first: str | None) -> tuple[str, ...]:
        """The tensors from the layer `first` on. By default, from the first that a grid resizes."""
        return self._executor.head.top(first)

    def profile(self, level: Level) -> Profile:
        """Where the model can be cut at `level`, and the time of the layers between."""
        stored = self._problem.train.peek(self.batch_size) if self.ranks > 1 else self._stored
        return Profile(self._executor, self._problem, level, stored, self.timer.affordable(level))

    def is_short(self, level: Level) -> bool:
        """Whether the run is so short that it should be repeatable rather than tuned by timing."""
        steps = self.budget.steps(self._problem.train.epoch_size, self.batch_size)
        if steps is None:
            return False
        return steps < 60 or steps * self.batch_size * self._work[level] < LAYOUT_WORK

    def accepted(self) -> list[Level]:
        return list(self._work)

    def findings(self) -> list[dict[str, Any]]:
        accepted = [
            {"grid": lv.shape, "step_seconds": self.timer.seconds.get(lv)} for lv in self._work
        ]
        return accepted + [{"grid": grid, "rejected": why} for grid, why in self.rejected.items()]

    def _tried(self, shape: Grid, accept: Callable[[], Level]) -> Level | None:
        if shape not in self.rejected:
            try:
                return accept()
            except Exception as error:
                self.rejected[shape] = describe(error)
        return None

    def _accept(self, grid: Grid, rule: Rule) -> Level:
        if known := [
            lv for lv in self._work if (lv.grid, lv.rule, lv.window) == (grid, rule, None)
        ]:
            return known[0]
        return self._step_at(Level(grid, None, rule))

    def _accept_window(self, level: Level) -> Level:
        if any(edge % stride for edge, stride in zip(level.shape, strides(level), strict=True)):
            raise ValueError(
                f"only multiples of {format_shape(strides(level))} cover whole target cells"
            )
        return self._step_at(level)

    def _step_at(self, level: Level) -> Level:
        """Returns `level` with its target grid, which only a window comes with."""
        executor, few = self._executor, self.timer.few
        inputs, _ = self._problem.batch_at(few, level, augment=False)
        work = executor.head.survey(inputs.contiguous()) + inputs[0].numel()
        with state_preserved(executor.model), executor.head.resized_to(level.shape):
            if level.window is None:
                level = replace(level, target_grid=self._target_grid(inputs))
            term = Term(*self._problem.batch_at(few, level, augment=True), level)
            self.timer.note_first_step(level, executor.time_gradient([term]))
        self._work[level] = work
        return level

    def _target_grid(self, inputs: torch.Tensor) -> Grid | None:
        grid, full = tuple(inputs.shape[2:]), self.full.target_grid
        if full is None or grid == self.full.grid:
            return full
        with torch.no_grad():
            output = tuple(main_output(self._executor.forward(inputs)).shape[-len(grid) :])
        due = scaled(full, self.full.grid, grid)
        # The output of a stride may round either way. Any other difference is a cropped
        # border, and a target squeezed to match it would no longer line up.
        strides = [round(edge / out) for out, edge in zip(full, self.full.grid, strict=True)]
        slack = [
            int(stride > 1 and abs(out - edge / stride) <= 1)
            for out, edge, stride in zip(full, self.full.grid, strides, strict=True)
        ]
        fits = len(output) == len(due) and all(
            abs(a - b) <= most for a, b, most in zip(output, due, slack, strict=True)
        )
        return output if fits or output == full else due
