"""A 64-bit hash of each sample's inputs, which finds it again under any name and in any order."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from coarsefine.data.regions import BLOCK_CELLS, WHOLE, Sample, samples_of, spread_blocks
from coarsefine.data.rows import Array, Rows, chunks
from coarsefine.grids.windows import blocks

TOTAL_VALUES, FEWEST_VALUES = 2**26, 2**12
"""A data set with more values has only a part of each sample hashed, but at least so many."""
ALL_VALUES, FEW_ALIKE = 2**40, 0.01
"""If more than this share of the samples are alike in that part, all their values are hashed."""


@dataclass(frozen=True)
class SplitRecord:
    """Which samples a run has trained on, and which it has held out."""

    hashed_values: int
    """The most values of one sample that went into its fingerprint."""
    trained: Array
    """The fingerprints, also those of the runs that this one started from."""
    held_out: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    val_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """Where the held-out samples were in the split that they came from."""


def empty_record(count: int, hash_all: Callable[[int], Array]) -> SplitRecord:
    """Return a record that hashes enough of `count` samples, which `hash_all` hashes."""
    values = max(FEWEST_VALUES, TOTAL_VALUES // count)
    found = hash_all(values)
    are_distinct = len(np.unique(found)) >= (1 - FEW_ALIKE) * len(found)
    return SplitRecord(values if are_distinct else ALL_VALUES, np.empty(0, np.uint64))


def of_arrays(samples: Rows | Sequence[Sample], most_values: int) -> Array:
    """Return a fingerprint for each sample. It does not depend on the dtype or memory format."""
    each: Iterable[Sample]
    if isinstance(samples, Sequence) or math.prod(samples.shape[1:]) > most_values:
        each = samples_of(samples)
    else:  # Whole samples are read faster many at a time.
        each = (sample for chunk in chunks(samples) for sample in chunk)
    return np.array([of_sample(sample, most_values) for sample in each], np.uint64)


def of_sample(sample: Sample, most_values: int) -> int:
    """Return a hash of a sample's shape and of its values, or of a spread of `most_values`."""
    channels, *grid = sample.shape or (1,)
    values = math.prod(sample.shape)
    if not grid or values <= min(most_values, BLOCK_CELLS):
        return _of_blocks(sample.shape, [np.asarray(sample[WHOLE])])
    if values > most_values:
        boxes = spread_blocks(tuple(grid), max(1, most_values // channels))
        excerpts = [sample[box] for box in boxes]
        # Sparse samples are blank in most places, and differ elsewhere.
        if any(excerpt.min() < excerpt.max() for excerpt in excerpts):
            return _of_blocks(sample.shape, excerpts)
    return _of_blocks(sample.shape, (sample[box] for box in blocks(tuple(grid), BLOCK_CELLS)))


def _of_blocks(shape: Sequence[int], parts: Iterable[Array]) -> int:
    digest = hashlib.sha256(str(tuple(shape)).encode())
    for part in parts:
        with np.errstate(over="ignore"):
            digest.update(
                np.ascontiguousarray(part, "<c8" if part.dtype.kind == "c" else "<f4").data
            )
    return int.from_bytes(digest.digest()[:8])
