"""Checksums of a whole data set. Checkpoints store them, so their values must never change."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from coarsefine.data.cases import Case
from coarsefine.data.regions import WHOLE, excerpts
from coarsefine.data.rows import CHUNK_VALUES, Array, LazyArray, Rows, spaced_rows, take

HELD_VALUES, READ_VALUES = 2**28, 2**25
"""How many values a checksum covers, of an array in memory and of one in files."""
FEWEST_SAMPLES = 8


def of_cases(cases: Sequence[Case], on_grid: Sequence[bool], thorough: bool) -> str:
    """Return a checksum of every shape, and of values spread over the cases.

    `on_grid` says which of their entries lie on a grid.
    """
    total = zlib.crc32(np.array([case.grid for case in cases], "<i8").data)
    most = READ_VALUES if thorough else CHUNK_VALUES
    for place, has_grid in enumerate(on_grid):
        samples = [case.parts[place] for case in cases]
        if has_grid:
            blocks = (block for _, block in excerpts(samples, len(cases[0].grid), most))
        else:
            blocks = (sample[WHOLE] for sample in samples)
        total = _continued(total, blocks)
    return f"{total:08x}"


def of_array(array: Rows, thorough: bool) -> str:
    """Return a checksum of all samples where that takes seconds, else of some spread over them."""
    size, count = max(1, array.size // len(array)), FEWEST_SAMPLES
    if thorough:
        count = max(count, (READ_VALUES if isinstance(array, LazyArray) else HELD_VALUES) // size)
    rows = spaced_rows(len(array), count)
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * size // CHUNK_VALUES))
    return f"{_continued(0, (take(array, some) for some in chunks)):08x}"


def _continued(total: int, blocks: Iterable[Array]) -> int:
    for block in blocks:
        total = zlib.crc32(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data, total)
    return total
