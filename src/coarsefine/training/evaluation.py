"""Quality at full resolution, on the model as the user would get it back."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.data.cases import surveyed
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, describe
from coarsefine.estimators.refining import Refining
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.sliding import Growth
from coarsefine.grids.spacing import at_level
from coarsefine.optim.average import using_average
from coarsefine.plans import Plan, Stage
from coarsefine.runtime.clock import Stopwatch
from coarsefine.runtime.devices import without_tf32
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.coarse_model import CoarseModel
from coarsefine.surgery.modes import modes_preserved
from coarsefine.surgery.norms import recalibrate
from coarsefine.surgery.state import State, state_preserved
from coarsefine.surgery.state_dicts import load_state
from coarsefine.tasks.goal import Goal
from coarsefine.tasks.metric_sums import MetricSums
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem
from coarsefine.training.inspection import Inspection
from coarsefine.training.larger_windows import larger_windows
from coarsefine.training.resolution import resolution_of
from coarsefine.training.selection import Criterion
from coarsefine.training.stages import StageController, TimedPlan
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
    tile: Sequence[int] | None = None,
    growth: Growth | None = None,
) -> MetricSums:
    """Return the sums of the metrics and the loss, in eval mode.

    They are over all samples, or about `most`. A sample is always scored whole: if the model takes
    patches, by sliding windows of that size, or else of the size `tile`, and its `growth`.
    """
    sums = MetricSums(problem.metrics, problem.objective, group, problem.device)
    with modes_preserved(model), torch.no_grad():
        model.eval()
        if (patch := samples.patch) is not None:
            if tile is not None:
                patch = Level(tuple(tile), scaled(tuple(tile), patch.grid, patch.target_grid or ()))
            cases = (samples.cases[row] for row in samples.spread_rows(most, group).tolist())
            add_cases(sums, forward, problem, patch, cases, inspection, growth)
            return sums
        with at_level(problem.grid, Level(problem.grid)):
            for stored in samples.ordered(batch_size, most, group):
                batch = problem.prepare(stored, None)
                if problem.objective.step is not None:
                    # A step may keep what it has seen, and must not learn from held-out samples.
                    with state_preserved(model), problem.objective.state_preserved():
                        sums.add_step(forward(batch), batch, model)
                    continue
                sums.add(output := forward(batch), batch)
                if inspection is not None:
                    inspection.add(output, batch)
    return sums


def calibrates_on_own_level(problem: Problem, stage: Stage) -> bool:
    """Return whether batch norm is calibrated on the last stage's batches, and not on whole ones.

    Windows of maps are placed on rare classes, so whole samples have other statistics.
    """
    return stage.scored or (stage.level.window is not None and problem.task.is_dense)


class Evaluator:
    def __init__(self, replica: Replica, problem: Problem, batch_size: int) -> None:
        self._replica, self._problem, self._batch_size = replica, problem, batch_size
        self._seed = problem.config.seed
        plan = Plan([Stage(Level(problem.grid), 1.0, batch_size)])
        self._controller = StageController(TimedPlan(plan), problem.config.budget, 1)
        self._coarse_model: CoarseModel | None = None
        self._refined_model: CoarseModel | None = None
        self._other_stage: Stage | None = None
        self.growth: Growth | None = None
        """How far sliding windows grow, once `try_larger_windows` has found that they may."""
        self.sample_seconds = 0.0
        """What `check` took for a sample. It is too high, since a first pass is slow."""
        self.goal: Goal | None = None
        """The option `stop_at`, once `check` has found the metrics' names."""
        self.criterion: Criterion | None = None
        """Likewise, what the options `keep` and `patience` go by."""

    def follow(self, controller: StageController, coarse_model: CoarseModel | None) -> None:
        """Take up a plan. If that stays on a coarse grid, `coarse_model` is what will be scored."""
        self._controller, self._refined_model = controller, coarse_model
        self._coarse_model = None if coarse_model is None else coarse_model.without_refiner()

    def go_back_to(self, weights: State, outside: list[Tensor]) -> None:
        """Give what the user gets back, and the loss, the weights of an earlier evaluation."""
        self._replica.load_outside(outside)
        if not any(name.startswith("refiner.") for name in weights):
            self._refined_model = self._coarse_model
        load_state(self.model, weights)

    @property
    def stage(self) -> Stage:
        """The stage that decides the grid on which the model is scored."""
        return self._other_stage or self._controller.final

    @property
    def coarse_model(self) -> CoarseModel | None:
        """The module around the model, unless the run is to end on the full grid."""
        if not self.stage.scored:
            return None
        return self._refined_model if self._controller.refines else self._coarse_model

    @property
    def model(self) -> nn.Module:
        """What the user gets back."""
        return self.coarse_model or self._replica.model

    @property
    def batch_size(self) -> int:
        """Of all ranks together."""
        group = self._problem.group
        shard = group.largest_shard(self._batch_size)
        with_room = self._replica.samples_with_room(shard, self._problem.grid)
        return min(self._batch_size, with_room * group.size)

    @property
    def grid(self) -> Grid:
        return self.stage.level.shape if self.stage.scored else self._replica.head.full

    def check(self) -> dict[str, float]:
        """Score two samples, to find out before training whether evaluation and `stop_at` work."""
        problem = self._problem
        try:
            samples = (problem.val or problem.train).regions(1)
            with self._replica.head.resized_to(self.grid), Stopwatch() as scoring:
                metrics = self._sums(samples, 2, SINGLE_PROCESS).result()
        except CoarsefineError:
            raise
        except Exception as error:
            raise CoarsefineError(
                f"Evaluation fails: {describe(error)}. Check that val has the shapes of train, and "
                "that each metric takes (outputs, targets) and gives one number."
            ) from error
        self.sample_seconds = scoring.seconds / min(2, samples.count)
        if samples.patch is not None:  # Windows overlap, the more so the more axes they have.
            tile = (self.coarse_model and self.coarse_model.resolution.tile) or problem.grid
            whole = fmean(math.prod(c.grid) for c in surveyed((problem.val or problem.train).cases))
            self.sample_seconds *= max(1, len(tile) * whole / math.prod(tile))
        if problem.config.stop_at is not None:
            if problem.val is None:
                raise CoarsefineError("stop_at needs val, since it is reached on held-out data.")
            self.goal = Goal.of(problem.config.stop_at, list(metrics), problem.metrics.by_name)
        by_name, has_val = problem.metrics.by_name, problem.val is not None
        self.criterion = Criterion.of(problem.config, list(metrics), by_name, has_val)
        return metrics

    def try_larger_windows(self) -> None:
        """Score the finished model on larger windows from now on, if it does as well on them.

        A model that earlier evaluations have picked is scored as they did it.
        """

        def loss(samples: Samples, growth: Growth | None) -> float:
            self.growth = growth
            return self._sums(samples, None, SINGLE_PROCESS).result()["loss"]

        if not (self.goal or self.criterion):
            parts = self._replica, self._problem, self.stage.level, self.stage.scored, loss
            self.growth = self._problem.group.broadcast(larger_windows(*parts))

    def score(self) -> dict[str, float]:
        """Return the metrics of the model as it is, which must be sized for `grid`."""
        return self._all_sums(None).result()

    def score_and_inspect(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return what `score` does, and the fields of the event `inspection`."""
        sums = self._all_sums(inspection := Inspection(self._problem.task))
        metrics, found = sums.result(), inspection.findings(self._names())
        return metrics, {"classes": sums.by_class, **found}

    def _names(self) -> list[str] | None:
        """Return the files of the samples that this rank scores, in their order."""
        problem, samples = self._problem, self._problem.val or self._problem.train
        if problem.val_names is None or samples.makes_own_batches:
            return None
        most = samples.enough_to_score if problem.val is None else None
        group = SINGLE_PROCESS if samples.most_shards(most) < problem.group.size else problem.group
        return [problem.val_names[row] for row in samples.spread_rows(most, group).tolist()]

    def _all_sums(self, inspection: Inspection | None) -> MetricSums:
        problem = self._problem
        most = problem.train.enough_to_score if problem.val is None else None
        return self._sums(problem.val or problem.train, most, problem.group, inspection)

    def calibrate(self, batches: int) -> None:
        """Make the running statistics those of `grid`, for which the model must be sized.

        Once a refiner trains, the model is final, and it is the refiner that is calibrated.
        Statistics that were frozen during training stay as they are.
        """
        problem, controller, coarse_model = self._problem, self._controller, self.coarse_model
        if controller.refines and coarse_model is not None and coarse_model.refiner is not None:
            refining = Refining(problem, controller.plan, 0, problem.group, coarse_model)
            windows = (refining.windows(step) for step in range(batches))
            forward = partial(Batch.call, model=coarse_model.refiner)
            return recalibrate(coarse_model.refiner, forward, windows, problem.group)
        if controller.has_frozen_norms:
            return None
        stage = self.stage
        level = stage.level if calibrates_on_own_level(problem, stage) else None
        stored = islice(self._batches_of("calibration", level, stage, problem.group), batches)
        prepared = (problem.prepare(batch, level) for batch in stored)
        forward = partial(self._replica.forward, level=level)
        with problem.objective.state_preserved():
            return recalibrate(self._replica.model, forward, prepared, problem.group)

    def _batches_of(
        self, purpose: str, level: Level | None, stage: Stage, group: ProcessGroup
    ) -> Iterator[Batch]:
        """Yield training samples at `level`, the same ones whenever it is for the same purpose."""
        train, seed = self._problem.train, derive_seed(self._seed, purpose)
        reseed(self._seed, purpose)
        if level is None or train.makes_own_batches:
            batches = train.shuffled(self.batch_size, seed, group)
            return batches if level is None else (batch.at(level) for batch in batches)
        size = stage.batch_size // self._problem.config.accumulate
        return train.stream(level, size, seed, 0, group)

    @contextmanager
    def as_if_finished(self, batches: int, stage: Stage | None = None) -> Iterator[None]:
        """Make the model for a while what it would be if the run ended now, or at `stage`."""
        usual = self._coarse_model
        if stage is not None:
            self._other_stage = replace(stage, scored=True)
            resolution = resolution_of(self._problem, stage)
            self._coarse_model = CoarseModel(self._replica.model, resolution)
        try:
            with (
                state_preserved(self.model),
                using_average(self._replica.optimizer),
                self._replica.head.resized_to(self.grid),
            ):
                self.calibrate(batches)
                yield
        finally:
            self._other_stage, self._coarse_model = None, usual

    def training_loss(self, stage: Stage, group: ProcessGroup) -> float:
        """Return a stage's loss on the same few batches, to show what a handover costs."""
        objective, replica, level = self._problem.objective, self._replica, stage.level
        sums = torch.zeros(2, dtype=torch.float64, device="cpu")
        with replica.trial_step(no_grad=True):
            for stored in self._handover_batches(stage, group):
                batch = self._problem.prepare(stored, level)
                weight = float(objective.weight(batch))
                sums[0] += weight * replica.loss(replica.forward(batch, level), batch, level).item()
                sums[1] += weight
        total, weight = group.all_reduce(sums).tolist()
        return float(total / max(1, weight))

    def _handover_batches(self, stage: Stage, group: ProcessGroup) -> Iterator[Batch]:
        """Yield the same few samples at each level. Cache those that would be decoded again."""
        train = self._problem.train

        def read(level: Level | None) -> Iterator[Batch]:
            return islice(self._batches_of("handover", level, stage, group), HANDOVER_BATCHES)

        if train.patch is not None and stage.level.window is not None:
            return read(stage.level)
        if not train.reloads_samples:
            return (batch.at(stage.level) for batch in read(None))
        name = "handover", self._seed, self._batch_size, group.members
        batches = train.cached(name, lambda: [batch.clone() for batch in read(None)])
        reseed(self._seed, "handover")
        return (batch.clone().at(stage.level) for batch in batches)

    def examples(self) -> list[dict[str, Any]]:
        """Return the task's pictures of a few samples, if it has any."""
        problem, model, task = self._problem, self.model, self._problem.task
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
        tile = None if self.coarse_model is None else self.coarse_model.resolution.tile
        parts = self.model, self._forward, self._problem, samples, self.batch_size
        return score(*parts, most, group, inspection, tile, self.growth)

    def _forward(self, batch: Batch) -> Any:
        if (coarse_model := self.coarse_model) is None:
            return self._replica.forward(batch)
        with self._replica.head.flattening(self.grid), without_tf32(self._problem.device):
            return self._problem.objective.forward(coarse_model, batch)
