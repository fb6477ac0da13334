"""Estimators: which losses make up the gradient of a step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from coarsefine.engine.intake import Problem
from coarsefine.engine.plan import Stage


class Term(NamedTuple):
    """One forward and backward pass. A step follows the gradient of the weighted sum of losses."""

    inputs: Tensor
    targets: Tensor
    weight: float = 1.0


class Estimator(Protocol):
    def draw(self) -> list[Term]:
        """The terms of the next step."""


class OneLevel:
    """The ordinary estimate: one batch, at the stage's level."""

    def __init__(self, problem: Problem, stage: Stage, seen: int) -> None:
        self._problem = problem
        seed = problem.feed.recipe.seed
        self._batches: Iterator[tuple[Tensor, Tensor]] = problem.train.stream(
            stage.level, stage.batch_size, seed, seen
        )

    def draw(self) -> list[Term]:
        feed, task = self._problem.feed, self._problem.task
        return [Term(*feed.batch(next(self._batches), task, augment=True))]


ESTIMATORS: dict[str, Callable[[Problem, Stage, int], Estimator]] = {"one-level": OneLevel}
