"""A column is one input or target of all samples: a stacked array, or samples of any sizes.

The functions here take either, so that the readers of files need not know which they have.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coarsefine.data.regions import (
    LazySample,
    Sample,
    excerpts,
    samples_of,
    spread_cells,
    with_values,
)
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    Slices,
    chunks,
    mapped,
    subset,
    take,
    with_channel_axis,
)
from coarsefine.grids.windows import box_of

MEASURED_CELLS = 2**23
"""How many cells of a list of samples make up a spread of its values."""


@dataclass(frozen=True)
class SampleList(Sequence[Sample]):
    """Samples that keep their own sizes. `ndim` and `size` are as if they were stacked."""

    samples: Sequence[Sample]
    names: Sequence[str]
    """What messages call each sample."""
    originals: Sequence[Sample] | None = None
    """Targets that have been resampled, on their own grids. They are scored there."""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: Any) -> Any:
        return self.samples[row]

    @property
    def dtype(self) -> np.dtype:
        return self.samples[0].dtype

    @property
    def ndim(self) -> int:
        return 1 + self.samples[0].ndim

    @property
    def size(self) -> int:
        return sum(math.prod(sample.shape) for sample in self.samples)


Column = Rows | SampleList


def stacked(column: Column) -> Rows:
    """Return a column from which no patches are cut, as the array that it is."""
    assert not isinstance(column, SampleList)
    return column


def original_samples(column: Column) -> Sequence[Sample]:
    """Return each sample on the grid that it has in its file, without reading any."""
    if isinstance(column, SampleList):
        return column.originals or column.samples
    return samples_of(column)


def some_samples(column: Column, rows: Array) -> list[Sample]:
    """Return the samples with the ascending numbers `rows`. Large ones are not read."""
    if isinstance(column, SampleList):
        return [column[row] for row in rows]
    return samples_of(subset(column, rows))


def blocks_of(column: Column, dims: int, most_cells: int) -> Iterator[Array]:
    """Yield the original values piece by piece. Of a list, yield at most about `most_cells`."""
    if isinstance(column, SampleList):
        return (block for _, block in excerpts(original_samples(column), dims, most_cells))
    return chunks(column)


def spread_values(column: Column, dims: int) -> Array:
    """Return values from many samples on `dims` spatial axes, as (samples, channels, ...)."""
    if isinstance(column, SampleList):
        blocks = excerpts(column, dims, MEASURED_CELLS)
        flat = [block.reshape(*block.shape[:-dims], -1) for _, block in blocks]
        return np.atleast_2d(np.concatenate(flat, -1))[None]
    lacks_channels = dims > 1 and column.ndim == dims + 1
    return spread_cells(with_channel_axis(column) if lacks_channels else column)


def map_values(column: Column, change: Callable[[Array], Array]) -> Column:
    """Return `column` with `change`, which treats each cell alike, applied as it is read."""
    if isinstance(column, SampleList):
        return _map_samples(column, lambda _, sample: with_values(sample, change))
    return mapped(column, change)


def masked(labels: Column, inputs: Column, fill: int) -> Column:
    """Return label maps that have `fill` in the cells where all channels of `inputs` are NaN."""
    dims = inputs.ndim - 2

    def change(values: Array, cells: Array) -> Array:
        missing = np.isnan(cells).all(-dims - 1).reshape(values.shape)
        return np.where(missing, fill, values.astype(np.promote_types(values.dtype, np.int16)))

    def change_sample(row: int, sample: Sample) -> Sample:
        def read(parts: Slices) -> Array:
            return change(sample[box_of(parts)], each_input[row][box_of(parts)])

        if sample.shape != each_input[row].shape[1:]:
            return sample
        return LazySample(read, sample.shape, np.promote_types(sample.dtype, np.int16))

    if isinstance(labels, SampleList):
        each_input = samples_of(inputs)
        return _map_samples(labels, change_sample)
    array = stacked(inputs)
    if labels.size * array.shape[1] != array.size:
        return labels
    dtype = np.promote_types(labels.dtype, np.int16)
    return LazyArray(
        lambda rows: change(take(labels, rows), take(array, rows)), labels.shape, dtype
    )


def _map_samples(column: SampleList, change: Callable[[int, Sample], Sample]) -> SampleList:
    def changed(samples: Sequence[Sample]) -> list[Sample]:
        return [change(row, sample) for row, sample in enumerate(samples)]

    originals = column.originals and changed(column.originals)
    return replace(column, samples=changed(column.samples), originals=originals)
