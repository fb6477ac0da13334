"""Times a step at each level, as briefly as the budget asks, and leaves the model as it is."""

import math

import torch

from coarsefine.config.budget import Budget
from coarsefine.data.samples import Batch
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.estimators.one_level import Term
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Level
from coarsefine.plan import Stage
from coarsefine.planning.batch_size import check_batch_size
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.problem import Problem

TIMING_SHARE = 0.002
"""A step is timed again, up to three passes, until it has taken this share of a timed budget."""
LONG_STEP, FEWEST_TIMED = 0.2, 4


def step_term(problem: Problem, stored: Batch, level: Level, windows: int) -> Term:
    """A pass like those of training. A few samples' windows are repeated to make up the number."""
    inputs, targets = problem.batch_at(stored, level, augment=True)
    rows = torch.arange(windows) % len(inputs)
    return (
        Term(inputs[rows], targets[rows], level) if level.window else Term(inputs, targets, level)
    )


class Timer:
    def __init__(
        self,
        executor: SingleDevice,
        problem: Problem,
        budget: Budget,
        stored: Batch,
        batch_size: int,
        work: dict[Level, float],
    ) -> None:
        """`stored` is this rank's pass. The probe fills in `work`, full resolution first."""
        self._executor, self._problem, self._budget = executor, problem, budget
        self._stored, self._batch_size, self._work = stored, batch_size, work
        self._ranks = problem.group.size
        size = min(2, batch_size // problem.feed.recipe.accumulate // self._ranks)
        self.few: Batch = stored[0][:size], stored[1][:size]
        self.seconds: dict[Level, float] = {}
        self._value_seconds: float | None = None

    def step_seconds(self, level: Level) -> float:
        return self.seconds.get(level) or self.time(level)

    def affordable(self, level: Level) -> int:
        """How often to repeat a step whose parts are to be timed."""
        if not self._budget.timed:
            return 3
        return min(3, math.ceil(2 * TIMING_SHARE * self._budget.amount / self.step_seconds(level)))

    def note_first_step(self, level: Level, seconds: float) -> None:
        """Keep the time of a step on `few`, if it is too long to repeat for a warm start."""
        is_whole = len(self.few[0]) == len(self._stored[0]) and level.window is None
        if is_whole and self._work and seconds > LONG_STEP and self._executor.device.type == "cpu":
            self.seconds[level] = seconds

    def run_whole_batch(self, level: Level) -> None:
        if self._samples(level) < len(self._stored[0]):
            self._seconds_of(self._stored, level, passes=1)
        if level not in self.seconds:
            self.time(level, passes=3 if self._budget.timed else 1)

    def stage_seconds(self, stage: Stage, passes: int = 1) -> float:
        """The seconds of one of the stage's steps, with its own batch size and trained layers."""
        executor, size = self._executor, stage.batch_size
        check_batch_size(self._problem, size)
        windowed = stage.level.window is not None
        stored = self._stored if windowed else self._problem.train.peek(-(-size // self._ranks))
        executor.assign(executor.group, stage.top if stage.handover == "branch" else None)
        executor.expect(size)
        try:
            return self._seconds_of(stored, stage.level, passes)
        except Exception as error:
            raise CoarsefineError(
                f"A step of {size} samples fails at {format_shape(stage.level.shape)}: "
                f"{describe(error)}. Give that level another batch size."
            ) from error
        finally:
            executor.assign(executor.group, None)
            executor.expect(self._batch_size)

    def time(self, level: Level, passes: int = 3) -> float:
        count, (inputs, targets) = self._samples(level), self._stored
        seconds = self._seconds_of((inputs[:count], targets[:count]), level, passes)
        self.seconds[level] = seconds * len(inputs) / count
        return self.seconds[level]

    def _samples(self, level: Level) -> int:
        """How many to time. A long step on the CPU is in proportion to them, so a few will do."""
        whole, is_cpu = len(self._stored[0]), self._executor.device.type == "cpu"
        if not (self._budget.timed and is_cpu) or level.window or whole <= 2 * FEWEST_TIMED:
            return whole
        if self._value_seconds is None:
            full = next(iter(self._work))
            seconds = self._seconds_of(self.few, full, passes=1)
            self._value_seconds = seconds / len(self.few[0]) / self._work[full]
        allowed = max(LONG_STEP, TIMING_SHARE * self._budget.amount)
        count = max(FEWEST_TIMED, int(allowed / max(self._value_seconds * self._work[level], 1e-9)))
        return count if count < whole / 2 else whole

    def _seconds_of(self, stored: Batch, level: Level, passes: int) -> float:
        executor = self._executor
        allowance = self._budget.amount * TIMING_SHARE if self._budget.timed else math.inf
        terms = [step_term(self._problem, stored, level, -(-self._batch_size // self._ranks))]
        times: list[float] = []
        with state_preserved(executor.model), executor.head.resized_to(level.shape):
            while len(times) < passes:
                times.append(executor.time_gradient(terms))
                # The first pass also builds kernels, so only a very long one on the CPU is trusted.
                patience = 20 if executor.device.type == "cpu" else math.inf
                if sum(times) > allowance * (patience if len(times) == 1 else 1):
                    break
        return min(times)
