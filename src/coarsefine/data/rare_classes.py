"""Where the rare classes of label maps lie: those that are not their map's commonest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import track

from coarsefine.data.allocator import Allocator
from coarsefine.data.disk_cache import Key
from coarsefine.data.regions import BLOCK_CELLS, Sample
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.data.store import Store
from coarsefine.grids.windows import blocks
from coarsefine.runtime.threads import map_ahead, threads_for

PLACES_IN_BLOCK, PLACES = 64, 1024
"""How many cells of each class are noted in a block of a label map, and kept for the whole map."""
EVERY = 3
"""Every so many patches or windows of a label map, one lies on a rare class."""
JITTER = 0.25
"""That class is up to this share of the edge from the middle, or a model would learn its place."""


def search(labels: Sample, dims: int, ignore_index: int) -> Array:
    """Read a whole label map. Return a row of (class, *coordinates) for some rare cells."""
    counts: Counter[int] = Counter()
    places = defaultdict(list)
    for box in blocks(labels.shape[-dims:], BLOCK_CELLS):
        block = np.asarray(labels[box])
        block = block.reshape(block.shape[-dims:])
        corner = [part.start for part in box[1:]]
        for label, count, some in _classes_in(block):
            counts[label] += count
            places[label].append(np.stack(np.unravel_index(some, block.shape), 1) + corner)
    del counts[ignore_index]
    rows = [np.empty((0, 1 + dims))]
    for label in sorted(label for label, _ in counts.most_common()[1:]):
        cells = np.concatenate(places[label])
        rows.append(np.insert(cells[spaced_rows(len(cells), PLACES)], 0, label, axis=1))
    return np.concatenate(rows).astype(np.int32)


def by_class(found: Array) -> list[Array]:
    """Return the coordinates of each class in a result of `search`."""
    return [found[found[:, 0] == label, 1:] for label in np.unique(found[:, 0])]


def corner(classes: Sequence[Array], draws: Array, size: Sequence[int], scale: Array) -> Array:
    """Return where a region of `size` starts if it lies on one of the cells of `classes`.

    `draws` are numbers in [0, 1): for the class, for its cell, and one for each axis. `scale` is
    the region's cells for each cell of the map. The region may stick out of the sample.
    """
    cells = classes[int(draws[0] * len(classes))]
    from_cell = np.multiply(size, 0.5 + JITTER * (2 * draws[2:] - 1))
    return np.asarray(cells[int(draws[1] * len(cells))] * scale - from_cell)


def search_once(
    maps: Sequence[Sample], dims: int, ignore_index: int, store: Store, key: Key
) -> list[Array]:
    """Return what `search` finds in each map, or found in an earlier run."""

    def make(_: Allocator) -> list[Array]:
        one = partial(search, dims=dims, ignore_index=ignore_index)
        each: Iterable[Array] = map_ahead(one, maps, threads_for(BLOCK_CELLS))
        if (console := Console(stderr=True)).is_terminal:
            each = track(each, "Finding rare classes", len(maps), console=console, transient=True)
        found = list(each)
        return [np.concatenate(found), np.cumsum([len(rows) for rows in found])]

    rows, ends = store.cached_arrays(key.part("rare classes").given(ignore_index), 0, make)
    return np.split(rows, ends[:-1])


def _classes_in(block: Array) -> list[tuple[int, int, Array]]:
    """Return each class with its number of cells, and the flat indices of some of them."""
    if (lowest := block.min()) == block.max():  # Most blocks of a large map are background.
        return [(int(lowest), block.size, spaced_rows(block.size, PLACES_IN_BLOCK))]
    # A map has far fewer runs of equal cells than cells, so each class is looked for among those.
    flat, classes = block.ravel(), []
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size)
    labels, lengths = flat[ends - 1], np.diff(ends, prepend=0)
    for label in np.unique(labels).tolist():
        runs = np.flatnonzero(labels == label)
        totals = lengths[runs].cumsum()
        chosen = spaced_rows(count := int(totals[-1]), PLACES_IN_BLOCK)
        places = np.searchsorted(totals, chosen, side="right")
        classes.append((label, count, ends[runs[places]] - totals[places] + chosen))
    return classes
