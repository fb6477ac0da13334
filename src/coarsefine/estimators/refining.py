"""The batches of a refiner: small windows of a fine grid, with the coarse model's outputs."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.estimators.base import Estimator
from coarsefine.estimators.one_level import OneLevel
from coarsefine.executors.replica import Term
from coarsefine.grids.level import scaled
from coarsefine.grids.windows import box
from coarsefine.plans import Plan
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.coarse_model import CoarseModel
from coarsefine.surgery.modes import modes_preserved
from coarsefine.tasks.problem import Problem

MOST_REGIONS, REGION_CELLS = 8, 2**22
"""A rank holds up to so many regions at a time, with up to so many cells in all."""
CELLS_FOR_A_STEP = 2**15
"""The regions serve one step for every so many of their cells, which repays predicting them."""


class Refining(Estimator):
    """The coarse model needs a wide region, and the refiner only a small window of it.

    So a few regions are predicted at a time, and several steps take their windows from those. In a
    label map, every other window lies on a cell that the coarse model gets wrong.
    """

    def __init__(
        self, problem: Problem, plan: Plan, done: int, group: ProcessGroup, model: CoarseModel
    ) -> None:
        """The stage that refines has already taken `done` steps."""
        self._problem, self._group, self._model, self._done = problem, group, model, done
        self._stage = stage = plan.intended[-1]
        coarse, level = plan.final.level, stage.level
        window = coarse.window and scaled(coarse.window, coarse.grid, level.grid)
        cells = math.prod(window or level.grid)
        count = max(2, min(MOST_REGIONS, REGION_CELLS // cells))
        self._steps_served = max(1, count * cells // CELLS_FOR_A_STEP)
        size = min(count * group.size, problem.train.largest_batch) * problem.config.accumulate
        if problem.train.makes_own_batches:
            size = plan.final.batch_size
        self._regions = replace(stage, level=replace(level, window=window), batch_size=size)
        self._held: tuple[int, Batch, list[Tensor]] | None = None
        self.work_units = stage.batch_size * level.work_units(problem.grid)

    def draw(self, step: int) -> list[Term]:
        self._done += 1
        return [Term(self.windows(self._done - 1), self._stage.level)]

    def windows(self, step: int) -> Batch:
        """Return this rank's batch for a step of the stage. It depends on nothing else."""
        regions, mistakes = self._predicted(step // self._steps_served)
        size, grid = np.array(self._stage.level.shape), regions.grid
        seed = derive_seed(self._problem.config.seed, "refiner's windows", step, self._group.rank)
        generator, crops = np.random.default_rng(seed), []
        for number in range(self._stage.batch_size)[self._group.shard(self._stage.batch_size)]:
            row = int(generator.integers(len(regions)))
            centre = generator.random(len(grid)) * grid
            if number % 2 and mistakes and len(mistakes[row]):
                cell = int(mistakes[row][generator.integers(len(mistakes[row]))])
                centre = (
                    np.unravel_index(cell, grid) + (generator.random(len(grid)) - 0.5) * size / 2
                )
            corner = np.clip(centre - size / 2, 0, grid - size).astype(int)
            place = box(corner.tolist(), size.tolist())
            crops.append([tensor[row][place] for tensor in regions.tensors])
        return Batch(tuple(map(torch.stack, zip(*crops, strict=True))), regions.entries)

    def _predicted(self, number: int) -> tuple[Batch, list[Tensor]]:
        """Return a set of regions as the refiner takes them, and the wrong cells of each."""
        if self._held is None or self._held[0] != number:
            problem, model, seen = self._problem, self._model, number * self._regions.batch_size
            reseed(problem.config.seed, "refiner's regions", number, self._group.rank)
            regions = OneLevel(problem, self._regions, seen, self._group).next_batch(number)
            with modes_preserved(model), torch.no_grad():
                inputs = model.eval().refiner_inputs(regions.inputs)
            mistakes = self._mistakes(inputs[:, regions.inputs.shape[1] :], regions)
            self._held = number, regions.with_inputs(inputs), mistakes
        return self._held[1:]

    def _mistakes(self, outputs: Tensor, regions: Batch) -> list[Tensor]:
        task = self._problem.task
        if not task.has_label_maps or (pair := task.align(outputs, regions)) is None:
            return []
        predicted, truth = task.decisions(pair)
        wrong = (predicted != truth) & (truth >= 0) & (truth != task.ignore_index)
        return [cells.flatten().nonzero()[:, 0].cpu() for cells in wrong]
