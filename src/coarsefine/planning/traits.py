"""Cheap measurements of a model and its data, from which `auto` chooses its levels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.grids.resample import as_real, resample
from coarsefine.grids.windows import box
from coarsefine.planning.pretraining import is_pretrained
from coarsefine.runtime.seeds import reseed
from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.surgery.calls import outermost_calls
from coarsefine.surgery.norms import on_batch_statistics
from coarsefine.surgery.readout import StandInFeatures, smooth_like
from coarsefine.surgery.state import state_preserved, values_preserved
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem

COMPARED_SAMPLES, MEASURED_CELLS = 8, 2**21
REGION_EDGES = {1: 4096, 2: 256, 3: 96}
"""A model's reach is measured on a corner of a sample, of up to this edge."""
STRIDE = 64
"""A window that starts at a multiple of this lines up with a network's pooling."""
LOCAL_ERROR = 0.05
SMALL_OUTPUT, ROUNDING = 0.1, 1e-6
"""An output may be near zero by chance. So its change is measured against its own size, plus this
share of the mean size in its tensor, plus what rounding can leave."""


class Traits:
    """Measures on one batch, and leaves the model as it was."""

    def __init__(self, replica: Replica, problem: Problem, stored: Batch) -> None:
        self._replica, self._problem, self._stored = replica, problem, stored
        self._full: Tensor | None = None
        self._stand_ins = StandInFeatures(replica.model)

    @property
    def is_trained(self) -> bool:
        return is_pretrained(self._problem)

    def some_inputs(self) -> Tensor:
        """Return the first input of a few samples, as real numbers."""
        count = max(2, MEASURED_CELLS // math.prod(self._stored.grid))
        return as_real(self._problem.preprocessor.inputs(self._stored[:count]).inputs)

    def rounding_error(self, half: torch.dtype) -> float:
        """Return the inputs' rounding error over their spread, in the worst channel."""
        inputs = self.some_inputs().transpose(0, 1).flatten(1)
        if (rounded := inputs.to(half)).isinf().any():
            return math.inf
        error, spread = (x.std(1, correction=0) for x in (inputs - rounded, inputs))
        return float((error / spread).nan_to_num(posinf=0).max())

    def receptive_field(self) -> int | None:
        """Return about how many cells across the model sees, or None if it may see all of them.

        A NaN in a corner marks all that depends on it, also through weights that are still zero.
        """
        batch, dims = self._region.clone(), len(self._stored.grid)
        batch.inputs[box([0] * dims, [1] * dims)] = math.nan
        try:
            with self._replica.trial_step(no_grad=True):
                self._replica.model.eval()
                marks = main_output(self._replica.forward(batch)).isnan()
        except Exception:  # A model may refuse a NaN.
            return None
        marks = marks.reshape(-1, *marks.shape[-dims:]).any(0)
        if marks.all() or not marks.any():
            return None
        reach = (marks.nonzero().amax(0) + 1).tolist()
        return max(
            2 * n * edge // out for n, edge, out in zip(reach, batch.grid, marks.shape, strict=True)
        )

    @cached_property
    def _region(self) -> Batch:
        """The inputs of one sample, or of a corner of a large one."""
        whole = self._problem.preprocessor.inputs(self._stored[:1])
        size = [min(edge, REGION_EDGES.get(len(whole.grid), edge)) for edge in whole.grid]
        return _cropped_inputs(whole, [0] * len(size), size)

    def gives_both_signs(self) -> bool:
        """Return whether some outputs are above zero and some below, unlike (log-)probabilities."""
        with self._replica.trial_step(no_grad=True), on_batch_statistics(self._replica.model):
            output = main_output(self._replica.forward(self._problem.example()))
        return bool((output > 0).any() and (output < 0).any())

    def is_local(self, receptive_field: int) -> bool:
        """Return whether the inside of a window gets the outputs that it has in the whole sample.

        It does not in a model that makes its own coordinates, or has weights for each position. It
        is False too if the sample has no room for a window that is wider than the model sees.
        """
        whole, edge = self._region, max(32, 16 * math.ceil(1.5 * receptive_field / 16))
        grid = whole.grid
        # Of a larger sample's corner it takes at most 3/4, in a size that pooling can halve.
        window = [
            min(edge, top if top == full else 3 * top // 4 // 32 * 32)
            for top, full in zip(grid, self._stored.grid, strict=True)
        ]
        if tuple(window) == grid:
            return False
        starts = [(top - size) // STRIDE * STRIDE for top, size in zip(grid, window, strict=True)]
        part = _cropped_inputs(whole, starts, window)
        model = self._replica.model
        try:
            with self._replica.trial_step(no_grad=True), _zero_weights_filled(model):
                model.eval()
                theirs, ours = (main_output(self._replica.forward(one)) for one in (whole, part))
        except Exception:
            return False
        margin = receptive_field // 2 + 1
        for axis, start, size in zip(range(-len(grid), 0), starts, window, strict=True):
            # Cells that can see a cut are left out.
            first, last = margin * (start > 0), size - margin * (start + size < grid[axis])
            if first >= last:
                return False
            scale = theirs.shape[axis] / grid[axis]
            length = max(1, int((last - first) * scale))
            theirs = theirs.narrow(axis, int((start + first) * scale), length)
            ours = ours.narrow(axis, int(first * scale), length)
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
            if problem.objective.step is None:
                return as_real(main_output(replica.forward(batch, level, training=True)))
            with replica.trial_step(), outermost_calls(replica.model) as calls:
                reseed(0, "agreement")
                replica.forward(batch, level, training=True)
            return as_real(main_output(calls[-1].output))


@contextmanager
def _zero_weights_filled(model: nn.Module) -> Iterator[None]:
    """Give random values to the kernels that start at zero, which would hide what feeds them."""
    zeros = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point() and not p.any()]
    with values_preserved(zeros):
        for weight in zeros:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        yield


def _cropped_inputs(batch: Batch, starts: Sequence[int], size: Sequence[int]) -> Batch:
    parts = zip(batch.tensors, batch.entries, strict=True)
    place = box(starts, size)
    cut = (x[place] if e.role == "input" and e.on_grid else x for x, e in parts)
    return Batch(tuple(cut), batch.entries)


def _size_change(full: Tensor, coarse: Tensor) -> float:
    """Return the largest relative change in a channel. Maps are compared by their means."""
    if full.ndim != coarse.ndim or full.ndim == 0 or 0 in (full.numel(), coarse.numel()):
        return 0.0
    if resized := [axis for axis in range(full.ndim) if full.shape[axis] != coarse.shape[axis]]:
        full, coarse = (x.mean(resized, keepdim=True) for x in (full, coarse))
    change = (full - coarse).abs().mean(0) / (full.mean(0) + SMALL_OUTPUT * full.mean() + ROUNDING)
    return float(change.nan_to_num(0).max())
