"""Quality at full resolution, on the model as the user would get it back."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.samples import Batch, Samples
from coarsefine.errors import CoarsefineError, describe
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Grid, Level
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.norms import recalibrate
from coarsefine.surgery.state import modes_preserved, state_preserved
from coarsefine.tasks.metrics import Tally
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem
from coarsefine.training.previews import before_and_after

TRAIN_SAMPLES = 2048
"""With no validation data, the metrics come from this many training samples."""
HANDOVER_BATCHES = 4
EXAMPLES = 3


def score(
    model: nn.Module,
    forward: Callable[[Tensor], Any],
    problem: Problem,
    batches: Iterable[Batch],
    group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, float]:
    tally = Tally(problem.objective, group)
    with modes_preserved(model), torch.no_grad():
        model.eval()
        for stored in batches:
            inputs, targets = problem.feed.batch(stored, problem.task)
            tally.add(forward(inputs), targets)
    return tally.result()


class Evaluator:
    def __init__(self, executor: SingleDevice, problem: Problem, batch_size: int) -> None:
        self._executor, self._problem, self.batch_size = executor, problem, batch_size
        self._seed = problem.feed.recipe.seed
        self.control: Level | None = None
        """The coarse level at which a control is scored."""

    @property
    def grid(self) -> Grid:
        return self._executor.head.full if self.control is None else self.control.grid

    def check(self) -> dict[str, float]:
        """Find out now, not after training, whether evaluation works. It needs no other rank."""
        try:
            return self._score(2, SINGLE_PROCESS)
        except CoarsefineError:
            raise
        except Exception as error:
            raise CoarsefineError(
                f"Evaluation fails: {describe(error)}. Check that val has the shapes of train, and "
                "that each metric takes (outputs, targets) and gives one number."
            ) from error

    def score(self) -> dict[str, float]:
        problem = self._problem
        return self._score(TRAIN_SAMPLES if problem.val is None else None, problem.group)

    def calibrate(self, batches: int) -> None:
        """Make the running statistics those of `grid`, for which the head must be sized."""
        problem, executor = self._problem, self._executor
        stored = self._scored(problem.train, self._shuffled("calibration", problem.group))
        inputs = (problem.feed.batch(batch, problem.task)[0] for batch in islice(stored, batches))
        recalibrate(executor.model, self._forward, inputs, problem.group)

    def score_aside(self, batches: int, level: Level | None = None) -> dict[str, float]:
        """The score if the run ended now, or at `level`. Training goes on undisturbed."""
        self._executor.join()
        control, self.control = self.control, level or self.control
        try:
            with state_preserved(self._executor.model), self._executor.head.resized_to(self.grid):
                self.calibrate(batches)
                return self.score()
        finally:
            self.control = control

    def training_loss(self, level: Level, group: ProcessGroup) -> float:
        """The loss at `level` on the same few batches each time, to show what a handover costs."""
        problem, executor = self._problem, self._executor
        sums = torch.zeros(2, dtype=torch.float64, device="cpu")
        with state_preserved(executor.model), torch.no_grad():
            for batch in islice(self._shuffled("handover", group), HANDOVER_BATCHES):
                stored = problem.train.restrict(batch, level)
                inputs, targets = problem.feed.batch(stored, problem.task)
                weight = float(problem.objective.weight(targets))
                output = executor.forward(inputs, level)
                sums[0] += weight * problem.objective.loss(output, targets).item()
                sums[1] += weight
        total, weight = group.all_reduce(sums).tolist()
        return float(total / max(1, weight))

    def examples(self) -> list[dict[str, Any]]:
        """A few samples as they are given, as the model restores them, and as they should be."""
        problem, model = self._problem, self._executor.model
        if (corruption := problem.feed.recipe.corruption) is None:
            return []
        samples = problem.val or problem.train
        reseed(self._seed, "examples")
        stored = samples.peek(min(EXAMPLES, samples.count))
        given = problem.feed.corrupted(stored[0]).clone()
        inputs, targets = problem.feed.batch(stored, problem.task)
        with modes_preserved(model), torch.no_grad():
            model.eval()
            outputs = torch.cat([main_output(self._forward(x)) for x in inputs.split(1)])
        if outputs.numel() != targets.numel():
            return []
        return before_and_after(given, outputs.reshape(targets.shape), targets, corruption)

    def _score(self, most: int | None, group: ProcessGroup) -> dict[str, float]:
        problem, executor = self._problem, self._executor
        reseed(self._seed, "evaluation")
        samples = problem.val or problem.train
        group = group if samples.pieces(most) >= group.size else SINGLE_PROCESS
        batches = self._scored(samples, samples.ordered(self.batch_size, most, group))
        return score(executor.model, self._forward, problem, batches, group)

    def _forward(self, inputs: Tensor) -> Any:
        return self._executor.forward(inputs, self.control)

    def _shuffled(self, purpose: str, group: ProcessGroup) -> Iterator[Batch]:
        reseed(self._seed, purpose)
        return self._problem.train.shuffled(
            self.batch_size, derive_seed(self._seed, purpose), group
        )

    def _scored(self, samples: Samples, batches: Iterator[Batch]) -> Iterator[Batch]:
        level = self.control
        return batches if level is None else (samples.restrict(b, level) for b in batches)
