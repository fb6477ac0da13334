"""Estimators: which losses make up the gradient of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from coarsefine.data.rows import Array
from coarsefine.data.samples import Batch, IndexedSamples
from coarsefine.grids.level import Level
from coarsefine.plan import Stage
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.problem import Problem


class Term(NamedTuple):
    """One forward and backward pass. A step follows the gradient of the weighted sum of losses."""

    inputs: Tensor
    targets: Tensor
    level: Level
    weight: float | Tensor = 1.0
    seed: int | None = None
    """For dropout, where passes are to share their masks."""
    rows: Array | None = None
    """The samples' numbers, where something is stored for each."""


def joined(parts: Sequence[Batch]) -> Batch:
    return torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts])


class Estimator(Protocol):
    work_units: float
    """What all ranks have computed for the last `draw` or `measure`."""

    def draw(self, step: int) -> list[Term]:
        """This rank's terms of the next step, which has the number `step`."""

    def measure(self, step: int) -> dict[str, Any] | None:
        """Before a step, a chance to look at the model. What it returns becomes an event."""


class Numbered:
    """One batch of samples that are the same at every visit, with their numbers."""

    def __init__(self, problem: Problem, stage: Stage, seen: int) -> None:
        assert isinstance(problem.train, IndexedSamples)
        self._problem, self._train, self._level = problem, problem.train, stage.level
        self._rows = problem.train.order(stage.batch_size, problem.feed.recipe.seed, seen)
        self.work_units = stage.batch_size * stage.level.work_units(problem.grid)

    def draw(self, step: int) -> list[Term]:
        stored = self._train.fetch(rows := next(self._rows), self._level)
        return [Term(*self._problem.feed.batch(stored, self._problem.task), self._level, rows=rows)]

    def measure(self, step: int) -> None:
        return None


class OneLevel:
    """The ordinary estimate: one batch, at the stage's level."""

    def __init__(self, problem: Problem, stage: Stage, seen: int, group: ProcessGroup) -> None:
        self._problem, self._group, self._stage = problem, group, stage
        seed, self._passes = problem.feed.recipe.seed, problem.feed.recipe.accumulate
        self._size = stage.batch_size // self._passes
        self._batches = problem.train.stream(stage.level, self._size, seed, seen, group)
        self.work_units = stage.batch_size * stage.level.work_units(problem.grid)

    def draw(self, step: int) -> list[Term]:
        return [Term(*self.batch(step), self._stage.level)]

    def measure(self, step: int) -> None:
        return None

    def batch(self, label: object) -> Batch:
        """The next batch, augmented by the draw that `label` names."""
        if self._passes == 1:
            return self._drawn(label)
        return joined([self._drawn((label, number)) for number in range(self._passes)])

    def _drawn(self, label: object) -> Batch:
        feed, stored, size = self._problem.feed, next(self._batches), self._size
        lots = feed.lots(label, stored[0].ndim - 2, size)
        if lots is not None:
            # A loader's short batch may leave a rank another number of samples than its share.
            lots = lots.roll(-self._group.shard(size).start, 0)[: len(stored[0])]
        return feed.batch(stored, self._problem.task, augment=True, lots=lots)
