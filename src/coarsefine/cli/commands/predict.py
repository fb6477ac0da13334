"""`coarsefine predict`."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from coarsefine.cli.commands import restore
from coarsefine.cli.commands.evaluate import open_run
from coarsefine.cli.commands.prediction_files import check_free, result_files
from coarsefine.cli.options import OpenOptions, PredictOptions
from coarsefine.data.rows import CHUNK_VALUES, Array
from coarsefine.errors import CoarsefineError
from coarsefine.inference import inputs
from coarsefine.inference.predicting import Predicting
from coarsefine.io import formats
from coarsefine.io.arrays import netcdf_files
from coarsefine.io.description import Description
from coarsefine.io.folders.masks import colours_of, labels_to_rgb
from coarsefine.io.formats.npy import write_npy_header
from coarsefine.runtime.files import atomic_write
from coarsefine.tasks.restoration.task import RestorationTask


def run(folder: Path, path: Path, options: PredictOptions, opening: OpenOptions) -> None:
    trained, out = open_run(folder, opening), Path(options.out).expanduser()
    task = trained.data.task
    inputs.check_path(path, trained)
    if (options.tile, options.overlap) != (None, None) and not task.spatial:
        raise CoarsefineError(
            "--tile and --overlap are for masks, fields and restoration runs. Leave them out."
        )
    predicting = Predicting(trained, options.probabilities, options.tile, options.overlap)
    is_stacked = inputs.is_stacked(path, trained)
    is_one_array = inputs.holds_arrays(path) and not is_stacked
    is_netcdf = netcdf_files.holds(path)
    if task.spatial and is_netcdf and out.suffix.lower() != ".npy":
        count = _write_netcdf(predicting, path, out, options.overwrite)
    elif isinstance(task, RestorationTask) and not is_netcdf:
        count = restore.run(task, predicting, path, out, options.overwrite)
    elif task.has_label_maps and not is_stacked and (is_one_array or out.suffix.lower() != ".npy"):
        count = _write_masks(predicting, path, out, options.overwrite)
    else:
        count = _write_one_file(predicting, path, out, options.overwrite)
    print(f"Wrote {count:,} {'prediction' if count == 1 else 'predictions'} to {out}")


def _write_one_file(predicting: Predicting, path: Path, out: Path, overwrite: bool) -> int:
    """Write one .csv or .npy file. Return how many samples it has."""
    trained, suffix = predicting.trained, out.suffix.lower()
    data, task, all_classes = trained.data, trained.data.task, predicting.probabilities
    allowed = (".npy",) if task.spatial else (".csv", ".npy")
    if suffix not in allowed:
        raise CoarsefineError(f"--out must end in {' or '.join(allowed)} for this run.")
    if task.writes_probabilities:
        predicting = replace(predicting, probabilities=True)
    if is_stacked := inputs.is_stacked(path, trained):
        rows, _, names = inputs.stacked_inputs(path, trained)
        files, results = [path], inputs.as_stored(predicting.of_rows(rows), path, trained)
    else:
        named, stacking = inputs.open_files(path, trained)
        files, names = list(named), [name.as_posix() for name in named.values()]
        results = predicting.of_files(files, stacking)
    check_free([out], files, overwrite)
    are_labels = task.has_label_maps and not all_classes
    if are_labels:
        results = (_as_in_masks(labels, data) for labels in results)
    if task.spatial and not are_labels and data.channel_axis == "last":
        results = (np.moveaxis(field, 0, -1) for field in results)
    with atomic_write(out) as file:
        if suffix == ".csv":
            text = _csv_text(names, list(results), data, all_classes)
            file.write(text.encode(errors="backslashreplace"))
        else:
            count = None if inputs.holds_arrays(path) and not is_stacked else len(names)
            _write_array(file, results, count, np.dtype(np.int64) if are_labels else None)
    return len(names)


def _write_masks(predicting: Predicting, path: Path, out: Path, overwrite: bool) -> int:
    """Write each mask in its sample's format, with the training masks' values or colours."""
    data, are_labels = predicting.trained.data, not predicting.probabilities
    names, stacking = inputs.open_files(path, predicting.trained)
    files, dims = list(names), len(data.input_shape) - 1
    highest = max(data.mask_values or [data.outputs - 1])
    dtype = np.min_scalar_type(highest).name if are_labels else "float32"

    def suffixes_for(file: Path) -> tuple[str, ...]:
        if stacking.form.kind == "recording":  # Labels are no sound.
            return (".npy",)
        return formats.lossless_suffixes(file, 1, dims, dtype)

    targets = result_files(names, path, out, suffixes_for, prefers_png=True)
    check_free(targets, stacking.form.files_of(files), overwrite)
    for file, target, found in zip(
        files, targets, predicting.of_files(files, stacking), strict=True
    ):
        cells = (_as_in_masks(found, data) if are_labels else found).astype(dtype, copy=False)
        if formats.is_array(target):
            with atomic_write(target) as stream:
                np.save(stream, cells)
        elif are_labels and (colours := colours_of(data)):
            formats.write(target, labels_to_rgb(cells, colours), file)
        else:
            formats.write(target, cells[None] if are_labels else cells, file)
    return len(files)


def _write_netcdf(predicting: Predicting, path: Path, out: Path, overwrite: bool) -> int:
    """Write a NetCDF file for each that was read, with its coordinates."""
    trained, files = predicting.trained, netcdf_files.files_in(path)
    names = {file: file.relative_to(path if path.is_dir() else path.parent) for file in files}
    targets = result_files(names, path, out, lambda _: netcdf_files.SUFFIXES)
    check_free(targets, files, overwrite)
    rows = inputs.stacked_inputs(path, trained)[0]
    results = predicting.of_rows(rows)
    if trained.data.task.has_label_maps and not predicting.probabilities:
        results = (_as_in_masks(labels, trained.data) for labels in results)
    netcdf_files.write_results(targets, path, trained.reading.input_key, trained.data, results)
    return len(rows)


def _as_in_masks(labels: Array, data: Description) -> Array:
    """Return class numbers as the values that they had in the training masks."""
    if not (values := [0, 255] if data.painted_masks else data.mask_values):
        return labels
    return np.asarray(np.array(values, np.min_scalar_type(max(values)))[labels])


def _write_array(
    file: IO[bytes], rows: Iterator[Array], count: int | None, dtype: np.dtype | None
) -> None:
    """Write a .npy file piece by piece. With no `count` it is one sample, with no axis for more."""
    shape = None
    for row in rows:
        if shape is None:
            shape, dtype = row.shape, dtype or row.dtype
            write_npy_header(file, shape if count is None else (count, *shape), dtype)
        if row.shape != shape:
            raise CoarsefineError("The images differ in size. Give a folder as --out.")
        for start in range(0, row.size, CHUNK_VALUES):
            file.write(row.flat[start : start + CHUNK_VALUES].astype(dtype).tobytes())


def _csv_text(names: list[str], rows: list[Array], data: Description, all_classes: bool) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    columns = data.class_names if data.task.labelled else data.names
    header, cells = data.task.table(rows, columns, all_classes)
    for name, row in zip(["sample", *names], [header, *cells], strict=True):
        table.writerow([_escape_formula(x) if isinstance(x, str) else x for x in (name, *row)])
    return text.getvalue()


def _escape_formula(cell: str) -> str:
    """Return a cell with a leading apostrophe if a spreadsheet would run it as a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell)
    return f"'{cell}" if formula else cell
