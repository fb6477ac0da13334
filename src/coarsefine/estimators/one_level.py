"""The ordinary estimate of the gradient: one batch, at the stage's level."""

import torch

from coarsefine.data.batch import Batch
from coarsefine.estimators.base import Estimator
from coarsefine.executors.replica import Term
from coarsefine.grids.level import Level, scaled
from coarsefine.plans import Stage
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.problem import Problem


def example_term(problem: Problem, stored: Batch, level: Level, windows: int) -> Term:
    """Return a pass like those of training, to time. Windows are repeated to make up the number."""
    batch = problem.prepare_at(stored, level, training=True)
    if level.window is not None:
        batch = batch[torch.arange(windows) % len(batch)]
    return Term(batch, level)


def on_full_grid(problem: Problem, level: Level) -> Level:
    """Return the level at full resolution whose samples cover what those of `level` do."""
    grid, target_grid = problem.grid, problem.train.peek(1).targets.shape[-len(level.grid) :]
    return Level(
        grid, tuple(target_grid), window=level.window and scaled(level.window, level.grid, grid)
    )


class OneLevel(Estimator):
    def __init__(self, problem: Problem, stage: Stage, seen: int, group: ProcessGroup) -> None:
        """The stream of batches goes on from where `seen` samples have been drawn."""
        self._problem, self._group, self._level = problem, group, stage.level
        seed, self._passes = problem.config.seed, problem.config.accumulate
        self._size = stage.batch_size // self._passes
        self._read_at = stage.level
        if stage.scored and problem.task.tied_to_cells:
            # The finished model will restrict corrupted samples, so these are corrupted first too.
            self._read_at = on_full_grid(problem, stage.level)
        self._stream = problem.train.stream(self._read_at, self._size, seed, seen, group)
        self.work_units = stage.batch_size * stage.level.work_units(problem.grid)

    def draw(self, step: int) -> list[Term]:
        return [Term(self.next_batch(step), self._level)]

    def next_batch(self, label: object) -> Batch:
        """Return this rank's part of a step's samples. `label` seeds their augmentation."""
        if self._passes == 1:
            return self._next_pass(label)
        return Batch.concatenate([self._next_pass((label, n)) for n in range(self._passes)])

    def _next_pass(self, label: object) -> Batch:
        with self._problem.train.waiting:
            stored = next(self._stream)
        draws = self._problem.preprocessor.augment_draws(label, self._size, len(stored.grid))
        if draws is not None:
            # A loader's short batch may leave a rank another number of samples than its shard.
            draws = draws.roll(-self._group.shard(self._size).start, 0)[: len(stored)]
        batch, level = self._problem.prepare(stored, self._read_at, True, draws), self._level
        if self._read_at == level:
            return batch
        target_grid = scaled(level.shape, level.grid, level.target_grid or level.grid)
        return batch.at(Level(level.shape, target_grid, level.rule))


class FixedSamples(Estimator):
    """Unaugmented samples with their numbers, for an executor that stores something for each."""

    def __init__(self, problem: Problem, stage: Stage, seen: int, group: ProcessGroup) -> None:
        self._problem, self._train, self._level = problem, problem.train, stage.level
        self._order = problem.train.order(stage.batch_size, problem.config.seed, seen)
        self._shard = group.shard(stage.batch_size)
        self.work_units = stage.batch_size * stage.level.work_units(problem.grid)

    def draw(self, step: int) -> list[Term]:
        rows = next(self._order)[self._shard]
        stored = self._train.fetch(rows, self._level)
        return [Term(self._problem.prepare(stored, self._level), self._level, rows=rows)]
