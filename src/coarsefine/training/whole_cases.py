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
from coarsefine.data.entry import Entry
from coarsefine.data.regions import WHOLE, Sample
from coarsefine.data.rows import Array, as_tensor
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.resample import resample
from coarsefine.grids.sliding import Growth, SlidingWindows
from coarsefine.grids.windows import Box, Region
from coarsefine.runtime.torch_compat import map_leaves, tensors_in
from coarsefine.tasks.metric_sums import MetricSums
from coarsefine.tasks.problem import Problem
from coarsefine.training.inspection import Inspection


def add_cases(
    sums: MetricSums,
    forward: Callable[[Batch], Any],
    problem: Problem,
    patch: Level,
    cases: Iterable[Case],
    inspection: Inspection | None,
    growth: Growth | None = None,
) -> None:
    """Add each case to `sums`, by sliding windows. A very large one is added in pieces.

    The windows have the size of `patch`, or as far beyond that as `growth` allows.
    """
    entries, grid = problem.train.entries, patch.target_grid or patch.grid
    outputs = _JoinedOutputs(len(grid))

    def apply(inputs: _JoinedInputs, windows: Array) -> Tensor:
        output = forward(problem.preprocessor.inputs(inputs.split(windows)))
        return outputs.joined(output, scaled(windows.shape[2:], patch.grid, grid))

    for case in cases:
        scored_grid, inputs = case.scored_targets.shape[-len(grid) :], _JoinedInputs(case, entries)
        channels = problem.task.classes or math.prod(case.scored_targets.shape[: -len(grid)])
        sliding = SlidingWindows(patch, channels, growth=growth)
        pieces = sliding.pieces(partial(apply, inputs), inputs, scored_grid)
        for number, (place, values) in enumerate(pieces):
            region = Region([part.start for part in place[1:]], values.shape[1:], scored_grid)
            output, batch = outputs.split(values), _batch_for_loss(problem, case, region)
            sums.add(output, batch, continues=number > 0)
            if inspection is not None:
                read_inputs = partial(_read, case.inputs, region)
                inspection.add(output, batch, read_inputs, Path(case.name).name)


def _batch_for_loss(problem: Problem, case: Case, region: Region) -> Batch:
    """Return a region of a case as a batch of one. Inputs are read only if the loss takes them."""
    entries, preprocessor = problem.train.entries, problem.preprocessor
    parts = list(case.parts)
    parts[case.input_count] = case.scored_targets
    tensors = []
    for part, entry in zip(parts, entries, strict=True):
        if entry.role == "input" and not problem.objective.takes_batch:
            stand_in = torch.zeros((), dtype=preprocessor.dtype, device=problem.device)
            tensors.append(stand_in.expand(1, 1, *region.size))
        else:
            tensors.append(_read(part, None if entry.kind == "other" else region)[None])
    prepare = preprocessor.inputs if problem.objective.takes_batch else preprocessor.cast
    batch = prepare(Batch(tuple(tensors), entries))
    return batch.with_targets(preprocessor.targets(batch.targets, problem.task))


def _read(sample: Sample, region: Region | None) -> Tensor:
    return as_tensor(np.array(sample[WHOLE] if region is None else region.crop(sample)))


class _JoinedInputs:
    """Lays a case's inputs on the grid side by side as channels, so that one window reads all."""

    def __init__(self, case: Case, entries: tuple[Entry, ...]) -> None:
        self._entries, self._dims = entries[: case.input_count], len(case.grid)
        self._parts = list(zip(case.parts, self._entries, strict=False))
        self._maps = [part for part, entry in self._parts if entry.kind != "other"]
        self._channels = [math.prod(part.shape[: -self._dims]) for part in self._maps]
        self.shape = (sum(self._channels), *case.grid)

    def __getitem__(self, box: Box) -> Array:
        crops = [np.asarray(part[box]) for part in self._maps]
        return np.concatenate([x.reshape(-1, *x.shape[-self._dims :]) for x in crops])

    def split(self, windows: Array) -> Batch:
        """Return stacked `windows` as a batch of the inputs, each in its own shape and dtype."""
        maps, tensors = iter(np.split(windows, np.cumsum(self._channels), 1)), []
        for part, entry in self._parts:
            if entry.kind == "other":
                values = np.stack([part[WHOLE]] * len(windows))
            else:
                values = next(maps).reshape(-1, *part.shape[: -self._dims], *windows.shape[2:])
                if part.dtype.kind != "c":  # A complex neighbour has made it complex.
                    values = values.real
            tensors.append(as_tensor(values.astype(part.dtype, copy=False)))
        return Batch(tuple(tensors), self._entries)


class _JoinedOutputs:
    """Lays all tensors that a model returns side by side as channels, so that they blend alike."""

    def __init__(self, dims: int) -> None:
        self._dims = dims
        self._example: Any = None

    def joined(self, output: Any, grid: Grid) -> Tensor:
        self._example, dims = output, self._dims
        for tensor in tensors_in(output):
            if tensor.ndim <= dims:
                raise CoarsefineError(
                    f"The model returns a tensor of {format_shape(tensor.shape)} for a batch of "
                    "patches, which has no grid, so patches cannot be joined into a whole sample. "
                    "Return only maps in eval mode."
                )
        maps = (resample(x, grid, "decimate") for x in tensors_in(output))
        joined = torch.cat([x.reshape(len(x), -1, *grid) for x in maps], 1)
        return joined.to(torch.promote_types(joined.dtype, torch.float32))

    def split(self, values: Tensor) -> Any:
        """Return blended `values` in the form of the model's output, as a batch of one."""
        dims = self._dims
        counts = [math.prod(x.shape[1:-dims]) for x in tensors_in(self._example)]
        parts = iter(values.split(counts))
        return map_leaves(
            Tensor,
            lambda x: next(parts).view(1, *x.shape[1:-dims], *values.shape[1:]),
            self._example,
        )
