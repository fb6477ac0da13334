"""Quality at full resolution, on the model as the user would get it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from coarsefine.data.batch import Batch
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, describe
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Grid, Level
from coarsefine.grids.spacing import at_level
from coarsefine.optim.average import using_average
from coarsefine.plan import Plan, Stage
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.modes import modes_preserved
from coarsefine.surgery.norms import recalibrate
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.goal import Goal
from coarsefine.tasks.metric_sums import MetricSums
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem
from coarsefine.training.inspection import Inspection
from coarsefine.training.selection import Criterion
from coarsefine.training.whole_cases import add_cases

CALIBRATION_SAMPLES, MOST_CALIBRATION_BATCHES = 256, 32
"""About how many samples recompute batch norm's statistics."""
HANDOVER_BATCHES = 4
EXAMPLES = 3


def score(
    model: nn.Module,
    forward: Callable[[Batch], Any],
    problem: Problem,
    samples: Samples,
    batch_size: int,
    most: int | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
    inspection: Inspection | None = None,
    level: Level | None = None,
) -> MetricSums:
    """Return the sums of the metrics and the loss at `level`, in eval mode.

    They are over all samples, or about `most`. A sample is always scored whole: if the model takes
    patches, by sliding windows.
    """
    sums = MetricSums(problem.metrics, problem.objective, group, problem.device)
    with modes_preserved(model), torch.no_grad():
        model.eval()
        if samples.patch is not None:
            cases = (samples.cases[row] for row in samples.spread_rows(most, group).tolist())
            add_cases(sums, forward, problem, samples.patch, cases, inspection, level)
            return sums
        with at_level(problem.grid, level or Level(problem.grid)):
            for stored in samples.ordered(batch_size, most, group):
                batch = problem.prepare(stored if level is None else stored.at(level), level)
                sums.add(output := forward(batch), batch)
                if inspection is not None:
                    inspection.add(output, batch)
    return sums


def last_small_patches(problem: Problem, plan: Plan) -> Stage | None:
    """Return the last stage, if it trains at full resolution on smaller patches than the usual."""
    level = plan[-1].level
    is_smaller = level.window is not None and level.grid == problem.grid
    return plan[-1] if is_smaller and problem.train.oversamples_rare_classes else None


