"""Each sample's prediction, from a batch, an array or files, in one pass or by sliding windows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from coarsefine.data.regions import WHOLE, Sample, samples_of
from coarsefine.data.rows import Array, Rows, mapped
from coarsefine.data.sources import as_rows, check_finite
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.inference import inputs as reading
from coarsefine.inference.maps import MapPredictor
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io.folders.stacking import Stacking
from coarsefine.io.missing import with_nan
from coarsefine.io.preprocessing import Preprocessing
from coarsefine.tasks.categorical import CategoricalTask


@dataclass(frozen=True)
class Predicting:
    """Yields classes, label maps or values, or with `probabilities` those of each class."""

    trained: TrainedRun
    probabilities: bool = False
    tile: int | None = None
    overlap: int | None = None

    def __post_init__(self) -> None:
        if self.probabilities and not self.trained.data.task.categorical:
            raise CoarsefineError(
                f"Probabilities are for classes and masks, and the run's task is "
                f"{self.trained.data.task_name!r}. Leave that option out."
            )

    def of_batch(self, batch: Any) -> Iterator[Array]:
        """Predict for raw samples that are given in Python."""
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
        return self.of_rows(rows)

    def of_path(self, path: Path) -> Iterator[Array]:
        reading.check_path(path, self.trained)
        if reading.is_stacked(path, self.trained):
            results = self.of_rows(reading.stacked_inputs(path, self.trained)[0])
            return reading.as_stored(results, path, self.trained)
        names, stacking = reading.open_files(path, self.trained)
        return self.of_files(list(names), stacking)

    def of_rows(self, inputs: Rows) -> Iterator[Array]:
        """Yield a prediction for each row. Where they need no windows, a batch takes one pass."""
        steps, grid = self.trained.preprocessing, inputs.shape[2:]
        if self.trained.data.task.spatial and (steps.grid or self.maps.slides_over(grid)):
            for row, sample in enumerate(samples_of(inputs)):
                yield self.of_sample(sample, steps, f"Sample {row}")
            return
        if steps.changes_samples:
            inputs = mapped(inputs, lambda rows: np.stack([steps.apply(row) for row in rows]))
        self.trained.check_rows(inputs)
        for scores in self.trained.predict(inputs):
            yield from self._finished(scores)

    def of_files(self, files: list[Path], stacking: Stacking) -> Iterator[Array]:
        """Yield a prediction for each file in turn, as sizes may differ. A mask has its file's."""
        form, predicting = stacking.form, self
        if form.nodata is not None and not self.trained.data.missing:
            predicting = replace(self, trained=self.trained.with_missing_cells())
        for file in files:
            is_read_in_parts = self.trained.data.task.spatial and not stacking.own_scale
            sample: Sample | None = form.lazy_sample(file) if is_read_in_parts else None
            sample = form.checked(file) if sample is None else sample
            yield predicting.of_sample(sample, stacking, str(file), stacking.resampled.get(file))
            del sample

    def of_sample(
        self,
        sample: Sample,
        steps: Preprocessing,
        name: str,
        spaced_grid: Grid | None = None,
        result: Array | None = None,
    ) -> Array:
        """Return one sample's prediction. `spaced_grid` is its size at the run's spacing.

        One that is made by sliding windows is written into `result`, if that is given.
        """
        data, original_grid = self.trained.data, sample.shape[1:]
        grid, is_padded = spaced_grid or original_grid, data.task.spatial and not steps.resizes
        if (is_padded or steps.grid is None) and data.task.spatial and self.maps.slides_over(grid):
            if steps.own_scale or spaced_grid:
                sample = replace(steps, grid=None).apply(sample[WHOLE], spaced_grid)
            self.trained.check_scale([(name, sample)])
            finish = partial(self._finished, given=sample.dtype)
            return self.maps.predict(sample, original_grid, finish, name, result)
        if is_padded:  # A map is never cropped.
            steps = replace(steps, grid=tuple(map(max, grid, data.input_shape[1:])))
        inputs = np.array(steps.apply(sample[WHOLE], spaced_grid))
        if not data.missing:
            check_finite(inputs[None], f"inputs in {name}")
        self.trained.check_scale([(name, inputs)])
        scores = next(self.trained.predict(inputs[None]))
        if data.task.has_label_maps:
            scores = resample(scores, inputs.shape[1:])
        if data.task.spatial and scores.shape[-len(grid) :] == inputs.shape[1:]:
            scores = steps.undo(scores, grid, original_grid)
        return np.asarray(self._finished(scores)[0])

    @cached_property
    def maps(self) -> MapPredictor:
        return MapPredictor(self.trained, self.tile, self.overlap)

    def _finished(self, scores: Tensor, given: np.dtype | None = None) -> Array:
        """Return what was asked for, from a batch of outputs for inputs of the dtype `given`."""
        task = self.trained.data.task
        if self.probabilities and isinstance(task, CategoricalTask):
            return task.class_probabilities(scores).cpu().numpy()
        return task.decode(scores, given)
