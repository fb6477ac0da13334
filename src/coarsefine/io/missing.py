"""Missing cells. Whatever marks them in a file, they are NaN from there on.

Resampling leaves them out, the preprocessor fills those of inputs with their channel's mean, and
those of targets count in no loss or metric.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.columns import masked
from coarsefine.data.regions import excerpts, samples_of
from coarsefine.data.rows import Array, LazyArray, Rows, Slices, is_channels_last, take
from coarsefine.io.catalogue import PADDING, Catalogue, Split, spatial_axes
from coarsefine.io.description import Description
from coarsefine.io.preprocessing import is_missing

LOOKED_AT_CELLS = 2**23


def nodata_of(options: ReadOptions, like: Description | None) -> float | None:
    """Return the value of missing cells, which may be NaN, or None if none are expected."""
    return like.missing_value if options.nodata is None and like else options.nodata


def finite_or_none(nodata: float | None) -> float | None:
    """Return the value of missing cells as a run records it. What is not finite needs no record."""
    return nodata if nodata is not None and math.isfinite(nodata) else None


def as_nan(cells: Array, *values: float) -> Array:
    """Return floats, with NaN where `cells` are not finite or have one of `values`."""
    dtype = np.float64 if cells.dtype.name == "float64" else np.float32
    result = np.array(cells, dtype)
    for value in values:
        result[is_missing(result, value)] = np.nan
    return result


def with_nan(array: Rows, nodata: float) -> LazyArray:
    """Return `array` with `as_nan` applied as it is read, and with no check for NaN."""
    whole = tuple(slice(0, edge) for edge in array.shape[1:])

    def region(row: int, parts: Slices) -> Array:
        cells = array.region(row, parts) if isinstance(array, LazyArray) else array[row][parts]
        return as_nan(cells, nodata)

    def read(rows: Array) -> Array:
        if isinstance(array, LazyArray) and len(rows):  # Only whole rows are checked by a reader.
            return np.stack([region(row, whole) for row in rows.tolist()])
        return as_nan(take(array, rows), nodata)

    in_files = array.in_files if isinstance(array, LazyArray) else isinstance(array, np.memmap)
    dtype = as_nan(np.zeros(1, array.dtype)).dtype
    return LazyArray(read, array.shape, dtype, is_channels_last(array), region, in_files)


def with_missing_cells(catalogue: Catalogue, has_label_maps: bool) -> Catalogue:
    """Return a catalogue whose inputs may hold NaN. A cell with no input at all has no label."""

    def changed(split: Split) -> Split:
        inputs, targets = split
        if isinstance(inputs, np.ndarray):
            inputs = with_nan(inputs, math.nan)
        return inputs, masked(targets, inputs, PADDING) if has_label_maps else targets

    def load(read: Callable[[Array], Split], rows: Array) -> Split:
        return changed(read(rows))

    parts = {name: replace(p, load=partial(load, p.load)) for name, p in catalogue.parts.items()}
    return replace(catalogue, parts=parts, padded=catalogue.padded or has_label_maps)


def has_recurring_nan(split: Split) -> bool:
    """Return whether several samples are partly NaN. NaN in one alone is likelier to be damage."""
    dims = spatial_axes(split)
    columns = [samples_of(column) for column in split if column.ndim > dims]
    rows = {
        row
        for samples in columns
        for row, block in excerpts(samples, dims, LOOKED_AT_CELLS)
        if 0 < np.isnan(block).mean() < 1
    }
    return len(rows) >= min(2, len(columns[0]))