class Evaluator:
    def __init__(self, replica: Replica, problem: Problem, batch_size: int) -> None:
        self._replica, self._problem, self._batch_size = replica, problem, batch_size
        self._seed = problem.config.seed
        self.level: Level | None = None
        """A coarse level to score at in place of full resolution, as a control does."""
        self.last_patches: Stage | None = None
        """The last stage, if its patches are smaller than those that are evaluated."""
        self.goal: Goal | None = None
        """The option `stop_at`, once `check` has found the metrics' names."""
        self.criterion: Criterion | None = None
        """Likewise, what the options `keep` and `patience` go by."""

    @property
    def batch_size(self) -> int:
        """Of all ranks together."""
        group = self._problem.group
        shard = group.largest_shard(self._batch_size)
        with_room = self._replica.samples_with_room(shard, self._problem.grid)
        return min(self._batch_size, with_room * group.size)

    @property
    def grid(self) -> Grid:
        return self._replica.head.full if self.level is None else self.level.grid

    def check(self) -> dict[str, float]:
        """Score two samples, to find out before training whether evaluation and `stop_at` work."""
        problem = self._problem
        try:
            samples = (problem.val or problem.train).for_trial()
            metrics = self._sums(samples, 2, SINGLE_PROCESS).result()
        except CoarsefineError:
            raise
        except Exception as error:
            raise CoarsefineError(
                f"Evaluation fails: {describe(error)}. Check that val has the shapes of train, and "
                "that each metric takes (outputs, targets) and gives one number."
            ) from error
        if problem.config.stop_at is not None:
            if problem.val is None:
                raise CoarsefineError("stop_at needs val, since it is reached on held-out data.")
            self.goal = Goal.of(problem.config.stop_at, list(metrics), problem.metrics.by_name)
        by_name, has_val = problem.metrics.by_name, problem.val is not None
        self.criterion = Criterion.of(problem.config, list(metrics), by_name, has_val)
        return metrics

    def score(self) -> dict[str, float]:
        """Return the metrics of the model as it is, which must be sized for `grid`."""
        return self._all_sums(None).result()

    def score_and_inspect(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return what `score` does, and the fields of the event `inspection`."""
        sums = self._all_sums(inspection := Inspection(self._problem.task))
        return sums.result(), {"classes": sums.by_class, **inspection.findings()}

    def _all_sums(self, inspection: Inspection | None) -> MetricSums:
        problem = self._problem
        most = problem.train.enough_to_score if problem.val is None else None
        return self._sums(problem.val or problem.train, most, problem.group, inspection)

    def calibrate(self, batches: int) -> None:
        """Make the running statistics those of `grid`, for which the model must be sized."""
        problem = self._problem
        stored = islice(self._calibration_batches(), batches)
        prepared = (problem.prepare(batch, self.level) for batch in stored)
        recalibrate(self._replica.model, self._forward, prepared, problem.group)

    def _calibration_batches(self) -> Iterator[Batch]:
        problem, stage = self._problem, self.last_patches
        if stage is None or self.level is not None:
            batches, level = self._shuffled("calibration", problem.group), self.level
            return batches if level is None else (batch.at(level) for batch in batches)
        # Larger patches have more background, so the model has not learned on their statistics.
        reseed(self._seed, "calibration")
        size = stage.batch_size // problem.config.accumulate
        seed = derive_seed(self._seed, "calibration")
        return problem.train.stream(stage.level, size, seed, 0, problem.group)

    @contextmanager
    def as_if_finished(self, batches: int, level: Level | None = None) -> Iterator[None]:
        """Make the model for a while what it would be if the run ended now, or that at `level`."""
        usual, self.level = self.level, level or self.level
        try:
            with (
                state_preserved(self._replica.model),
                using_average(self._replica.optimizer),
                self._replica.head.resized_to(self.grid),
            ):
                self.calibrate(batches)
                yield
        finally:
            self.level = usual

    def training_loss(self, level: Level, group: ProcessGroup) -> float:
        """Return the loss at `level` on the same few batches, to show what a handover costs."""
        objective, replica = self._problem.objective, self._replica
        sums = torch.zeros(2, dtype=torch.float64, device="cpu")
        with replica.trial_step(no_grad=True):
            for stored in self._handover_batches(group):
                batch = self._problem.prepare(stored.at(level), level)
                weight = float(objective.weight(batch))
                sums[0] += weight * replica.loss(replica.forward(batch, level), batch, level).item()
                sums[1] += weight
        total, weight = group.all_reduce(sums).tolist()
        return float(total / max(1, weight))

    def _handover_batches(self, group: ProcessGroup) -> Iterator[Batch]:
        """Yield the same few batches each time. Those that would be decoded again are cached."""
        train = self._problem.train

        def read() -> Iterator[Batch]:
            return islice(self._shuffled("handover", group), HANDOVER_BATCHES)

        if not train.reloads_samples:
            return read()
        name = "handover", self._seed, self._batch_size, group.members
        batches = train.cached(name, lambda: [batch.clone() for batch in read()])
        reseed(self._seed, "handover")
        return (batch.clone() for batch in batches)

    def examples(self) -> list[dict[str, Any]]:
        """Return the task's pictures of a few samples, if it has any."""
        problem, model, task = self._problem, self._replica.model, self._problem.task
        if not task.shows_examples:
            return []
        samples = problem.val or problem.train
        reseed(self._seed, "examples")
        stored = samples.peek(min(EXAMPLES, samples.count))
        given = task.corrupted(problem.preprocessor.cast(stored), training=False).inputs.clone()
        batch = problem.prepare(stored, level=None)
        with modes_preserved(model), torch.no_grad():
            model.eval()
            outputs = torch.cat([main_output(self._forward(x)) for x in batch.split(len(batch))])
        pair = task.align(outputs, batch)
        return [] if pair is None else task.examples(given, pair)

    def _sums(
        self,
        samples: Samples,
        most: int | None,
        group: ProcessGroup,
        inspection: Inspection | None = None,
    ) -> MetricSums:
        reseed(self._seed, "evaluation")
        if samples.most_shards(most) < group.size:
            group = SINGLE_PROCESS
        model, problem, size = self._replica.model, self._problem, self.batch_size
        return score(
            model, self._forward, problem, samples, size, most, group, inspection, self.level
        )

    def _forward(self, batch: Batch) -> Any:
        return self._replica.forward(batch, self.level)

    def _shuffled(self, purpose: str, group: ProcessGroup) -> Iterator[Batch]:
        reseed(self._seed, purpose)
        seed = derive_seed(self._seed, purpose)
        return self._problem.train.shuffled(self.batch_size, seed, group)
