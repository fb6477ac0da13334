"""`coarsefine predict`."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from coarsefine.cli.commands import restore
from coarsefine.cli.commands.evaluate import open_run
from coarsefine.cli.commands.prediction_files import (
    check_free,
    holds_arrays,
    input_files,
    result_files,
    stacked_inputs,
)
from coarsefine.cli.options import OpenOptions, PredictOptions
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.inference.predictor import TrainedRun
from coarsefine.io import formats
from coarsefine.io.folders.masks import colours_of, labels_to_rgb
from coarsefine.io.folders.stacking import Stacking, pad_or_crop
from coarsefine.io.formats.npy import write_npy_header
from coarsefine.runtime.files import atomic_write


def run(folder: Path, path: Path, options: PredictOptions, opening: OpenOptions) -> None:
    trained = open_run(folder, opening)
    out = Path(options.out).expanduser()
    if not path.exists():
        raise CoarsefineError(f"{path} does not exist. Check the path to the input.")
    if (options.tile, options.overlap) != (None, None) and trained.data.corruption is None:
        raise CoarsefineError("--tile and --overlap are for restoration runs. Leave them out.")
    write = _write_predictions if trained.data.corruption is None else restore.run
    count = write(trained, path, out, options, opening)
    print(f"Wrote {count:,} {'prediction' if count == 1 else 'predictions'} to {out}")


def _write_predictions(
    trained: TrainedRun, path: Path, out: Path, options: PredictOptions, opening: OpenOptions
) -> int:
    """Write one .csv or .npy file, or a mask for each image. Return how many samples."""
    data = trained.data
    suffix = out.suffix.lower()
    if data.task.kind == "segment" and not holds_arrays(path) and suffix != ".npy":
        return _write_masks(trained, path, out, options, opening)
    allowed = (".npy",) if data.task.spatial else (".csv", ".npy")
    if suffix not in allowed:
        raise CoarsefineError(f"--out must end in {' or '.join(allowed)} for this run.")
    if holds_arrays(path):
        files = [path]
        inputs, _, names = stacked_inputs(path, trained, opening)
        trained.check_scale(inputs)
        results: Iterator[Array] = (r for batch in trained.predict(inputs) for r in batch.numpy())
    else:
        named = input_files(path)
        files, names = list(named), [name.as_posix() for name in named.values()]
        results = _predict_files(files, trained, opening)
    check_free([out], files, options.overwrite)
    if data.painted_masks:
        results = (255 * labels for labels in results)
    if data.task.kind == "field" and data.channel_axis == "last":
        results = (np.moveaxis(field, 0, -1) for field in results)
    with atomic_write(out) as file:
        if suffix == ".csv":
            file.write(_csv_text(names, list(results), trained).encode(errors="backslashreplace"))
        else:
            _write_array(file, results, len(names))
    return len(names)


def _write_masks(
    trained: TrainedRun, path: Path, out: Path, options: PredictOptions, opening: OpenOptions
) -> int:
    """Write each mask in its sample's format, with the training masks' values or colours."""
    data = trained.data
    names = input_files(path)
    files = list(names)
    colours = colours_of(data)
    dtype = "uint8" if data.outputs <= 256 else "uint16"
    dims = len(data.input_shape) - 1
    allowed = formats.lossless_suffixes(files[0], 1, dims, dtype)
    if allowed[0] in formats.SOUNDS:
        allowed = formats.ARRAYS
    targets = result_files(names, path, out, allowed)
    if dims == 2 and allowed[0] == ".png" and targets != [out]:
        targets = [formats.with_suffix(target, ".png") for target in targets]
    check_free(targets, files, options.overwrite)
    masks = _predict_files(files, trained, opening)
    for file, target, labels in zip(files, targets, masks, strict=True):
        cells = (labels * (255 if data.painted_masks else 1)).astype(dtype)
        if formats.suffix(target) in formats.ARRAYS:
            with atomic_write(target) as stream:
                np.save(stream, cells)
        else:
            formats.write(target, labels_to_rgb(labels, colours) if colours else cells[None], file)
    return len(files)


def _predict_files(files: list[Path], trained: TrainedRun, opening: OpenOptions) -> Iterator[Array]:
    """Yield a prediction for each file in turn, as sizes may differ. A mask has its file's."""
    data = trained.data
    reading = replace(trained.reading, channel_axis=opening.channel_axis)
    stacking = Stacking.common_to(files, reading, data)
    for file in files:
        cells = stacking.form.checked(file)
        grid = cells.shape[1:]
        padded = data.task.spatial and not stacking.resizes
        if padded:
            stacking = replace(stacking, grid=tuple(map(max, grid, data.input_shape[1:])))
        inputs = np.array(stacking.fitted(cells))[None]
        if file == files[0] and data.image_dtype is None:
            trained.check_scale(inputs)
        result = next(trained.predict(inputs, inputs.shape[2:] if padded else grid))[0].numpy()
        if padded and result.shape[-len(grid) :] == stacking.grid:
            result = pad_or_crop(result, grid)
        yield result


def _write_array(file: IO[bytes], rows: Iterator[Array], count: int) -> None:
    """Write a .npy file one row at a time, since fields may not fit in memory together."""
    first = next(rows)
    write_npy_header(file, (count, *first.shape), first.dtype)
    for row in chain([first], rows):
        if row.shape != first.shape:
            raise CoarsefineError("The images differ in size. Give a folder as --out.")
        file.write(row.tobytes())


def _csv_text(names: list[str], rows: list[Array], trained: TrainedRun) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    if trained.data.task.kind == "classify":
        table.writerow(["sample", "class", "probability"])
        classes = trained.data.class_names or []
        for name, row in zip(names, rows, strict=True):
            best = int(row.argmax())
            label = _escape_formula(classes[best]) if best < len(classes) else best
            table.writerow([_escape_formula(name), label, f"{row[best]:.4f}"])
    else:
        columns = trained.data.target_names or [f"output_{i}" for i in range(rows[0].size)]
        table.writerow(["sample", *map(_escape_formula, columns)])
        for name, row in zip(names, rows, strict=True):
            table.writerow([_escape_formula(name), *row.flatten()])
    return text.getvalue()


def _escape_formula(cell: str) -> str:
    """Return a cell with a leading apostrophe if a spreadsheet would run it as a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell)
    return f"'{cell}" if formula else cell
