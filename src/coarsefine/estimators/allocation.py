"""How many samples each level of a multilevel estimate gets, and how many levels pay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from coarsefine.grids.level import Grid, Level

MAX_MULTIPLE, MAX_MEMORY = 64, 2
"""No batch has more than these multiples of the finest one's samples, and of its cost."""
WORTHWHILE = 0.8
"""Coarser levels are used only if they promise to cut the effort to this share, since the
variances come from a handful of batches."""


@dataclass(frozen=True)
class Measurement:
    """The gradient's variance and cost at each level.

    Variances are one sample's, summed over the weights. Costs are one sample's too.

    Both are relative to those of the finest level's gradient, which comes first in each list.
    """

    signal: float
    """The squared length of the mean gradient."""
    variances: list[float]
    differences: list[float]
    """The variance of each level's gradient less the next coarser one's."""
    costs: list[float]
    overhead: float
    """What a pass costs whatever its batch."""
    drawing: float
    """What it costs to fetch, corrupt and augment a sample."""

    def averaged(self, earlier: "Measurement") -> "Measurement":
        """Return this with its signal and variances averaged with an earlier measurement's."""

        def means(new: list[float], old: list[float]) -> list[float]:
            return [(a + b) / 2 for a, b in zip(new, old, strict=True)]

        return replace(
            self,
            signal=(self.signal + earlier.signal) / 2,
            variances=means(self.variances, earlier.variances),
            differences=means(self.differences, earlier.differences),
        )

    def terms(self, count: int) -> list[tuple[float, float]]:
        """Return the variance and the cost of each term of an estimate over `count` levels."""
        variances = [*self.differences[: count - 1], self.variances[count - 1]]
        costs = [sum(self.costs[:count][index : index + 2]) for index in range(count)]
        return [(v, cost + self.drawing) for v, cost in zip(variances, costs, strict=True)]

    def step_cost(self, batch_size: int, multiples: Sequence[int], chunked: bool) -> float:
        """Return the cost of a step whose batches are `multiples` of `batch_size`."""
        pairs = zip(multiples, self.terms(len(multiples)), strict=True)
        passes = len(multiples) - 1 + sum(chunk_counts(multiples, chunked))
        return passes * self.overhead + batch_size * sum(m * cost for m, (_, cost) in pairs)

    def effort(self, batch_size: int, multiples: Sequence[int], chunked: bool) -> float:
        """Return a number in proportion to the time that some progress takes.

        A step achieves signal / (signal + variance) of what one on the exact gradient would
        (McCandlish et al., 2018). So removing variance that is already small gains nothing.
        """
        pairs = zip(multiples, self.terms(len(multiples)), strict=True)
        variance = sum(v / (m * batch_size) for m, (v, _) in pairs)
        return self.step_cost(batch_size, multiples, chunked) * (self.signal + variance)


def allocate(measured: Measurement, batch_size: int, chunked: bool) -> tuple[int, ...]:
    """Return each level's batch over the finest's, for the levels that pay."""
    options = [
        batch_multiples(measured, batch_size, count) for count in range(1, len(measured.costs) + 1)
    ]
    best = min(options, key=lambda multiples: measured.effort(batch_size, multiples, chunked))
    alone = measured.effort(batch_size, (1,), chunked)
    return best if measured.effort(batch_size, best, chunked) < WORTHWHILE * alone else (1,)


def batch_multiples(measured: Measurement, batch_size: int, count: int) -> tuple[int, ...]:
    """Return multiples in proportion to sqrt(variance / cost), each divisible by the one before."""
    (variance, cost), *coarser = measured.terms(count)
    settled_cost = batch_size * cost + (2 * count - 1) * measured.overhead
    settled_variance = max(measured.signal + variance / batch_size, 1e-12)
    multiples = [1]
    for (variance, cost), level_cost in zip(coarser, measured.costs[1:], strict=False):
        ideal = math.sqrt(settled_cost / settled_variance * variance / cost) / batch_size
        ratio = min(
            round(ideal / multiples[-1]),
            int(min(MAX_MULTIPLE, MAX_MEMORY / level_cost)) // multiples[-1],
        )
        multiples.append(multiples[-1] * max(1, ratio))
    return tuple(multiples)


def chunk_counts(multiples: Sequence[int], chunked: bool) -> list[int]:
    """Return how many passes each level's batch takes, if they are the finer term's size."""
    finer = [1, *multiples]
    return [m // before if chunked else 1 for m, before in zip(multiples, finer, strict=False)]


def work_units(levels: Sequence[Level], batches: Sequence[int], full: Grid) -> float:
    """Return a step's work. Each batch but the last is also computed on the next coarser level."""
    units = [level.work_units(full) for level in levels[: len(batches)]]
    return sum(size * sum(units[index : index + 2]) for index, size in enumerate(batches))
