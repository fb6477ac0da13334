"""`coarsefine predict` for a restoration: files of any size, in tiles, at their bit depth."""

from pathlib import Path

import numpy as np

from coarsefine.cli.commands.prediction_files import check_free, check_suffix, result_files
from coarsefine.cli.options import PredictOptions
from coarsefine.data.sources import check_finite
from coarsefine.errors import warn
from coarsefine.inference.inputs import input_files, is_stacked, stacked_inputs
from coarsefine.inference.restorer import Restorer
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io import formats
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.spacings import warn_of_mixed_spacings


def run(trained: TrainedRun, path: Path, out: Path, options: PredictOptions) -> int:
    """Restore the samples at `path` into `out`. Return how many there were."""
    dims = len(trained.data.input_shape) - 1
    restorer = Restorer(trained, options.tile, options.overlap)
    if is_stacked(path, trained):
        inputs, axis, _ = stacked_inputs(path, trained)
        check_suffix(out, [".npy"])
        check_free([out], [path], options.overwrite)
        restorer.to_array(inputs, axis, out, stacked=True)
        return len(inputs)

    names = input_files(path)
    files = list(names)
    data = trained.data
    form = Format.common_to(files, trained.reading, data)
    warn_of_mixed_spacings(form)
    pictures = files if form.kind == "image" else []
    if form.channels == 1 and any(formats.header(f, form.axis).channels > 1 for f in pictures):
        warn("The model was trained on grey images, so colour ones are restored in grey.")
    dtype = restorer.dtype(np.dtype(form.dtype))
    targets = result_files(
        names, path, out, formats.lossless_suffixes(files[0], data.outputs, dims, dtype.name)
    )
    check_free(targets, files, options.overwrite)
    for file, target in zip(files, targets, strict=True):
        cells = form.decode(file)
        if form.kind == "array":
            check_finite(np.moveaxis(cells, 1, 0), f"slices of {file}")
            restorer.to_array(cells[None], str(form.axis), target, stacked=False)
        else:
            formats.write(target, restorer.restored(cells), file)
    return len(files)
