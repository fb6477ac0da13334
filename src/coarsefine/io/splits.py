"""Holding out validation samples where the data has no split of its own."""

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.io.catalogue import Part


def validation_mask(part: Part, fraction: float, seed: int) -> Array:
    """Return a mask of the validation samples. Each class gives its share, but never all."""
    order = np.random.default_rng(seed).permutation(part.count)
    groups = [order]
    if part.labels is not None:
        values, counts = np.unique(part.labels, return_counts=True)
        # Whole-number targets that seldom repeat are measurements, not classes.
        if part.has_classes or len(values) <= part.count / 2:
            ranked = order[np.argsort(part.labels[order], kind="stable")]
            groups = np.split(ranked, counts.cumsum()[:-1])
    held = np.zeros(part.count, bool)
    if fraction > 0:
        for group in groups:
            held[group[: min(len(group) - 1, max(1, round(fraction * len(group))))]] = True
    return held
