"""Quality at full resolution, on the model as the user would get it back."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.samples import Samples
from coarsefine.data.seeds import derive, reseed
from coarsefine.engine.executor import SingleDevice
from coarsefine.engine.intake import Problem
from coarsefine.errors import CoarsefineError, describe
from coarsefine.surgery.norms import recalibrate
from coarsefine.surgery.state import modes_preserved, untouched

TRAIN_SAMPLES = 2048
"""With no validation data, the metrics come from this many training samples."""


def score(
    model: nn.Module,
    forward: Callable[[Tensor], Any],
    problem: Problem,
    samples: Samples,
    batch_size: int,
    most: int | None = None,
) -> dict[str, float]:
    tally = problem.objective.tally()
    with modes_preserved(model), torch.no_grad():
        model.eval()
        for stored in samples.ordered(batch_size, most):
            inputs, targets = problem.feed.batch(stored, problem.task)
            tally.add(forward(inputs), targets)
    return tally.result()


class Evaluator:
    def __init__(self, executor: SingleDevice, problem: Problem, batch_size: int) -> None:
        self._executor, self._problem, self._batch_size = executor, problem, batch_size
        self._seed = problem.feed.recipe.seed

    def check(self) -> dict[str, float]:
        """Find out now, not after training, whether evaluation works."""
        try:
            return self.score(most=2)
        except CoarsefineError:
            raise
        except Exception as error:
            raise CoarsefineError(
                f"Evaluation fails: {describe(error)}. Check that val has the shapes of train, and "
                "that each metric takes (outputs, targets) and gives one number."
            ) from error

    def score(self, most: int | None = None) -> dict[str, float]:
        problem, executor = self._problem, self._executor
        if problem.val is None:
            most = most or TRAIN_SAMPLES
        reseed(self._seed, "evaluation")
        samples = problem.val or problem.train
        return score(executor.model, executor.forward, problem, samples, self._batch_size, most)

    def calibrate(self, batches: int) -> None:
        """Make the running statistics those of full resolution. The head must be at full size."""
        problem, executor = self._problem, self._executor
        reseed(self._seed, "calibration")
        stored = problem.train.shuffled(self._batch_size, derive(self._seed, "calibration"))
        inputs = (problem.feed.inputs(x) for x, _ in islice(stored, batches))
        recalibrate(executor.model, executor.forward, inputs)

    def score_aside(self, batches: int) -> dict[str, float]:
        """The score if the run ended now. Training goes on as if this had not happened."""
        head = self._executor.head
        with untouched(self._executor.model), head.visiting(head.full):
            self.calibrate(batches)
            return self.score()
