"""Each sample's prediction, from a batch, an array or files, in one pass or by sliding windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor

from coarsefine.data.regions import WHOLE, Sample, samples_of
from coarsefine.data.rows import Array, Rows, as_tensor
from coarsefine.data.sources import as_rows, check_finite
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.inference import inputs as reading
from coarsefine.inference.maps import MapPredictor
from coarsefine.inference.restorer import Restorer
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io.folders.intensities import standardised
from coarsefine.io.folders.stacking import Stacking, pad_or_crop, resized
from coarsefine.io.missing import with_nan
from coarsefine.tasks import outputs

LONG = 2**24
"""A sample with more cells gets a progress bar of its own."""


@dataclass(frozen=True)
class Predicting:
    """Yields classes, label maps or values, or with `probabilities` those of each class."""

    trained: TrainedRun
    probabilities: bool = False
    tile: int | None = None
    overlap: int | None = None

    def __post_init__(self) -> None:
        task = self.trained.data.task
        if self.probabilities and not (task.labelled or task.multi_label):
            raise CoarsefineError(
                f"Probabilities are for classes and masks, and the run's task is "
                f"{self.trained.data.task_name!r}. Leave that option out."
            )

    def of_batch(self, batch: Any) -> Iterator[Array]:
        """Predict for raw samples, which are fitted and scaled as the run's files were."""
        if (columns := reading.several_inputs(batch, self.trained)) is not None:
            return (one for x in self.trained.predict(columns) for one in self._finished(x))
        data, rows = self.trained.data, as_rows(batch, "inputs")
        channels, *grid = data.input_shape
        if rows.ndim != len(grid) + 2 or rows.shape[1] != channels or len(rows) == 0:
            raise CoarsefineError(
                f"The inputs are {format_shape(rows.shape)}, but the model takes a batch of "
                f"samples×{format_shape(data.input_shape)}, channels first. For one sample, pass "
                "sample[None]."
            )
        if (nodata := data.missing_value) is None:
            check_finite(rows, "inputs")
        else:
            rows = with_nan(rows, nodata)
        if data.own_scale:
            rows = np.stack(
                [standardised(x, self.trained.reading.unit_channels or ()) for x in rows[:]]
            )
        is_resized = data.image_dtype is not None and data.corruption is None
        if is_resized and data.task.spatial and self.trained.reading.size is not None:
            scores = self.trained.predict(np.stack([resized(x, tuple(grid)) for x in rows[:]]))
            return (one for x in scores for one in self._finished(resample(x, rows.shape[2:])))
        if not data.task.spatial and (is_resized or data.fitting == "pad"):
            fit = resized if is_resized else pad_or_crop
            rows = np.stack([fit(cells, tuple(grid)) for cells in rows[:]])
        return self.of_rows(rows)

    def of_path(self, path: Path) -> Iterator[Array]:
        reading.check_path(path, self.trained)
        if reading.is_stacked(path, self.trained):
            return self.of_rows(reading.stacked_inputs(path, self.trained)[0])
        names, stacking = reading.open_files(path, self.trained)
        return self.of_files(list(names), stacking)

    def of_rows(self, inputs: Rows) -> Iterator[Array]:
        grid, data = inputs.shape[2:], self.trained.data
        if data.corruption is not None:
            yield from map(Restorer(self.trained).restored, (x[WHOLE] for x in samples_of(inputs)))
            return
        self.trained.check_rows(inputs)
        if data.task.spatial and self._maps.slides_over(grid):
            for row, sample in enumerate(samples_of(inputs)):
                yield self._by_windows(sample, grid, f"Sample {row}")
        else:
            for scores in self.trained.predict(inputs):
                yield from self._finished(scores)

    def of_files(self, files: list[Path], stacking: Stacking) -> Iterator[Array]:
        """Yield a prediction for each file in turn, as sizes may differ. A mask has its file's."""
        data, form, own_size = self.trained.data, stacking.form, replace(stacking, grid=None)
        if form.nodata is not None and not data.missing:
            filling = replace(self, trained=self.trained.with_missing_cells())
            yield from filling.of_files(files, stacking)
            return
        if data.corruption is not None:
            yield from map(Restorer(self.trained).restored, map(form.checked, files))
            return
        may_slide = data.task.spatial and not (stacking.resizes and stacking.grid is not None)
        for file in files:
            if may_slide and self._maps.slides_over(own_size.grid_of(file)):
                sample: Sample | None = own_size.lazy_sample(file)
                if sample is None:
                    sample = own_size.fitted(form.checked(file), file)
                self.trained.check_scale([(str(file), sample)])
                yield self._by_windows(sample, form.grid_of(file), file.name)
                del sample
            else:
                yield self._in_one_pass(file, stacking)

    @property
    def _maps(self) -> MapPredictor:
        return MapPredictor(self.trained, self.tile, self.overlap)

    def _finished(self, scores: Tensor) -> Array:
        """Return what was asked for, from a batch of the model's outputs."""
        task = self.trained.data.task
        if self.probabilities:
            scores = outputs.probabilities(task, scores)
        elif task.labelled or task.multi_label:
            scores = outputs.decided(task, scores)
        return scores.cpu().numpy()

    def _by_windows(self, sample: Sample, own_grid: Grid, name: str) -> Array:
        grid, maps = sample.shape[1:], self._maps
        with Progress(console=Console(stderr=True), disable=math.prod(grid) < LONG) as bar:
            task = bar.add_task(escape(name), total=maps.window_count(grid, own_grid))
            try:
                return maps.predict(
                    sample, own_grid, self._finished, lambda n: bar.advance(task, n)
                )
            except CoarsefineError as error:
                raise CoarsefineError(f"{name}: {error}") from error

    def _in_one_pass(self, file: Path, stacking: Stacking) -> Array:
        data, cells = self.trained.data, stacking.form.checked(file)
        own_grid = cells.shape[1:]
        grid = stacking.resampled.get(file, own_grid)
        is_padded = data.task.spatial and not stacking.resizes
        if is_padded:
            stacking = replace(stacking, grid=tuple(map(max, grid, data.input_shape[1:])))
        inputs = np.array(stacking.fitted(cells, file))[None]
        self.trained.check_scale([(str(file), inputs[0])])
        scores = next(self.trained.predict(inputs))
        if data.task.kind == "segment":
            scores = resample(scores, inputs.shape[2:])
        if is_padded and scores.shape[-len(grid) :] == stacking.grid:
            scores = as_tensor(pad_or_crop(scores.numpy(), grid))
        if data.task.kind == "segment":
            scores = resample(scores, own_grid)
        return np.asarray(self._finished(scores)[0])
