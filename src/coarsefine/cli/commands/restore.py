"""`coarsefine predict` for a restoration: files of any size, at their bit depth."""

from functools import partial
from pathlib import Path

import numpy as np

from coarsefine.cli.commands.prediction_files import check_free, check_suffix, result_files
from coarsefine.data.regions import Sample, samples_of
from coarsefine.errors import warn
from coarsefine.inference import inputs
from coarsefine.inference.predicting import Predicting
from coarsefine.io import formats
from coarsefine.io.folders.spacings import warn_of_mixed_spacings
from coarsefine.io.formats.npy import write_npy_header
from coarsefine.runtime.files import atomic_write
from coarsefine.tasks.restoration.task import RestorationTask


def run(
    task: RestorationTask, predicting: Predicting, path: Path, out: Path, overwrite: bool
) -> int:
    """Restore the samples at `path` into `out`. Return how many there were."""
    trained = predicting.trained
    if inputs.is_stacked(path, trained):
        rows, axis, _ = inputs.stacked_inputs(path, trained)
        check_suffix(out, [".npy"])
        check_free([out], [path], overwrite)
        _into_array(task, predicting, samples_of(rows), axis, out, is_stack=True)
        return len(rows)

    names, stacking = inputs.open_files(path, trained)
    files, form, data = list(names), stacking.form, trained.data
    warn_of_mixed_spacings(form)
    pictures = files if form.kind == "image" and form.channels == 1 else []
    if any(formats.header(file, form.axis).channels > 1 for file in pictures):
        warn("The model was trained on grey images, so colour ones are restored in grey.")
    dtype, dims = task.result_dtype(np.dtype(form.dtype)), len(data.input_shape) - 1
    suffixes = partial(
        formats.lossless_suffixes, channels=data.outputs, dims=dims, dtype=dtype.name
    )
    targets = result_files(names, path, out, suffixes)
    check_free(targets, files, overwrite)
    for file, target in zip(files, targets, strict=True):
        if form.kind == "array":
            _into_array(
                task, predicting, [form.decode(file)], str(form.axis), target, is_stack=False
            )
        else:
            formats.write(target, next(predicting.of_files([file], stacking)), file)
    return len(files)


def _into_array(
    task: RestorationTask,
    predicting: Predicting,
    samples: list[Sample],
    axis: str,
    target: Path,
    is_stack: bool,
) -> None:
    """Restore samples into a memory-mapped .npy file, with the channels on `axis`.

    Unless it `is_stack`, the file holds a single sample, with no axis for samples.
    """
    trained, grid = predicting.trained, predicting.maps.output_grid(samples[0].shape[1:])
    channels, dtype = trained.data.outputs, task.result_dtype(samples[0].dtype)
    shape = (len(samples), *((*grid, channels) if axis == "last" else (channels, *grid)))
    stored = (len(samples), *grid) if axis == "none" and channels == 1 else shape
    with atomic_write(target) as file:
        write_npy_header(file, stored if is_stack else stored[1:], dtype)
        results = np.memmap(file, dtype, "r+", file.tell(), shape)
        for row, (sample, result) in enumerate(zip(samples, results, strict=True)):
            result = np.moveaxis(result, -1, 0) if axis == "last" else result
            predicting.of_sample(sample, trained.preprocessing, f"Sample {row}", result=result)
        results.flush()
