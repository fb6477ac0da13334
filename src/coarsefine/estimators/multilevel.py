"""Multiscale gradient estimation: a telescoping sum, with larger batches on coarser grids."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from coarsefine.data.batch import Batch
from coarsefine.estimators.allocation import Measurement, allocate, chunk_counts, work_units
from coarsefine.estimators.base import Estimator, StageProgress
from coarsefine.estimators.one_level import OneLevel
from coarsefine.estimators.variance import measure_levels
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.plans import Stage
from coarsefine.runtime.clock import Clock, Stopwatch
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.norms import mixes_samples
from coarsefine.tasks.problem import Problem

FIRST_MEASUREMENT = 8
"""A stage takes this many steps on its own level alone before it measures."""
MEASURED_BATCHES = 6
MEASURING_SHARE, LEAST_GROWTH = 0.025, 0.3
"""The next measurement waits until it is this share of the cost, and the steps have grown so."""
MOST_OF_THE_REST = 0.04
"""Under a budget of time, a measurement may cost this share of what is left of its stage."""


def telescope(
    levels: Sequence[Level], batches: Sequence[Sequence[Batch]], chunked: bool, seed: int
) -> list[Term]:
    """Return the passes of Σ [L_l(B_l) - L_l+1(B_l)] + L_n(B_n). B_l is given in parts, at level l.

    The sum telescopes only if a level's loss is the same function in both of its terms. Where that
    depends on the batch's size, the larger batch is `chunked` to the size of the smaller.
    """
    terms = []
    counts = chunk_counts([len(parts) for parts in batches], chunked)
    for index, (parts, count) in enumerate(zip(batches, counts, strict=True)):
        size, total = len(parts) // count, sum(map(len, parts))
        for number in range(count):
            chunk = Batch.concatenate(parts[number * size : (number + 1) * size])
            terms.append(Term(chunk, levels[index], len(chunk) / total, seed + number))
        if index + 1 < len(batches):
            coarser = levels[index + 1]
            terms.append(Term(Batch.concatenate(parts).at(coarser), coarser, -1.0, seed))
    return terms


class Multilevel(Estimator):
    """Draws, corrupts and augments every sample at the stage's level, and then restricts it.

    So both halves of a difference see the same noise, and a level is the same distribution in both
    of its terms. Its memory holds each level's `multiples` of the batch size, the `extra` batches
    drawn beyond one a step, the step at which a measurement is `due`, and the last one `found`.
    """

    def __init__(
        self,
        problem: Problem,
        stage: Stage,
        seen: int,
        group: ProcessGroup,
        replica: Replica,
        progress: StageProgress,
        clock: Clock,
    ) -> None:
        self._problem, self._stage, self._group = problem, stage, group
        self._replica, self._progress, self._clock = replica, progress, clock
        self._levels = (stage.level, *stage.coarser)
        self._memory = memory = progress.memory
        if not memory:
            due = FIRST_MEASUREMENT if stage.multiples is None else math.inf
            memory.update(multiples=stage.multiples or (1,), extra=0, due=due, found=None)
        self._source = OneLevel(problem, stage, seen + memory["extra"] * stage.batch_size, group)
        self._seed, self._timed = problem.config.seed, problem.config.budget.timed
        self._chunked = mixes_samples(replica.model) or not problem.objective.is_plain_mean
        self.work_units = 0.0

    def draw(self, step: int) -> list[Term]:
        multiples = self._memory["multiples"]
        batches: list[list[Batch]] = [[] for _ in multiples]
        # In a fixed order, a loader that does not shuffle would tie each level to a few samples.
        order = [index for index, multiple in enumerate(multiples) for _ in range(multiple)]
        random.Random(derive_seed(self._seed, "levels", step)).shuffle(order)
        for number, index in enumerate(order):
            batch = self._source.next_batch((step, number))
            for level in self._levels[1 : index + 1]:
                batch = batch.at(level)
            batches[index].append(batch)
        self._memory["extra"] += sum(multiples) - 1
        self.work_units = work_units(self._levels, self._batch_sizes(), self._problem.grid)
        if len(multiples) == 1:
            return [Term(batches[0][0], self._stage.level)]
        seed = derive_seed(self._seed, "dropout", step, self._group.rank)
        return telescope(self._levels, batches, self._chunked, seed)

    def measure(self, step: int) -> dict[str, Any] | None:
        memory, steps, size = self._memory, self._progress.steps, self._stage.batch_size
        if steps < memory["due"] or not self._can_afford_measuring():
            return None
        with self._clock.phase("measuring"):
            reseed(self._seed, "measuring", step, self._group.rank)
            batches, drawing = self._batches_to_measure(step)
            found = measure_levels(
                self._replica, self._levels, batches, drawing if self._timed else None, self._group
            )
        self.work_units = self._measuring_work()
        if found is None:
            memory["due"] = 2 * steps
            return None
        if memory["found"]:
            found = found.averaged(Measurement(**memory["found"]))
        multiples = allocate(found, size, self._chunked)
        spent = self._measured_samples() * (sum(found.costs) + found.drawing)
        spent += MEASURED_BATCHES * len(self._levels) * found.overhead
        wait = spent / MEASURING_SHARE / found.step_cost(size, multiples, self._chunked)
        due = steps + math.ceil(max(wait, LEAST_GROWTH * steps))
        memory.update(multiples=multiples, due=due, found=asdict(found))
        grids = [level.grid for level in self._levels]
        return {"grids": grids, "batches": self._batch_sizes(), **asdict(found)}

    def _batch_sizes(self) -> list[int]:
        return [multiple * self._stage.batch_size for multiple in self._memory["multiples"]]

    def _can_afford_measuring(self) -> bool:
        progress = self._progress
        work_left = progress.work_units * (self._stage.share / max(progress.used, 1e-12) - 1)
        return not self._timed or self._measuring_work() <= MOST_OF_THE_REST * work_left

    def _measuring_work(self) -> float:
        units = sum(level.work_units(self._problem.grid) for level in self._levels)
        return self._measured_samples() * units

    def _measured_samples(self) -> int:
        return MEASURED_BATCHES * self._measured_batch_size() * self._group.size

    def _measured_batch_size(self) -> int:
        shard = self._stage.batch_size // self._group.size
        return max(min(shard, 2), shard // MEASURED_BATCHES)

    def _batches_to_measure(self, step: int) -> tuple[list[Batch], float]:
        """Return a few small batches of one size, and the seconds that a sample takes to draw."""
        shard, size = self._stage.batch_size // self._group.size, self._measured_batch_size()
        count = math.ceil(MEASURED_BATCHES / (shard // size))
        if self._problem.train.makes_own_batches:
            count *= 2  # Every other batch of a loader may be a short one.
        small: list[Batch] = []
        seconds = math.inf
        for number in range(count):
            with Stopwatch() as drawing:
                batch = self._source.next_batch((step, "measuring", number))
            seconds = min(seconds, drawing.seconds / len(batch))
            small += [batch[end - size : end] for end in range(size, len(batch) + 1, size)]
        self._memory["extra"] += count
        return small[:MEASURED_BATCHES], seconds
