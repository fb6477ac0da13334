"""The range of the training samples' values, by which a sample in other units is noticed."""

from collections.abc import Sequence

import numpy as np

from coarsefine.data.regions import Sample, excerpts
from coarsefine.data.rows import Array

QUANTILES = 0.05, 0.5, 0.95
MEASURED_SAMPLES, MEASURED_CELLS = 32, 2**16
SHIFTED = 0.5
"""A sample is shifted if most of its quantiles are so many deviations beyond those of training."""
WIDER, NARROW = 10, 0.05
"""It is on another scale if any is so far beyond them, or if it spreads over so little."""


def quantiles_of(sample: Sample) -> Array:
    """Return each channel's `QUANTILES`, of shape (channels, quantiles). NaN is left out."""
    parts = excerpts([sample], sample.ndim - 1, MEASURED_CELLS)
    channels = np.concatenate([part.reshape(len(part), -1) for _, part in parts], 1)
    known = (values[np.isfinite(values)].astype(np.float64) for values in channels)
    return np.array([np.quantile(x if len(x) else [0], QUANTILES) for x in known])


def quantile_range(samples: Sequence[Sample]) -> list[list[list[float]]]:
    """Return the lowest and the highest of the samples' quantiles."""
    found = np.array([*map(quantiles_of, samples)])
    return [found.min(0).tolist(), found.max(0).tolist()]


def unlike_training(
    sample: Sample,
    mean: Sequence[float],
    std: Sequence[float],
    known: Sequence[Sequence[Sequence[float]]] | None,
) -> str | None:
    """Return how a sample's values differ from training's, if they seem to be in other units.

    `known` is the `quantile_range` of the training samples, if the run has recorded it.
    """
    found, centre, deviation = quantiles_of(sample), np.c_[mean], np.c_[std]
    lowest, highest = np.array(known or [centre - 2 * deviation, centre + 2 * deviation])
    above, below = (found - highest) / deviation, (lowest - found) / deviation
    is_shifted = np.maximum(np.median(above, 1), np.median(below, 1)) > SHIFTED
    is_wider = np.maximum(above, below).max(1) > WIDER
    spread = (found[:, -1] - found[:, 0]) / deviation[:, 0]
    is_narrow = (spread > 0) & (spread < NARROW)
    if not (odd := np.flatnonzero(is_shifted | is_wider | is_narrow.all())).size:
        return None
    channel = int(odd[0])
    where = f" in channel {channel}" if len(found) > 1 else ""
    return (
        f"has values from about {found[channel, 0]:.4g} to {found[channel, -1]:.4g}{where}, "
        f"against {lowest[channel, 0]:.4g} to {highest[channel, -1]:.4g} in training"
    )
