"""Choosing the cuts that give every pipeline stage the same time, and what more would give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, fx

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError
from coarsefine.executors.pipeline.auxiliary import auxiliary_store, stored_dtype, stored_shape
from coarsefine.executors.pipeline.filters import filtered_shape
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.optim.updater import needs_closure
from coarsefine.planning.trace_checks import checked_chain
from coarsefine.plans import Pipeline
from coarsefine.runtime.clock import Stopwatch, now
from coarsefine.runtime.devices import synchronise
from coarsefine.surgery.cuts import Cut
from coarsefine.tasks.problem import Problem

PROJECTED = (2, 4, 8, 16)


@dataclass(frozen=True)
class Costs:
    """What a step costs between each cut and the next, and what it costs to cross each."""

    cuts: Sequence[Cut]
    segments: Sequence[float]
    crossings: Sequence[float]

    def stage_costs(self, chosen: Sequence[Cut]) -> list[float]:
        """Return each pipeline stage's cost, with that of sending activations and gradients."""
        bounds = [0, *(self.cuts.index(cut) + 1 for cut in chosen), len(self.segments)]
        table = self._table()
        return [float(table[start, end]) for start, end in pairwise(bounds)]

    def best(self, count: int) -> list[Cut]:
        """Return the cuts into `count` pipeline stages whose slowest is the fastest."""
        table = self._table()
        slowest, choices = table[0], []
        for _ in range(count - 1):
            options = np.maximum(slowest[:, None], table)
            slowest = options.min(0)
            choices.append(options.argmin(0))
        bounds = [len(self.segments)]
        for choice in reversed(choices):
            bounds.append(int(choice[bounds[-1]]))
        return [self.cuts[bound - 1] for bound in reversed(bounds[1:])]

    def speedup(self, chosen: Sequence[Cut]) -> float:
        return sum(self.segments) / max(self.stage_costs(chosen))

    def projection(self) -> list[tuple[int, float]]:
        return [(n, self.speedup(self.best(n))) for n in PROJECTED if n <= len(self.segments)]

    def _table(self) -> Any:
        """Return the cost of a pipeline stage from each boundary to each other."""
        sums, ends = np.cumsum([0, *self.segments]), np.array([0, *self.crossings, 0])
        costs = sums - sums[:, None] + ends + ends[:, None]
        return np.where(np.triu(np.ones_like(costs), 1) > 0, costs, math.inf)


class LayerProfile:
    """A model's cuts at one level, and the time between them. It leaves the model as it was."""

    def __init__(
        self, replica: Replica, problem: Problem, level: Level, stored: Batch, passes: int
    ) -> None:
        """The layers are timed in `passes` steps, and their shortest times count."""
        if needs_closure(replica.optimizer):
            raise CoarsefineError(
                "LBFGS needs the whole gradient at once, and a stage has only its own. "
                "Use another optimizer."
            )
        self._replica, self._problem, self._level = replica, problem, level
        stored, self._preparing = stored.at(level), math.inf
        for _ in range(passes):
            with Stopwatch() as preparing:
                batch = problem.prepare(stored.clone(), level, training=True)
            self._preparing = min(self._preparing, preparing.seconds)
        self._batch = replica.in_memory_format(batch)
        with replica.head.resized_to(level.shape), replica.computing_at(level):
            self.chain = checked_chain(replica, self._batch)
            if self.chain.cuts:
                self._seconds = np.min([self._time() for _ in range(passes)], 0)
                self._seconds += self._update_seconds()

    def costs(self, downsample: float, link_gbps: float) -> Costs:
        """Return the costs in seconds. The first pipeline stage also prepares the batch."""
        cuts, segments = self.chain.cuts, self._seconds.tolist()
        segments[0] += self._preparing
        sizes = [math.prod(filtered_shape(cut, downsample)) * cut.dtype.itemsize for cut in cuts]
        return Costs(cuts, segments, [len(self._batch) * 8e-9 * n / link_gbps for n in sizes])

    def counts(self) -> Costs:
        """Return the costs as counts of operations, which are the same on every run."""
        replica, level = self._replica, self._level
        with replica.head.resized_to(level.shape), replica.computing_at(level):
            counts = self.chain.counted_costs(self._batch)
        work = [sum(counts[node] for node in nodes) for nodes in self._segments()]
        return Costs(self.chain.cuts, work, [0] * len(self.chain.cuts))

    def check_storable(self, pipeline: Pipeline) -> None:
        """Refuse auxiliary variables that have no fixed sample to belong to, or no room."""
        train, tuning = self._problem.train, self._replica.tuning
        if not train.is_repeatable:
            raise CoarsefineError(
                f"The {pipeline.coupling} coupling stores a variable for each sample, but train is "
                "read afresh for each batch: it draws at random, is cut into patches, is a loader "
                "that makes its own batches, or the cache is off. Move the augmentation into "
                "augment, or use the streaming coupling."
            )
        size = sum(
            math.prod(
                stored_shape(pipeline, (train.count, *filtered_shape(cut, pipeline.downsample)))
            )
            * stored_dtype(cut.dtype).itemsize
            for cut in map(self.chain.find, pipeline.cuts)
        )
        size *= (
            2 if pipeline.size > 2 else 1
        )  # For a checkpoint, the first rank copies the others'.
        store = auxiliary_store(tuning, pipeline.size)
        if size > store.free_bytes and size > (free := store.free_on_disk()):
            raise CoarsefineError(
                f"The auxiliary variables need {size / 1e9:,.1f} GB, and {store.folder} has "
                f"{free / 1e9:,.1f} GB free. Raise downsample, cut where the features are smaller, "
                "point COARSEFINE_CACHE at a larger disk, or use the streaming coupling."
            )

    def _segments(self) -> list[list[fx.Node]]:
        ends = [0, *(cut.position + 1 for cut in self.chain.cuts), len(self.chain.nodes) - 1]
        return [self.chain.nodes[start:end] for start, end in pairwise(ends)]

    def _time(self) -> Any:
        """Return each segment's seconds, forward and backward."""
        replica, chain = self._replica, self.chain
        places = {chain.nodes[cut.position]: n for n, cut in enumerate(chain.cuts, 1)}
        forward, backward = np.full((2, len(places) + 2), np.nan)

        def mark(readings: Any, place: int, gradient: Tensor | None = None) -> None:
            synchronise(replica.device)
            readings[place] = now()

        def watch(node: fx.Node, value: Any) -> None:
            if node in places:
                mark(forward, places[node])
                if value.requires_grad:
                    value.register_hook(partial(mark, backward, places[node]))

        with replica.trial_step():
            mark(forward, 0)
            output = replica.in_training_precision(
                self._level, partial(chain.run, self._batch.map_inputs(Tensor.clone), watch)
            )
            loss = replica.loss(output, self._batch, self._level)
            mark(forward, -1)
            mark(backward, -1)
            loss.backward()
            mark(backward, 0)
        # The backward pass never reaches the cuts below the first weight that is trained.
        return np.diff(forward) - np.diff(np.fmin.accumulate(backward))

    def _update_seconds(self) -> Any:
        sizes = [
            sum(t.numel() for node in nodes for t in self.chain.tensors_at(node) if t.requires_grad)
            for nodes in self._segments()
        ]
        return self._replica.time_update() * np.array(sizes) / max(1, sum(sizes))
