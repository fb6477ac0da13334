"""Scores a model that was trained on patches, on each whole sample at its own size."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case
from coarsefine.data.patches import PatchSamples
from coarsefine.data.rows import Array, as_tensor
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.grids.sliding import SlidingWindows
from coarsefine.grids.windows import Box, box_of
from coarsefine.runtime.torch_compat import map_leaves, tensors_in
from coarsefine.tasks.metric_sums import MetricSums
from coarsefine.tasks.problem import Problem
from coarsefine.training.inspection import Inspection


def add_cases(
    sums: MetricSums,
    forward: Callable[[Batch], Any],
    problem: Problem,
    samples: PatchSamples,
    cases: Iterable[Case],
    inspection: Inspection | None,
) -> None:
    """Add each case to `sums`, by sliding windows. A very large one is added in pieces."""
    grid = samples.patch.target_grid or samples.patch.grid
    outputs = _JoinedOutputs(grid)

    def apply(windows: Array) -> Tensor:
        return outputs.joined(
            forward(problem.preprocessor.inputs(Batch.of_inputs(as_tensor(windows))))
        )

    for case in cases:
        targets = case.scored_targets
        channels = problem.task.classes or math.prod(targets.shape[: -len(grid)])
        sliding = SlidingWindows(samples.patch, channels)
        pieces = sliding.pieces(apply, case.inputs, targets.shape[-len(grid) :])
        for number, (place, values) in enumerate(pieces):
            truth = as_tensor(np.array(targets[place]))[None]
            truth = problem.preprocessor.targets(truth, problem.task)
            batch = Batch((values[None], truth), samples.entries)
            if problem.objective.takes_batch:  # Otherwise nothing looks at the inputs.
                inputs = Batch.of_inputs(_inputs_at(case, place)[None])
                batch = batch.with_inputs(problem.preprocessor.inputs(inputs).inputs)
            output = outputs.split(values)
            sums.add(output, batch, continues=number > 0)
            if inspection is not None:
                inspection.add(
                    output, batch, partial(_inputs_at, case, place), Path(case.name).name
                )


def _inputs_at(case: Case, place: Box) -> Tensor:
    """Return the inputs under a part of the grid on which the case is scored."""
    edges = zip(place[1:], case.grid, case.scored_targets.shape[-len(case.grid) :], strict=True)
    parts = (slice(part.start * n // m, -(-part.stop * n // m)) for part, n, m in edges)
    return as_tensor(np.array(case.inputs[box_of(parts)]))


class _JoinedOutputs:
    """Lays all tensors that a model returns side by side as channels, so that they blend alike."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._example: Any = None

    def joined(self, output: Any) -> Tensor:
        self._example, dims = output, len(self._grid)
        for tensor in tensors_in(output):
            if tensor.ndim <= dims:
                raise CoarsefineError(
                    f"The model returns a tensor of {format_shape(tensor.shape)} for a batch of "
                    "patches, which has no grid, so patches cannot be joined into a whole sample. "
                    "Return only maps in eval mode."
                )
        maps = (resample(x, self._grid, "decimate") for x in tensors_in(output))
        joined = torch.cat([x.reshape(len(x), -1, *self._grid) for x in maps], 1)
        return joined.to(torch.promote_types(joined.dtype, torch.float32))

    def split(self, values: Tensor) -> Any:
        """Return blended `values` in the form of the model's output, as a batch of one."""
        dims = len(self._grid)
        counts = [math.prod(x.shape[1:-dims]) for x in tensors_in(self._example)]
        parts = iter(values.split(counts))
        return map_leaves(
            Tensor,
            lambda x: next(parts).view(1, *x.shape[1:-dims], *values.shape[1:]),
            self._example,
        )
