"""`coarsefine predict`."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from coarsefine.cli.commands import restore
from coarsefine.cli.commands.evaluate import open_run
from coarsefine.cli.commands.predicting import (
    open_files,
    predict_files,
    predict_stacked,
    write_masks,
)
from coarsefine.cli.commands.prediction_files import (
    check_free,
    holds_arrays,
    is_one_sample,
    stacked_inputs,
)
from coarsefine.cli.options import OpenOptions, PredictOptions
from coarsefine.data.rows import CHUNK_VALUES, Array
from coarsefine.errors import CoarsefineError
from coarsefine.inference.predictor import TrainedRun
from coarsefine.io.formats.npy import write_npy_header
from coarsefine.runtime.files import atomic_write


def run(folder: Path, path: Path, options: PredictOptions, opening: OpenOptions) -> None:
    trained = open_run(folder, opening)
    out = Path(options.out).expanduser()
    if not path.exists():
        raise CoarsefineError(f"{path} does not exist. Check the path to the input.")
    if (options.tile, options.overlap) != (None, None) and not trained.data.task.spatial:
        raise CoarsefineError(
            "--tile and --overlap are for masks, fields and restoration runs. Leave them out."
        )
    write = _write_predictions if trained.data.corruption is None else restore.run
    count = write(trained, path, out, options, opening)
    print(f"Wrote {count:,} {'prediction' if count == 1 else 'predictions'} to {out}")


def _write_predictions(
    trained: TrainedRun, path: Path, out: Path, options: PredictOptions, opening: OpenOptions
) -> int:
    """Write one .csv or .npy file, or a mask for each image. Return how many samples."""
    data = trained.data
    suffix = out.suffix.lower()
    is_one = data.task.spatial and is_one_sample(path, trained, opening, unless_a_stack=True)
    is_stacked = holds_arrays(path) and not is_one
    if data.task.kind == "segment" and not is_stacked and (is_one or suffix != ".npy"):
        return write_masks(trained, path, out, options, opening)
    allowed = (".npy",) if data.task.spatial else (".csv", ".npy")
    if suffix not in allowed:
        raise CoarsefineError(f"--out must end in {' or '.join(allowed)} for this run.")
    if is_stacked:
        files = [path]
        inputs, _, names = stacked_inputs(path, trained, opening)
        results = predict_stacked(inputs, trained, options)
    else:
        named, stacking = open_files(path, trained, opening)
        files, names = list(named), [name.as_posix() for name in named.values()]
        results = predict_files(files, stacking, trained, options)
    check_free([out], files, options.overwrite)
    if data.painted_masks:
        results = (255 * labels for labels in results)
    if data.task.kind == "field" and data.channel_axis == "last":
        results = (np.moveaxis(field, 0, -1) for field in results)
    with atomic_write(out) as file:
        if suffix == ".csv":
            file.write(_csv_text(names, list(results), trained).encode(errors="backslashreplace"))
        else:
            dtype = np.dtype(np.int64) if data.task.kind == "segment" else None
            _write_array(file, results, None if is_one else len(names), dtype)
    return len(names)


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
