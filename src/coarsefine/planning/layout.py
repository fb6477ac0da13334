"""Whether label maps share a layout, as street scenes do and aerial images do not."""

import math

import numpy as np

from coarsefine.data.regions import WHOLE
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.data.samples import Samples

FEWEST_SAMPLES, MOST_SAMPLES, MOST_CELLS = 4, 16, 2**24
POINTS = 4096
"""About so many cells of each map are compared."""


def layout_agreement(train: Samples) -> float:
    """Return Cohen's kappa between the label maps of different samples, stretched to one shape.

    It is 0 if a cell's place says nothing of its class, and 1 if all maps are alike. Samples that
    are too few or too large to compare also give 0.
    """
    dims = len(train.typical_grid)
    count = min(MOST_SAMPLES, train.count, MOST_CELLS // math.prod(train.typical_grid))
    if count < FEWEST_SAMPLES:
        return 0.0
    if train.patch is None:
        maps = list(train.peek(count).targets.cpu().numpy())
    else:
        maps = [train.cases[row].targets[WHOLE] for row in spaced_rows(train.count, count).tolist()]
    labels = np.stack([_points(np.asarray(one), dims) for one in maps])
    first, second = np.triu_indices(count, 1)
    observed = (labels[first] == labels[second]).mean()
    shares = np.stack([(labels == label).mean(1) for label in np.unique(labels)], 1)
    by_chance = (shares[first] * shares[second]).sum(1).mean()
    return float((observed - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0


def _points(labels: Array, dims: int) -> Array:
    """Return the labels at evenly spread points, which are as many for a map of any shape."""
    places = (np.arange(edge := round(POINTS ** (1 / dims))) + 0.5) / edge
    lines = [(places * length).astype(int) for length in labels.shape[-dims:]]
    return np.asarray(labels[(..., *np.ix_(*lines))].ravel())
