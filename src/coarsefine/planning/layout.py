"""Whether label maps share a layout, as street scenes do and aerial images do not."""

import math
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from coarsefine.data.regions import WHOLE
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.data.samples import Samples

FEWEST_SAMPLES, MOST_SAMPLES, MOST_CELLS = 4, 16, 2**24
POINTS = 1024
"""About so many cells of each map are compared."""


def layout_agreement(train: Samples, ignore_index: int) -> float:
    """Return Cohen's kappa between the label maps of different samples, stretched to one shape.

    It is 0 if a cell's place says nothing of its class, and 1 if all maps are alike. Unlabelled
    cells do not count. Samples that are too few or too large to compare also give 0.
    """
    grid = train.typical_grid
    count = min(MOST_SAMPLES, train.count, MOST_CELLS // math.prod(grid))
    if count < FEWEST_SAMPLES:
        return 0.0
    maps = [_points(one, len(grid)) for one in islice(_label_maps(train, count), count)]
    agreeing = by_chance = compared = 0.0
    for one, other in combinations(maps, 2):
        is_known = (one != ignore_index) & (other != ignore_index)
        first, second = one[is_known], other[is_known]
        labels, counts = np.unique(first, return_counts=True)
        agreeing += np.count_nonzero(first == second)
        by_chance += counts @ (second == labels[:, None]).sum(1) / max(1, len(first))
        compared += len(first)
    return float((agreeing - by_chance) / (compared - by_chance)) if by_chance < compared else 0.0


def _label_maps(train: Samples, count: int) -> Iterator[Array]:
    """Yield the whole maps of at least `count` different samples."""
    if train.patch is None:
        for batch in train.ordered(1, most=count):
            yield from batch.targets.cpu().numpy()
    else:
        for row in spaced_rows(train.count, count).tolist():
            yield np.asarray(train.cases[row].targets[WHOLE])


def _points(labels: Array, dims: int) -> Array:
    """Return the labels at evenly spread points, which are as many for a map of any shape."""
    places = (np.arange(edge := round(POINTS ** (1 / dims))) + 0.5) / edge
    lines = [(places * length).astype(int) for length in labels.shape[-dims:]]
    return np.asarray(labels[(..., *np.ix_(*lines))].ravel())
