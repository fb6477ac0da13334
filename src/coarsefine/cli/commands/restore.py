"""`coarsefine predict` for a restoration: files of any size, in tiles, at their bit depth."""

from pathlib import Path

import numpy as np

from coarsefine.cli.commands.prediction_files import (
    check_free,
    check_suffix,
    holds_arrays,
    input_files,
    is_one_sample,
    result_files,
    stacked_inputs,
)
from coarsefine.cli.options import OpenOptions, PredictOptions
from coarsefine.data.sources import check_finite
from coarsefine.errors import check_integer, warn
from coarsefine.inference.predictor import TrainedRun
from coarsefine.inference.restorer import Restorer
from coarsefine.inference.tiles import DEFAULT_TILES, Tiling
from coarsefine.io import formats
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.spacings import warn_of_mixed_spacings

DEFAULT_OVERLAP = 32


def run(
    trained: TrainedRun, path: Path, out: Path, options: PredictOptions, opening: OpenOptions
) -> int:
    """Restore the samples at `path` into `out`. Return how many there were."""
    dims = len(trained.data.input_shape) - 1
    tile = DEFAULT_TILES.get(dims, 16) if options.tile is None else options.tile
    tiling = Tiling(tile, DEFAULT_OVERLAP if options.overlap is None else options.overlap)
    check_integer("tile", tiling.tile)
    check_integer("overlap", tiling.overlap, 0)
    restorer = Restorer(trained, tiling)
    if holds_arrays(path) and not is_one_sample(path, trained, opening):
        inputs, axis, _ = stacked_inputs(path, trained, opening)
        check_suffix(out, [".npy"])
        check_free([out], [path], options.overwrite)
        restorer.to_array(inputs, axis, out, stacked=True)
        return len(inputs)

    names = input_files(path)
    files = list(names)
    data = trained.data
    form = Format.common_to(files, opening.channel_axis, data)
    warn_of_mixed_spacings(form)
    if form.channels < Format.common_to(files, form.axis, None).channels:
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
