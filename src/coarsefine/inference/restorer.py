"""Restores one sample in tiles, and writes it at its bit depth."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coarsefine.data.rows import Array, Rows
from coarsefine.errors import check_integer, warn
from coarsefine.inference.tiles import DEFAULT_TILES, Tiling
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io.formats.npy import write_npy_header
from coarsefine.runtime.files import atomic_write

DEFAULT_OVERLAP = 32


class Restorer:
    def __init__(
        self, trained: TrainedRun, tile: int | None = None, overlap: int | None = None
    ) -> None:
        assert trained.data.corruption is not None
        self.trained = trained
        tile = DEFAULT_TILES.get(len(trained.data.input_shape) - 1, 16) if tile is None else tile
        overlap = DEFAULT_OVERLAP if overlap is None else overlap
        self._tiling = Tiling(check_integer("tile", tile), check_integer("overlap", overlap, 0))
        self._corruption = trained.data.corruption
        self._range_checked = False

    def dtype(self, given: np.dtype) -> np.dtype:
        """Return the result's dtype: the input's, or the targets' for a model trained on pairs."""
        if self._corruption.paired:
            return np.dtype(self._corruption.dtype)
        return given.newbyteorder("=")

    def restored(self, cells: Array) -> Array:
        """Return one sample of shape (channels, *grid), restored."""
        channels, *grid = self._output_shape(cells.shape)
        result = np.moveaxis(np.empty((*grid, channels), self.dtype(cells.dtype)), -1, 0)
        self._restore_into(cells, result)
        return result

    def to_array(self, inputs: Rows, axis: str, target: Path, stacked: bool) -> None:
        """Restore `inputs` into a memory-mapped .npy file, with the channels on `axis`.

        Unless `stacked`, the file holds a single sample, with no axis for samples.
        """
        channels, *grid = self._output_shape(inputs.shape[1:])
        last = axis == "last"
        shape = (len(inputs), *((*grid, channels) if last else (channels, *grid)))
        stored = (shape[0], *grid) if axis == "none" and channels == 1 else shape
        dtype = self.dtype(inputs.dtype)
        with atomic_write(target) as file:
            write_npy_header(file, stored if stacked else stored[1:], dtype)
            results = np.memmap(file, dtype, "r+", file.tell(), shape)
            for row, result in enumerate(results):
                self._restore_into(
                    inputs[row : row + 1][0], np.moveaxis(result, -1, 0) if last else result
                )
            results.flush()

    def _output_shape(self, given: Sequence[int]) -> list[int]:
        data = self.trained.data
        ends = zip(given[1:], data.input_shape[1:], data.target_shape[1:], strict=True)
        return [data.outputs, *(edge * (fine // coarse) for edge, coarse, fine in ends)]

    def _restore_into(self, cells: Array, result: Array) -> None:
        self._check_range(cells)
        done = 0
        for slab in self._tiling.slabs(self.trained.restore, cells):
            values = slab.numpy()
            if result.dtype.kind in "iu":
                limits = np.iinfo(result.dtype)
                values = values.round().astype(np.float64).clip(limits.min, limits.max)
            elif result.dtype == bool:
                values = values > 0.5
            result[:, done : done + values.shape[1]] = values
            done += values.shape[1]

    def _check_range(self, cells: Array) -> None:
        """Warn once of other units than training's, such as 0 to 255 for 0 to 1."""
        if self._range_checked:
            return
        self._range_checked = True
        corruption = self._corruption
        strides = [1, *(math.ceil(edge / 64) for edge in cells.shape[1:])]
        some = cells[tuple(slice(None, None, n) for n in strides)]
        if corruption.paired:
            self.trained.check_scale([("The input", some)])
            return
        span = (float(some.max()) - float(some.min())) / (corruption.high - corruption.low)
        if span > 10 + 10 * corruption.noise or 0 < span < 0.01:
            warn(
                f"The input runs from {some.min():.3g} to {some.max():.3g}, against "
                f"{corruption.low:.3g} to {corruption.high:.3g} in training. Check its units."
            )
