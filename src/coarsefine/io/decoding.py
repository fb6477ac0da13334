"""Decodes many files at once, and packs samples of differing shapes into one array."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from coarsefine.data.allocator import Allocator
from coarsefine.data.fingerprints import FEWEST_VALUES, of_sample
from coarsefine.data.rows import Array
from coarsefine.io import small_pictures
from coarsefine.io.formats import images
from coarsefine.runtime.threads import map_ahead, threads_for

T = TypeVar("T")
R = TypeVar("R")
TASK_BYTES, MOST_IN_A_TASK = 2**21, 64
"""A thread is given several small files at a time."""
LOOKED_AT, FILES_IN_A_TASK = 8, 256
MANY_FILES = 8192
"""More small pictures than this repay the start of worker processes."""


class Decoded(NamedTuple):
    cells: Array
    """Channels first."""
    fingerprint: int | None
    """It is known if the picture is so small that all its values are always hashed."""


def decode_all(decode: Callable[[T], R], files: Sequence[T], largest_bytes: int) -> Iterator[R]:
    """Yield what `decode` makes of each of `files`, in order."""
    step = max(1, min(MOST_IN_A_TASK, TASK_BYTES // largest_bytes))
    tasks = (files[start : start + step] for start in range(0, len(files), step))
    # Pillow's settings are global, so they are set once around all threads.
    with images.pillow_set_up():
        for done in map_ahead(lambda some: [*map(decode, some)], tasks, threads_for(largest_bytes)):
            yield from done


def decode_small(files: Sequence[Path], most_bytes: int) -> dict[Path, Decoded]:
    """Return the small, plain pictures among `files`, up to about `most_bytes`."""
    decoded: dict[Path, Decoded] = {}
    paths, workers = [*map(str, files)], threads_for(1)
    if not any(small_pictures.decode(paths[:: len(paths) // LOOKED_AT + 1])):
        return decoded
    starts = range(0, len(paths), FILES_IN_A_TASK)
    tasks = (paths[start : start + FILES_IN_A_TASK] for start in starts)
    pool = None
    if workers > 1 and len(paths) > MANY_FILES:
        import loky  # Most runs can spare its import.

        pool = loky.ProcessPoolExecutor(workers)
    with images.pillow_set_up():
        results = map_ahead(small_pictures.decode, tasks, 2 * workers if pool else workers, pool)
        with closing(results):
            for file, picture in zip(files, chain.from_iterable(results), strict=True):
                if picture is not None:
                    height, width, channels, values = picture
                    shape, strides = (channels, height, width), (1, width * channels, channels)
                    cells = np.ndarray(shape, np.uint8, values, 0, strides)
                    # This is hashed while the workers decode the next.
                    is_whole = len(values) <= FEWEST_VALUES
                    fingerprint = of_sample(cells, FEWEST_VALUES) if is_whole else None
                    decoded[file] = Decoded(cells, fingerprint)
                    if (most_bytes := most_bytes - len(values)) < 0:
                        break
    return decoded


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
