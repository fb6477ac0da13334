"""Single samples of any size, of which only the region that is needed is read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from coarsefine.data.rows import (
    CHUNK_VALUES,
    Array,
    LazyArray,
    Rows,
    Slices,
    spaced_rows,
    spread_subset,
)
from coarsefine.grids.level import Grid
from coarsefine.grids.windows import Box, blocks, box_of

BLOCK_CELLS = 2**22
SPREAD_SAMPLES, SPREAD_BLOCKS, GOLDEN_RATIO = 128, 256, (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class LazySample:
    """One sample that stays in its file. It is indexed by a `Box`."""

    read: Callable[[Slices], Array]
    """Takes a slice for each axis."""
    shape: tuple[int, ...]
    dtype: np.dtype
    coarser: Callable[[], Sequence["LazySample"]] = list
    """Finds the block means of it that the file also holds."""

    @cached_property
    def stored_levels(self) -> dict[Grid, "LazySample"]:
        """Those coarser copies, by how many times coarser each axis is."""
        return {
            tuple(round(a / b) for a, b in zip(self.shape, level.shape, strict=True))[1:]: level
            for level in self.coarser()
        }

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, box: Box) -> Array:
        trailing = box[1:]
        parts = (slice(None),) * (self.ndim - len(trailing)) + trailing
        ends = (part.indices(edge)[:2] for part, edge in zip(parts, self.shape, strict=True))
        return np.asarray(self.read(tuple(slice(*pair) for pair in ends)))


Sample = Array | LazySample
WHOLE: Box = (...,)


def samples_of(rows: Rows | Sequence[Sample]) -> list[Sample]:
    """Return the samples of a stacked array one by one, without reading any."""
    if isinstance(rows, LazyArray):
        shape = rows.shape[1:]
        return [
            LazySample(partial(rows.region, row), shape, rows.dtype) for row in range(len(rows))
        ]
    return list(rows)


def with_values(sample: Sample, change: Callable[[Array], Array]) -> LazySample:
    """Return `sample` with `change`, which treats each cell alike, applied as it is read."""
    dtype = change(np.zeros(1, sample.dtype)).dtype
    return LazySample(lambda parts: change(sample[box_of(parts)]), sample.shape, dtype)


def decimated(labels: Sample, grid: Grid) -> Sample:
    """Return a label map on another grid, with the label under each new cell's centre."""
    if labels.shape == grid:
        return labels

    def read(parts: Slices) -> Array:
        lines = [
            (2 * np.arange(part.start, part.stop) + 1) * old // (2 * new)
            for part, old, new in zip(parts, labels.shape, grid, strict=True)
        ]
        region = labels[box_of(slice(line[0], line[-1] + 1) for line in lines)]
        return np.asarray(region[np.ix_(*(line - line[0] for line in lines))])

    return LazySample(read, grid, labels.dtype)


def transposed(sample: LazySample, axes: Sequence[int | None]) -> LazySample:
    """Return `sample` with its axes in the order `axes`.

    None adds an axis of length one. An axis that is not named is dropped, after its first cell.
    """
    named = [axis for axis in axes if axis is not None]
    order = [*named, *(axis for axis in range(sample.ndim) if axis not in named)]

    def read(parts: Slices) -> Array:
        wanted = dict(zip(axes, parts, strict=True))
        cells = sample.read(tuple(wanted.get(axis, slice(0, 1)) for axis in range(sample.ndim)))
        return np.transpose(cells, order).reshape([part.stop - part.start for part in parts])

    shape = tuple(1 if axis is None else sample.shape[axis] for axis in axes)
    return replace(sample, read=read, shape=shape)


def spread_blocks(grid: Grid, most_cells: int) -> list[Box]:
    """Return blocks that cover `grid`, or a spread of them that has about `most_cells`."""
    boxes = blocks(grid, min(BLOCK_CELLS, most_cells))
    count = math.ceil(len(boxes) * most_cells / math.prod(grid))
    # The corners of a scan are often empty, so a few blocks are taken from further in.
    chosen = (np.arange(min(count, len(boxes))) + 0.5) * len(boxes) / min(count, len(boxes))
    return [boxes[int(number)] for number in chosen]


def spread_cells(array: Rows) -> Array:
    """Return values from many samples of a stacked array, as (samples, channels, ...).

    Of large samples only a part each is taken, from ever other places, and those make one row.
    """
    rows = spaced_rows(len(array), SPREAD_SAMPLES)
    if array.ndim < 3 or len(rows) * math.prod(array.shape[1:]) <= 2 * CHUNK_VALUES:
        return spread_subset(array)
    each = math.ceil(SPREAD_BLOCKS / len(rows))
    boxes = blocks(array.shape[2:], max(1, 2 * CHUNK_VALUES // (len(rows) * each * array.shape[1])))
    places = (np.arange(len(rows) * each) * GOLDEN_RATIO % 1 * len(boxes)).astype(int)
    parts = []
    for row, own in zip(rows.tolist(), places.reshape(len(rows), each).tolist(), strict=True):
        sample: Sample
        if isinstance(array, LazyArray) and array.read_region is not None:
            sample = LazySample(partial(array.region, row), array.shape[1:], array.dtype)
        else:
            sample = array[row : row + 1][0]
        parts += [np.asarray(sample[boxes[place]]).reshape(array.shape[1], -1) for place in own]
    return np.concatenate(parts, 1)[None]


def excerpts(samples: Sequence[Sample], dims: int, most_cells: int) -> Iterator[tuple[int, Array]]:
    """Yield all of `samples` in blocks, or about `most_cells` spread over them, with their rows."""
    sizes = [math.prod(sample.shape[-dims:]) for sample in samples]
    share = min(1, most_cells / sum(sizes))
    rows = spaced_rows(len(samples), max(math.ceil(share * len(samples)), 32))
    share = min(1, most_cells / sum(sizes[row] for row in rows))
    for row in rows.tolist():
        sample = samples[row]
        for box in spread_blocks(sample.shape[-dims:], math.ceil(share * sizes[row])):
            yield row, np.asarray(sample[box])
