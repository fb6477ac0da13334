"""Multiscale gradient estimation: a telescoping sum, with larger batches on coarser grids."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from coarsefine.config.budget import Clock
from coarsefine.data.samples import Batch
from coarsefine.estimators.allocation import Measurement, allocate, chunk_counts, work_units
from coarsefine.estimators.one_level import OneLevel, Term, joined
from coarsefine.estimators.variance import measure
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Level
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.norms import mixes_samples
from coarsefine.tasks.problem import Problem
from coarsefine.training.stages import Pace, Stint

FIRST_MEASUREMENT = 8
"""A stage takes this many steps on its own level alone before it measures."""
PARTS = 6
MEASURING_SHARE, LEAST_GROWTH = 0.025, 0.3
"""The next measurement waits until it is this share of the cost, and the steps have grown so."""
MOST_OF_THE_REST = 0.04


def telescope(
    levels: Sequence[Level],
    batches: Sequence[Sequence[Batch]],
    restrict: Callable[[Batch, Level], Batch],
    chunked: bool,
    seed: int,
) -> list[Term]:
    """The passes of Σ [L_l(B_l) - L_l+1(B_l)] + L_n(B_n). B_l is given in parts, at level l.

    The sum telescopes only if a level's loss is the same function in both of its terms. Where that
    depends on the batch's size, the larger batch is `chunked` to the size of the smaller.
    """
    terms = []
    counts = chunk_counts([len(parts) for parts in batches], chunked)
    for index, (parts, count) in enumerate(zip(batches, counts, strict=True)):
        size, total = len(parts) // count, sum(len(inputs) for inputs, _ in parts)
        for number in range(count):
            inputs, targets = joined(parts[number * size : (number + 1) * size])
            terms.append(Term(inputs, targets, levels[index], len(inputs) / total, seed + number))
        if index + 1 < len(batches):
            coarser = levels[index + 1]
            terms.append(Term(*restrict(joined(parts), coarser), coarser, -1.0, seed))
    return terms


class Multilevel:
    """Every sample is drawn, corrupted and augmented at the stage's level, and then restricted
    from each level to the next. So both halves of a difference see the same noise, and a level
    is the same distribution in both of its terms."""

    def __init__(
        self,
        executor: SingleDevice,
        problem: Problem,
        pace: Pace,
        stint: Stint,
        clock: Clock,
        group: ProcessGroup,
    ) -> None:
        self._executor, self._problem, self._stint = executor, problem, stint
        self._clock, self._group, self._timed = clock, group, pace.timed
        self._stage = stage = pace.plan[stint.stage]
        self._levels = (stage.level, *stage.coarser)
        self._memory = memory = stint.memory
        if not memory:
            due = FIRST_MEASUREMENT if stage.multiples is None else math.inf
            memory.update(multiples=stage.multiples or (1,), extra=0, due=due, found=None)
        seen = pace.seen(stint) + memory["extra"] * stage.batch_size
        self._source = OneLevel(problem, stage, seen, group)
        self._seed = problem.feed.recipe.seed
        self._chunked = mixes_samples(executor.model) or not problem.objective.is_plain_mean
        self.work_units = 0.0

    def draw(self, step: int) -> list[Term]:
        multiples, restrict = self._memory["multiples"], self._problem.train.restrict
        batches: list[list[Batch]] = [[] for _ in multiples]
        # In a fixed order, a loader that does not shuffle would tie each level to a few samples.
        order = [index for index, multiple in enumerate(multiples) for _ in range(multiple)]
        random.Random(derive_seed(self._seed, "levels", step)).shuffle(order)
        for number, index in enumerate(order):
            batches[index].append(self._at(index, (step, number)))
        self._memory["extra"] += sum(multiples) - 1
        self.work_units = work_units(self._levels, self._sizes(), self._problem.grid)
        if len(multiples) == 1:
            return [Term(*batches[0][0], self._stage.level)]
        seed = derive_seed(self._seed, "dropout", step, self._group.rank)
        return telescope(self._levels, batches, restrict, self._chunked, seed)

    def measure(self, step: int) -> dict[str, Any] | None:
        memory, steps, size = self._memory, self._stint.steps, self._stage.batch_size
        if steps < memory["due"] or not self._affordable():
            return None
        with self._clock.phase("measuring"):
            reseed(self._seed, "measuring", step, self._group.rank)
            parts, drawing = self._parts(step)
            seconds = drawing if self._timed else None
            found = measure(
                self._executor, self._problem, self._levels, parts, seconds, self._group
            )
        samples, self.work_units = PARTS * self._part_size() * self._group.size, self._work()
        if found is None:
            memory["due"] = 2 * steps
            return None
        if memory["found"]:
            found = found.averaged(Measurement(**memory["found"]))
        multiples = allocate(found, size, self._chunked)
        spent = samples * (sum(found.costs) + found.drawing)
        spent += PARTS * len(self._levels) * found.overhead
        wait = spent / MEASURING_SHARE / found.step_cost(size, multiples, self._chunked)
        due = steps + math.ceil(max(wait, LEAST_GROWTH * steps))
        memory.update(multiples=multiples, due=due, found=asdict(found))
        grids = [level.grid for level in self._levels]
        return {"grids": grids, "batches": self._sizes(), **asdict(found)}

    def _affordable(self) -> bool:
        """Under a budget of time, measuring takes steps away."""
        stint = self._stint
        left = stint.work_units * (self._stage.share / max(stint.used, 1e-12) - 1)
        return not self._timed or self._work() <= MOST_OF_THE_REST * left

    def _work(self) -> float:
        """A measurement's work units."""
        cells = sum(level.work_units(self._problem.grid) for level in self._levels)
        return PARTS * self._part_size() * self._group.size * cells

    def _part_size(self) -> int:
        ours = self._stage.batch_size // self._group.size
        return max(min(ours, 2), ours // PARTS)

    def _sizes(self) -> list[int]:
        return [multiple * self._stage.batch_size for multiple in self._memory["multiples"]]

    def _at(self, index: int, label: object) -> Batch:
        batch = self._source.batch(label)
        for level in self._levels[1 : index + 1]:
            batch = self._problem.train.restrict(batch, level)
        return batch

    def _parts(self, step: int) -> tuple[list[Batch], float]:
        """A few small batches of one size, and the seconds that a sample takes to draw."""
        ours, size = self._stage.batch_size // self._group.size, self._part_size()
        # Every other batch of a loader may be a short one.
        count = math.ceil(PARTS / (ours // size)) * (1 + self._problem.train.makes_own_batches)
        parts: list[Batch] = []
        seconds = math.inf
        for number in range(count):
            start = time.perf_counter()
            inputs, targets = self._source.batch((step, "measuring", number))
            seconds = min(seconds, (time.perf_counter() - start) / len(inputs))
            pieces = zip(inputs.split(size), targets.split(size), strict=True)
            parts += [piece for piece in pieces if len(piece[0]) == size]
        self._memory["extra"] += count
        return parts[:PARTS], seconds
