"""Predictions for each file or row, in one pass or by sliding windows, and writing masks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from coarsefine.cli.commands.prediction_files import check_free, input_files, result_files
from coarsefine.cli.options import OpenOptions, PredictOptions
from coarsefine.data.regions import Sample, excerpts, samples_of
from coarsefine.data.rows import CHUNK_VALUES, Array, Rows, as_tensor
from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.inference.maps import MapPredictor
from coarsefine.inference.predictor import TrainedRun
from coarsefine.io import formats
from coarsefine.io.folders import decathlon
from coarsefine.io.folders.masks import colours_of, labels_to_rgb
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.stacking import Stacking, pad_or_crop
from coarsefine.runtime.files import atomic_write

LONG = 2**24
"""A sample with more cells gets a progress bar of its own."""


def open_files(
    path: Path, trained: TrainedRun, opening: OpenOptions
) -> tuple[dict[Path, Path], Stacking]:
    """Return each sample's file with its name within `path`, and how they become samples."""
    names, data, channels = input_files(path), trained.data, None
    if data.channel_files:
        if path.is_file():  # The other channels lie beside it.
            case = decathlon.case_path(path)
            beside = sorted(f for f in path.parent.iterdir() if decathlon.case_path(f) == case)
            names = {file: Path(file.name) for file in beside} if case != path else names
        if channels := decathlon.channel_files(list(names)):
            names = {file: decathlon.case_path(names[file]) for file in channels}
    form = Format.common_to(list(names), opening.channel_axis, data, None, channels)
    return names, Stacking.common_to(form, trained.reading, data)


def predict_stacked(inputs: Rows, trained: TrainedRun, options: PredictOptions) -> Iterator[Array]:
    """Yield each row's class probabilities, label map or values."""
    grid, task = inputs.shape[2:], trained.data.task
    if task.spatial and (maps := _map_predictor(trained, options)).slides_over(grid):
        for row, sample in enumerate(samples_of(inputs)):
            yield _by_windows(maps, sample, grid, f"Sample {row}", is_first=row == 0)
        return
    trained.check_scale(inputs)
    for batch in trained.predict(inputs):
        yield from (batch.argmax(1) if task.kind == "segment" else batch).numpy()


def predict_files(
    files: list[Path], stacking: Stacking, trained: TrainedRun, options: PredictOptions
) -> Iterator[Array]:
    """Yield a prediction for each file in turn, as sizes may differ. A mask has its file's."""
    data, form = trained.data, stacking.form
    maps = _map_predictor(trained, options) if data.task.spatial else None
    is_resized = stacking.resizes and stacking.grid is not None
    for file in files:
        own_size = replace(stacking, grid=None)
        if maps is not None and not is_resized and maps.slides_over(own_size.grid_of(file)):
            sample: Sample | None = own_size.lazy_sample(file)
            if sample is None:
                sample = own_size.fitted(form.checked(file), file)
            yield _by_windows(maps, sample, form.grid_of(file), file.name, file == files[0])
            del sample
        else:
            yield _in_one_pass(file, stacking, trained, is_first=file == files[0])


def write_masks(
    trained: TrainedRun, path: Path, out: Path, options: PredictOptions, opening: OpenOptions
) -> int:
    """Write each mask in its sample's format, with the training masks' values or colours."""
    data = trained.data
    names, stacking = open_files(path, trained, opening)
    files, colours = list(names), colours_of(data)
    dtype = "uint8" if data.outputs <= 256 else "uint16"
    dims = len(data.input_shape) - 1
    allowed = formats.lossless_suffixes(files[0], 1, dims, dtype)
    if allowed[0] in formats.SOUNDS:
        allowed = formats.ARRAYS
    targets = result_files(names, path, out, allowed)
    if dims == 2 and allowed[0] == ".png" and targets != [out]:
        targets = [formats.with_suffix(target, ".png") for target in targets]
    check_free(targets, stacking.form.files_of(files), options.overwrite)
    masks = predict_files(files, stacking, trained, options)
    for file, target, labels in zip(files, targets, masks, strict=True):
        cells = labels.astype(dtype, copy=False)
        if data.painted_masks:
            cells *= 255
        if formats.suffix(target) in formats.ARRAYS:
            with atomic_write(target) as stream:
                np.save(stream, cells)
        else:
            formats.write(target, labels_to_rgb(cells, colours) if colours else cells[None], file)
    return len(files)


def _map_predictor(trained: TrainedRun, options: PredictOptions) -> MapPredictor:
    return MapPredictor(trained, options.tile, options.overlap)


def _by_windows(
    maps: MapPredictor, sample: Sample, own_grid: Grid, name: str, is_first: bool
) -> Array:
    grid = sample.shape[1:]
    if is_first and maps.trained.data.image_dtype is None:
        blocks = excerpts([sample], len(grid), CHUNK_VALUES)
        some = np.concatenate([block.reshape(len(block), -1) for _, block in blocks], 1)
        maps.trained.check_scale(some[None])
    with Progress(console=Console(stderr=True), disable=math.prod(grid) < LONG) as bar:
        task = bar.add_task(escape(name), total=maps.window_count(grid, own_grid))
        try:
            return maps.predict(sample, own_grid, lambda count: bar.advance(task, count))
        except CoarsefineError as error:
            raise CoarsefineError(f"{name}: {error}") from error


def _in_one_pass(file: Path, stacking: Stacking, trained: TrainedRun, is_first: bool) -> Array:
    data, cells = trained.data, stacking.form.checked(file)
    own_grid = cells.shape[1:]
    grid = stacking.resampled.get(file, own_grid)
    is_padded = data.task.spatial and not stacking.resizes
    if is_padded:
        stacking = replace(stacking, grid=tuple(map(max, grid, data.input_shape[1:])))
    inputs = np.array(stacking.fitted(cells, file))[None]
    if is_first and data.image_dtype is None:
        trained.check_scale(inputs)
    result: Array = next(trained.predict(inputs))[0].numpy()
    if data.task.kind == "segment":
        result = resample(as_tensor(result), inputs.shape[2:]).numpy()
    if is_padded and result.shape[-len(grid) :] == stacking.grid:
        result = pad_or_crop(result, grid)
    if data.task.kind == "segment":
        return resample(as_tensor(result), own_grid).argmax(0).numpy()
    return result
