"""Predicts a label map, a field or a restoration of any size, by sliding windows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.patch_size import WHOLE_CELLS
from coarsefine.data.regions import Sample
from coarsefine.data.rows import Array, as_tensor
from coarsefine.errors import CoarsefineError, check_integer, format_shape
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.sliding import SlidingWindows, mirror_padded
from coarsefine.grids.windows import box
from coarsefine.inference.trained_run import TrainedRun

USUAL_MULTIPLE = 32
"""Many networks take only sizes that are multiples of this."""
LONG = 2**24
"""A sample with more cells gets a progress bar of its own."""


@dataclass(frozen=True)
class MapPredictor:
    """`tile` is a window's edge, and `overlap` how many cells it shares with the next."""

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
        if (
            data.patches
            or data.task.default_tiling(len(grid))
            or (self.tile, self.overlap) != (None, None)
        ):
            return True
        return math.prod(grid) > max(WHOLE_CELLS, math.prod(data.input_shape[1:]))

    def output_grid(self, grid: Grid) -> Grid:
        return self._sliding.output_grid(grid)

    def predict(
        self,
        cells: Sample,
        original_grid: Grid,
        finish: Callable[[Tensor], Array],
        name: str,
        result: Array | None = None,
    ) -> Array:
        """Return the prediction for `cells`, which were resampled from `original_grid`.

        `finish` turns a batch of outputs into that. It is written into `result`, if one is given.
        """
        data, sliding, grid = self.trained.data, self._sliding, self.output_grid(original_grid)
        with Progress(console=Console(stderr=True), disable=math.prod(grid) < LONG) as bar:
            job = bar.add_task(escape(name), total=sliding.window_count(cells.shape[1:], grid))

            def apply(windows: Array) -> Tensor:
                bar.advance(job, len(windows))
                try:
                    return self._outputs(windows)
                except CoarsefineError as error:
                    raise CoarsefineError(f"{name}: {error}") from error

            for place, scores in sliding.pieces(apply, cells, grid):
                values = finish(scores[None])[0]
                if result is None:
                    are_labels = data.task.labelled and values.dtype.kind == "i"
                    dtype = np.min_scalar_type(data.outputs - 1) if are_labels else values.dtype
                    channels = values.shape if data.task.labelled else data.target_shape
                    result = np.empty((*channels[: -len(grid)], *grid), dtype)
                result[place] = values.reshape(result[place].shape)
                del scores, values  # Or they would still be held while the next piece is made.
        assert result is not None
        return result

    @cached_property
    def _sliding(self) -> SlidingWindows:
        data, tile, overlap = self.trained.data, self.tile, self.overlap
        trained = tuple(data.input_shape[1:])
        if default := data.task.default_tiling(len(trained)):
            tile = tile or default[0]
            overlap = min(default[1], tile // 2) if overlap is None else overlap
        window = trained if tile is None else (tile,) * len(trained)
        output = scaled(window, trained, tuple(data.target_shape[-len(trained) :]))
        growth = self.trained.growth if (tile, overlap) == (None, None) else None
        return SlidingWindows(Level(window, output), data.outputs, overlap, growth)

    def _outputs(self, windows: Array) -> Tensor:
        """For a model that takes only some sizes, the windows are padded to one by reflection."""
        allows_nan = self.trained.data.missing or windows.dtype.kind != "f"
        if not (allows_nan or np.isfinite(windows).all()):
            raise CoarsefineError("The input holds NaN or infinity. Replace those values.")
        grid, errors = windows.shape[2:], []
        for multiples in (1, USUAL_MULTIPLE, self.trained.data.input_shape[1:]):
            size = tuple((np.ceil(np.divide(grid, multiples)) * multiples).astype(int).tolist())
            padded = np.stack([mirror_padded(window, size) for window in windows])
            try:
                output = self.trained.outputs(Batch.of_inputs(as_tensor(padded)))
                if output.shape[-len(grid) :] != (expected := self.output_grid(size)):
                    raise CoarsefineError(
                        f"The model turns a window of {format_shape(size)} into "
                        f"{format_shape(output.shape[1:])}. Choose a --tile that it takes."
                    )
            except CoarsefineError as error:
                errors.append(error)
                continue
            output = output.reshape(len(windows), -1, *expected)
            return output[box([0] * len(grid), self.output_grid(grid))]
        raise errors[0]
