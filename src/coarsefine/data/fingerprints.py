"""A 64-bit hash of each sample's inputs, which finds it again under any name and in any order."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from coarsefine.data.regions import BLOCK_CELLS, WHOLE, Sample, samples_of, spread_blocks
from coarsefine.data.rows import Array, Rows, chunks
from coarsefine.grids.windows import blocks
from coarsefine.runtime.threads import map_ahead, threads_for

TOTAL_VALUES, FEWEST_VALUES = 2**26, 2**12
"""A data set with more values has only a part of each sample hashed, but at least so many."""
ALL_VALUES, FEW_ALIKE = 2**40, 0.01
"""If more than this share of the samples are alike in that part, all their values are hashed."""
FILE_PARTS = 16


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
    return np.array([_of_sample(sample, most_values) for sample in each], np.uint64)


def of_file(path: Path, most_values: int) -> int:
    """Return the fingerprint of a file's bytes, at four bytes to a value."""
    size, most = path.stat().st_size, 4 * most_values
    with path.open("rb") as file:
        if size <= most:
            return _number(hashlib.file_digest(file, "sha256").digest())
        digest = hashlib.sha256(str(size).encode())
        for part in range(FILE_PARTS):
            file.seek(part * size // FILE_PARTS)
            digest.update(file.read(most // FILE_PARTS))
    return _number(digest.digest())


def of_files(files: Sequence[Path], most_values: int) -> Array:
    found = map_ahead(lambda path: of_file(path, most_values), files, threads_for(FEWEST_VALUES))
    return np.fromiter(found, np.uint64, len(files))


def _of_sample(sample: Sample, most_values: int) -> int:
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
    return _number(digest.digest())


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:8])
