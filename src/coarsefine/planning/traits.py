"""Cheap measurements of a model and its data, from which `auto` chooses its levels."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.resample import as_real, resample
from coarsefine.grids.windows import box
from coarsefine.planning.pretraining import is_pretrained
from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.surgery.norms import on_batch_statistics
from coarsefine.surgery.readout import StandInFeatures, smooth_like
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem

DETAIL_SAMPLES, DETAIL_CELLS = 8, 2**22
COMPARED_SAMPLES = 8
MOST_CLASSES = 32
"""How many of a label map's classes, the rarest first, are followed to a coarser grid."""
STRIDE = 64
"""A window that starts at a multiple of this lines up with a network's pooling."""
LOCAL_ERROR = 0.05
SHADING_EDGE = 16
"""What a grid of this edge can show counts as shading."""
SMALL_OUTPUT, ROUNDING = 0.1, 1e-6
"""An output may be near zero by chance. So its change is measured against its own size, plus this
share of the mean size in its tensor, plus what rounding can leave."""


def fine_detail(problem: Problem) -> float | None:
    """Return how much of a field's targets, beyond a linear fit to its inputs, halving loses."""
    if problem.task.target_kind != "field":
        return None
    count = max(1, min(DETAIL_SAMPLES, DETAIL_CELLS // math.prod(problem.grid)))
    some = problem.train.peek(count)
    inputs, targets = (as_real(part.cpu()).nan_to_num() for part in (some.inputs, some.targets))
    targets = targets.reshape(count, -1, *targets.shape[-len(problem.grid) :])
    grid = tuple(targets.shape[2:])
    x, y = (t.movedim(1, -1).flatten(0, -2) for t in (resample(inputs, grid), targets))
    x, y = x - x.mean(0), y - y.mean(0)
    weights = torch.linalg.pinv((x.T @ x).double()) @ (x.T @ y).double()
    rest = (y - x @ weights.float()).view(count, *grid, -1).movedim(-1, 1)
    if (total := float(rest.square().mean())) <= 1e-8 * float(y.square().mean()):
        return None
    halved = resample(rest, tuple(max(1, edge // 2) for edge in grid), "mean")
    return 1 - float(halved.square().mean()) / total


class Traits:
    """Measures on one batch, and leaves the model as it was."""

    def __init__(self, replica: Replica, problem: Problem, stored: Batch) -> None:
        self._replica, self._problem, self._stored = replica, problem, stored
        self._full: Tensor | None = None
        self._stand_ins = StandInFeatures(replica.model)

    @property
    def is_trained(self) -> bool:
        return is_pretrained(self._problem)

    @property
    def pools_globally(self) -> bool:
        return not self._replica.head.keeps_positions

    def variance_kept(self, grid: Grid) -> float:
        """Return the share of the inputs' variance that the cells of `grid` can hold."""
        inputs = as_real(self._problem.preprocessor.inputs(self._stored).inputs)
        total, kept = (
            x.transpose(0, 1).flatten(1).var(1, correction=0).sum()
            for x in (inputs, resample(inputs, grid, "mean"))
        )
        return float(kept / total) if total > 0 else 1.0

    def likeness(self) -> float:
        """Return the mean correlation between two samples' details, cell by cell.

        Smooth shading is taken out first, since unlike samples may share a lamp or a lens.
        """
        inputs = as_real(self._problem.preprocessor.inputs(self._stored).inputs)
        if (count := len(inputs)) < 2:
            return 0.0
        grid = tuple(inputs.shape[2:])
        shading = resample(resample(inputs, (SHADING_EDGE,) * len(grid), "mean"), grid)
        units = F.normalize((inputs - shading).flatten(1), dim=1)
        return float(units.sum(0).square().sum() - units.square().sum()) / (count * (count - 1))

    def rounding_error(self, half: torch.dtype) -> float:
        """Return the inputs' rounding error over their spread, in the worst channel."""
        inputs = as_real(self._problem.preprocessor.inputs(self._stored).inputs)
        inputs = inputs.transpose(0, 1).flatten(1)
        if (rounded := inputs.to(half)).isinf().any():
            return math.inf
        error, spread = (x.std(1, correction=0) for x in (inputs - rounded, inputs))
        return float((error / spread).nan_to_num(posinf=0).max())

    def receptive_field(self) -> int | None:
        """Return the width of the receptive field in cells, or None if it fills the sample."""
        grid = self._stored.grid
        marks = self._reach([edge // 2 for edge in grid])
        if marks is None or marks.all():
            return None
        cells = marks.nonzero()
        spans = (cells.amax(0) - cells.amin(0) + 1).tolist()
        return max(s * edge // out for s, edge, out in zip(spans, grid, marks.shape, strict=True))

    def sees_everything(self) -> bool:
        """Return whether every output may depend on a corner, as under instance norm."""
        marks = self._reach([0] * len(self._stored.grid))
        return marks is None or bool(marks.all())

    def _reach(self, cell: list[int]) -> Tensor | None:
        """Return which output cells depend on an input cell, or None if that cannot be told.

        A NaN marks all that depends on it, also through weights that are still zero.
        """
        model, dims = self._replica.model, len(cell)
        batch = self._problem.preprocessor.inputs(self._stored[:1]).clone()
        batch.inputs[box(cell, [1] * dims)] = math.nan
        try:
            with self._replica.trial_step(no_grad=True):
                model.eval()
                marks = main_output(self._replica.forward(batch)).isnan()
        except Exception:  # A model may refuse a NaN.
            return None
        marks = marks.reshape(-1, *marks.shape[-dims:]).any(0)
        return marks if marks.any() else None

    def labels_kept(self, grid: Grid) -> float:
        """Return the least share of a class's cells that keep their label through `grid`."""
        if not self._masks:
            return 1.0
        masks = torch.stack(self._masks)
        target_grid = tuple(masks.shape[-len(grid) :])
        coarse = resample(masks, scaled(target_grid, self._problem.grid, grid), "decimate")
        kept = masks * resample(coarse, target_grid, "decimate")
        return float((kept.flatten(1).sum(1) / masks.flatten(1).sum(1)).min())

    @cached_property
    def _masks(self) -> list[Tensor]:
        """Where each of the rarest classes lies in a few samples, as zeros and ones."""
        problem, task = self._problem, self._problem.task
        count = max(2, min(DETAIL_SAMPLES, DETAIL_CELLS // math.prod(problem.grid)))
        targets = problem.train.peek(count).targets.cpu()
        labels, counts = targets.unique(return_counts=True)
        rarest = labels[counts.argsort()][:MOST_CLASSES].tolist()
        return [(targets == n).byte() for n in rarest if n >= 0 and n != task.ignore_index]

    def is_local(self, window: Grid, receptive_field: int) -> bool:
        """Return whether the middle of a window gets the outputs that it has in the whole sample.

        It does not in a model that is given coordinates, or has weights for each position.
        """
        whole = self._problem.preprocessor.inputs(self._stored[:1])
        grid = whole.grid
        starts = [(edge - size) // STRIDE * STRIDE for edge, size in zip(grid, window, strict=True)]
        parts = zip(whole.tensors, whole.entries, strict=True)
        cut = (
            x[box(starts, window)] if e.role == "input" and e.kind != "other" else x
            for x, e in parts
        )
        part = Batch(tuple(cut), whole.entries)
        try:
            with self._replica.trial_step(no_grad=True):
                self._replica.model.eval()
                theirs, ours = (main_output(self._replica.forward(one)) for one in (whole, part))
        except Exception:
            return False
        for axis, start, size in zip(range(-len(grid), 0), starts, window, strict=True):
            scale = theirs.shape[axis] / grid[axis]
            margin = 0 if size == grid[axis] else receptive_field // 2 + 1
            length = max(1, int((size - 2 * margin) * scale))
            theirs = theirs.narrow(axis, math.ceil((start + margin) * scale), length)
            ours = ours.narrow(axis, math.ceil(margin * scale), length)
        spread = (theirs - theirs.mean(list(range(-len(grid), 0)), keepdim=True)).norm()
        return bool((ours - theirs).norm() <= LOCAL_ERROR * spread)

    def scale_change(self, level: Level) -> float:
        """Return the largest relative change in the size of an output, from full resolution.

        Both passes have the same stand-in features. So a mean over cells gives 0, and at half the
        edge a position in cells gives 0.5, and a sum over the cells of an image 0.75.
        """
        try:
            pairs = list(zip(self._full_readout, self._readout(level), strict=True))
        except Exception:  # A model may refuse the stand-ins.
            return 0.0
        return max((_size_change(*pair) for pair in pairs), default=0.0)

    @cached_property
    def _full_readout(self) -> list[Tensor]:
        return self._readout(Level(self._problem.grid))

    def _readout(self, level: Level) -> list[Tensor]:
        """Return the absolute values of the outputs that the model makes from stand-in features."""
        replica = self._replica
        batch = self._problem.preprocessor.inputs(self._stored[:2].at(level))
        batch = batch.with_inputs(smooth_like(batch.inputs, seed=0))
        with (
            state_preserved(replica.model),
            replica.head.resized_to(level.shape),
            self._stand_ins.in_place(),
            torch.no_grad(),
        ):
            replica.model.eval()
            return [x.abs().float() for x in tensors_in(replica.forward(batch, level))]

    def agreement(self, level: Level) -> float:
        """Return the correlation between the model's outputs at `level` and at full resolution."""
        if self._full is None:
            self._full = self._outputs(Level(self._problem.grid))
        full, coarse = self._full, self._outputs(level)
        if full.shape != coarse.shape:
            full = resample(full, tuple(coarse.shape[-len(level.grid) :]), "mean")
        axes = [0, *range(2, full.ndim)]
        a, b = ((part - part.mean(axes, keepdim=True)).flatten() for part in (full, coarse))
        return float(torch.cosine_similarity(a, b, 0, 1e-20))

    def _outputs(self, level: Level) -> Tensor:
        problem, replica = self._problem, self._replica
        batch = problem.preprocessor.inputs(self._stored[:COMPARED_SAMPLES].at(level))
        with (
            state_preserved(replica.model),
            on_batch_statistics(replica.model),
            replica.head.resized_to(level.shape),
            torch.no_grad(),
        ):
            return as_real(main_output(replica.forward(batch, level, training=True)))


def _size_change(full: Tensor, coarse: Tensor) -> float:
    """Return the largest relative change in a channel. Maps are compared by their means."""
    if full.ndim != coarse.ndim or full.ndim == 0 or 0 in (full.numel(), coarse.numel()):
        return 0.0
    if resized := [axis for axis in range(full.ndim) if full.shape[axis] != coarse.shape[axis]]:
        full, coarse = (x.mean(resized, keepdim=True) for x in (full, coarse))
    change = (full - coarse).abs().mean(0) / (full.mean(0) + SMALL_OUTPUT * full.mean() + ROUNDING)
    return float(change.nan_to_num(0).max())
