"""Finds the samples to predict for, in a file of arrays or in files of one sample each."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.entry import Entry
from coarsefine.data.rows import Array, Rows
from coarsefine.data.sources import as_rows, check_counts, check_finite, columns_of
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns
from coarsefine.errors import CoarsefineError
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io import formats, paths
from coarsefine.io.arrays import netcdf_files
from coarsefine.io.arrays.axes import axis_like, channels_first
from coarsefine.io.folders import case_channels, decathlon
from coarsefine.io.folders.mask_layouts import masks_among
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.stacking import Stacking
from coarsefine.io.formats import dicom, npy
from coarsefine.io.layouts import array_reader
from coarsefine.io.missing import with_nan
from coarsefine.io.paths import all_files, unread_format, warn_of_unread


def several_inputs(given: Any, trained: TrainedRun) -> Columns | None:
    """Return the arrays in a tuple or a dict of inputs, or None if it is one plain batch."""
    if (known := trained.data.inputs) is None:  # The run has not recorded them.
        columns = columns_of((given, np.zeros(0)), "inputs")
        values, entries = columns.values[:-1], columns.entries[:-1]
    else:
        entries = tuple(Entry("input", one["kind"], one["key"]) for one in known)
        values = (given,) if entries[0].key is None else _in_order(given, entries)
    if entries[0].key is None:
        return None
    arrays = tuple(as_rows(x, entry.title) for x, entry in zip(values, entries, strict=True))
    check_counts(arrays, entries, "The batch")
    for array, entry in zip(arrays, entries, strict=True):
        check_finite(array, entry.title)
    return Columns(arrays, entries)


def _in_order(given: Any, entries: Sequence[Entry]) -> tuple[Any, ...]:
    named = dict(enumerate(given)) if isinstance(given, tuple | list) else given
    keys = [entry.key for entry in entries]
    if not isinstance(named, Mapping) or named.keys() != set(keys):
        form = f"a tuple of {len(keys)} inputs"
        if isinstance(keys[0], str):
            form = f"a dict of the inputs {', '.join(map(repr, keys))}"
        raise CoarsefineError(f"The run was trained on {form}. Give the predictor the same.")
    return tuple(named[key] for key in keys)


def check_path(path: Path, trained: TrainedRun) -> None:
    trained.check_one_input()
    if not path.exists():
        raise CoarsefineError(f"{path} does not exist. Check the path to the input.")


def is_stacked(path: Path, trained: TrainedRun) -> bool:
    """Return whether `path` holds arrays with an axis for samples."""
    data = trained.data
    if not holds_arrays(path):
        return False
    return not (
        data.task.spatial and is_one_sample(path, trained, unless_a_stack=not data.corruption)
    )


def holds_arrays(path: Path) -> bool:
    """Return whether `path` holds stacked arrays, and not one file for each sample."""
    return array_reader(path) is not None


def is_one_sample(path: Path, trained: TrainedRun, unless_a_stack: bool = False) -> bool:
    """Return whether `path` is a .npy file with no axis for samples.

    An axis of length one is taken for a single channel, or with `unless_a_stack` for the samples.
    """
    if path.suffix.lower() != ".npy":
        return False
    shape = npy.load(path).shape
    channels, *grid = trained.data.input_shape
    has_channels = trained.reading.channel_axis != "none" and channels in (*shape[:1], *shape[-1:])
    if unless_a_stack and channels == 1:
        has_channels = False
    sample_ndim = len(grid) + 1 if has_channels else len(grid)
    return len(shape) <= sample_ndim


def stacked_inputs(path: Path, trained: TrainedRun) -> tuple[Rows, str, list[str]]:
    """Return the inputs in a file of arrays, its channel axis, and the samples' names."""
    reader = array_reader(path)
    assert reader is not None
    inputs, names = reader.inputs_in(path, trained.reading.input_key, trained.data)
    if (nodata := trained.data.missing_value) is not None:
        inputs = with_nan(inputs, nodata)
    axis = axis_like(inputs, trained.data, trained.reading.channel_axis)
    inputs = channels_first(inputs, axis)
    if len(inputs) == 0:
        raise CoarsefineError(f"{path} holds no samples. Check the file.")
    if nodata is None:
        check_finite(inputs, f"inputs in {path}")
    return inputs, axis, names or [str(row) for row in range(len(inputs))]


def as_stored(results: Iterator[Array], path: Path, trained: TrainedRun) -> Iterator[Array]:
    """Return the results for `stacked_inputs`, with each map lying as its sample does in `path`."""
    if not (trained.data.task.spatial and array_reader(path) is netcdf_files):
        return results
    return netcdf_files.as_stored(path, trained.reading.input_key, trained.data, results)


def input_files(path: Path, trained: TrainedRun) -> dict[Path, Path]:
    """Return each sample's file, mapped to its path relative to `path`.

    For a model of images, each slice of a DICOM series is a sample.
    """
    files = all_files(path) if formats.is_folder(path) else [path]
    if len(trained.data.input_shape[1:]) == 2:
        files = [one for f in files for one in (dicom.files_of(f) if dicom.is_series(f) else [f])]
    if formats.is_folder(path):
        suffixes = formats.commonest(map(formats.suffix, files))
        files = [file for file in files if formats.suffix(file) in suffixes]
    if not files or formats.suffix(files[0]) not in formats.SUFFIXES:
        raise CoarsefineError(
            unread_format(path)
            or f"Found no images in {path}, and no volumes, recordings or files of arrays. Check "
            "the path."
        )
    if formats.is_folder(path):
        warn_of_unread(path, [*files, *{file.parent for file in files}])
    return {file: file.relative_to(path.parent if file == path else path) for file in files}


def open_files(path: Path, trained: TrainedRun) -> tuple[dict[Path, Path], Stacking]:
    """Return each sample's file with its name within `path`, and how they become samples."""
    names, data, channels = input_files(path, trained), trained.data, None
    if trained.reading.channel_names and path in names:  # The other channels lie beside it.
        beside = [f for f in paths.entries(path.parent) if formats.suffix(f) in formats.SUFFIXES]
        names = {f: Path(f.name) for f in beside if formats.format_of(f) is formats.format_of(path)}
    if trained.reading.masks_beside:
        masks = masks_among(list(names), path, True, Store())
        names = {file: name for file, name in names.items() if file not in masks}
    if channel_names := trained.reading.channel_names:
        channels = case_channels.channel_files(list(names), channel_names)
        names = {file: case_channels.case_name(file, names[file]) for file in channels}
    elif data.channel_files:
        if path.is_file():  # The other channels lie beside it.
            case = decathlon.case_path(path)
            beside = sorted(f for f in path.parent.iterdir() if decathlon.case_path(f) == case)
            names = {file: Path(file.name) for file in beside} if case != path else names
        if channels := decathlon.channel_files(list(names)):
            names = {file: decathlon.case_path(names[file]) for file in channels}
    form = Format.common_to(list(names), trained.reading, data, None, channels)
    return names, Stacking.common_to(form, trained.reading, data)
