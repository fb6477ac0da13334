"""What a step costs and how many the budget buys, from `time = fixed + each × cells`."""

import math
from dataclasses import dataclass, replace

from coarsefine.config.budget import Budget
from coarsefine.planning.batch_size import LARGEST

NOISE_BATCHES = 3
"""The gradient's noise is taken to equal its signal in a batch of so many times the usual size."""
FEWEST_STEPS, FEWEST_BATCHES, MOST_GROWTH = 300, 8, 16
"""A batch grows only while the budget buys so many steps and an epoch has so many batches."""
MOST_LR_FACTOR = 2.0


@dataclass(frozen=True)
class Pace:
    """Costs are in seconds if they were timed, and otherwise in values that the model computes."""

    fixed: float
    """What a step costs however few cells it has: kernel launches, the update, and the exchange."""
    each: float
    """What each cell of input adds."""
    batch_size: int
    """The usual number of whole samples in a step."""
    may_change_batch: bool
    is_timed: bool
    epoch_size: int
    budget: Budget
    each_sample: float = 0.0
    """What each sample adds beside its cells: the work of gathering it, or of cutting it out."""

    def cost(self, cells: float, samples: int = 0) -> float:
        """Return that of a step with so many cells, in all its `samples` together."""
        return self.fixed + self.each * cells + self.each_sample * samples

    def affordable(self, cells: float, sample_cells: int) -> float:
        """Return how many samples of `sample_cells` cost as much as so many `cells` alone."""
        return cells / (sample_cells + self.each_sample / self.each)

    def cells_in(self, share: float) -> float:
        """Return the cells of a step that takes a `share` of the budget, if that is of seconds."""
        if not self.budget.timed:
            return math.inf
        return max(0.0, share * self.budget.amount - self.fixed) / self.each

    def steps(self, cells: float, batch_size: int) -> float:
        """Return how many steps the budget buys, on samples of so many cells each."""
        counted = self.budget.steps(self.epoch_size, batch_size)
        return counted or self.budget.amount / self.cost(cells * batch_size, batch_size)

    def best_batch(self, cells: int) -> int:
        """Return the batch size that learns fastest on samples of so many cells.

        The steps that training needs go as 1 + noise / batch (McCandlish et al., 2018). Times the
        cost of a step, that is least at a batch of the root of noise × fixed / each.
        """
        size = self.batch_size
        if not (self.may_change_batch and self.is_timed) or self.budget.unit == "steps":
            return size
        best = math.sqrt(NOISE_BATCHES * size * self.fixed / (self.each * cells + self.each_sample))
        most = min(math.sqrt(2) * best, MOST_GROWTH * size, self.epoch_size / FEWEST_BATCHES)
        while 2 * size <= most and self.steps(cells, 2 * size) >= FEWEST_STEPS:
            size *= 2
        return size

    def with_smaller_samples(self, share: float, largest: int = LARGEST) -> "Pace":
        """Return the pace for samples with a `share` of the cells.

        Its usual batch has as many cells as before, but grows to no more than `largest` samples.
        """
        size, most = self.batch_size, min(largest, self.batch_size / share, self.epoch_size)
        while self.may_change_batch and 2 * size <= most:
            size *= 2
        return replace(self, batch_size=size)

    def lr_factor(self, batch_size: int) -> float:
        """Return the factor on the learning rate, which rises with the root of the batch."""
        return min(MOST_LR_FACTOR, math.sqrt(batch_size / self.batch_size))
