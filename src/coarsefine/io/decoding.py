"""Decodes many files at once, and packs samples of differing shapes into one array."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from coarsefine.data.allocator import Allocator
from coarsefine.data.rows import Array
from coarsefine.io.formats import images
from coarsefine.runtime.threads import map_ahead, threads_for

T = TypeVar("T")
R = TypeVar("R")
TASK_BYTES, MOST_IN_A_TASK = 2**21, 64
"""A thread is given several small files at a time."""


def decode_all(decode: Callable[[T], R], files: Sequence[T], largest_bytes: int) -> Iterator[R]:
    """Yield what `decode` makes of each of `files`, in order."""
    step = max(1, min(MOST_IN_A_TASK, TASK_BYTES // largest_bytes))
    tasks = (files[start : start + step] for start in range(0, len(files), step))
    # Pillow's settings are global, so they are set once around all threads.
    with images.pillow_set_up():
        for done in map_ahead(lambda some: [*map(decode, some)], tasks, threads_for(largest_bytes)):
            yield from done


def all_or_none(found: Iterable[T | None]) -> list[T]:
    """Return all that is found, or nothing as soon as one is None."""
    listed = []
    for one in found:
        if one is None:
            return []
        listed.append(one)
    return listed


def packed(
    allocator: Allocator, samples: Iterator[Array], values: int, dtype: DTypeLike
) -> list[Array]:
    """Return the `values` of all samples in one flat array, and their shapes in another."""
    flat, shapes, filled = allocator.allocate((values,), dtype), [], 0
    for sample in samples:
        flat = allocator.widened(flat, filled, sample.dtype)
        flat[filled : filled + sample.size].reshape(sample.shape)[...] = sample
        filled += sample.size
        shapes.append(sample.shape)
    return [flat, np.array(shapes)]


def unpacked(flat: Array, shapes: Array) -> list[Array]:
    """Return views of the samples in the two arrays from `packed`."""
    listed = shapes.tolist()
    starts = [0, *accumulate(map(math.prod, listed))]
    return [flat[starts[n] : starts[n + 1]].reshape(shape) for n, shape in enumerate(listed)]
