"""Predicts a label map or field of any size, by sliding windows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.patch_size import WHOLE_CELLS
from coarsefine.data.regions import Sample
from coarsefine.data.rows import Array, as_tensor
from coarsefine.errors import CoarsefineError, check_integer, format_shape
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.sliding import SlidingWindows
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.runtime.devices import without_tf32
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import rejection


@dataclass(frozen=True)
class MapPredictor:
    """`tile` and `overlap` are in cells. By default a window is what the model was trained on."""

    trained: TrainedRun
    tile: int | None = None
    overlap: int | None = None

    def __post_init__(self) -> None:
        check_integer("tile", 1 if self.tile is None else self.tile)
        check_integer("overlap", self.overlap or 0, 0)
        window = self._sliding.window.grid
        if self.overlap is not None and self.overlap >= max(window):
            raise CoarsefineError(
                f"An overlap of {self.overlap} is more than windows of {format_shape(window)} can "
                "have. Lower --overlap, or raise --tile."
            )

    def slides_over(self, grid: Grid) -> bool:
        """Return whether a sample on `grid` is predicted by windows, and not in one pass."""
        data = self.trained.data
        if data.patches or (self.tile, self.overlap) != (None, None):
            return True
        return math.prod(grid) > max(WHOLE_CELLS, math.prod(data.input_shape[1:]))

    def window_count(self, grid: Grid, own_grid: Grid) -> int:
        sliding = self._sliding
        return sliding.window_count(grid, sliding.output_grid(own_grid))

    def predict(
        self,
        cells: Sample,
        own_grid: Grid,
        finish: Callable[[Tensor], Array],
        advance: Callable[[int], object],
    ) -> Array:
        """Return the prediction for `cells`, which were resampled from `own_grid`.

        `finish` turns a batch of outputs into that, and `advance` is told of each batch of windows.
        """
        data, sliding = self.trained.data, self._sliding
        grid, result = sliding.output_grid(own_grid), None

        def apply(windows: Array) -> Tensor:
            output = self._output(windows, sliding.window.target_grid or ())
            advance(len(windows))
            return output

        for place, scores in sliding.pieces(apply, cells, grid):
            values = finish(scores[None])[0]
            if result is None:
                are_labels = values.dtype.kind == "i"
                dtype = np.min_scalar_type(data.outputs - 1) if are_labels else values.dtype
                channels = values.shape if data.task.labelled else data.target_shape
                result = np.empty((*channels[: -len(grid)], *grid), dtype)
            result[place] = values.reshape(result[place].shape)
            del scores, values  # Or they would still be held while the next piece is made.
        assert result is not None
        return result

    @property
    def _sliding(self) -> SlidingWindows:
        data = self.trained.data
        trained = tuple(data.input_shape[1:])
        window = trained if self.tile is None else (self.tile,) * len(trained)
        output = scaled(window, trained, tuple(data.target_shape[-len(trained) :]))
        return SlidingWindows(Level(window, output), data.outputs, self.overlap)

    def _output(self, windows: Array, grid: Grid) -> Tensor:
        allows_nan = self.trained.data.missing or windows.dtype.kind != "f"
        if not (allows_nan or np.isfinite(windows).all()):
            raise CoarsefineError("The input holds NaN or infinity. Replace those values.")
        batch = self.trained.preprocessor.inputs(Batch.of_inputs(as_tensor(windows)))
        batch = batch.map_inputs(Tensor.contiguous)
        try:
            with torch.no_grad(), without_tf32(batch.inputs.device):
                output = main_output(batch.call(self.trained.model)).float()
            if output.shape[-len(grid) :] != grid:
                raise ValueError(f"its output is {format_shape(output.shape)}")
        except Exception as error:
            raise rejection(batch, error) from error
        return output.reshape(len(windows), -1, *grid)
