"""The stored variables of one cut, under the penalty and augmented Lagrangian couplings.

For each sample, y is what the pipeline stage before the cut puts out, λ is what the next one reads
in its place, and p is the gradient that the next one finds at λ. The multiplier is kept as
u = κ / 2β, which has the units of y, so that half precision can hold both.
"""

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine.config.tuning import Tuning
from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.executors.pipeline.filters import filtered_shape, prolonged, restricted
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.plans import Pipeline
from coarsefine.runtime.devices import host_buffer, recorded_event, to_device
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.surgery.cuts import Cut


def stored_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == torch.float64 else np.float16)


def stored_shape(pipeline: Pipeline, samples: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that holds λ and then any multiplier, for y of the shape `samples`."""
    variables = 2 if pipeline.coupling == "augmented-lagrangian" else 1
    return samples[0], variables, math.prod(samples[1:])


def auxiliary_store(tuning: Tuning, sharers: int) -> Store:
    """Return a store that has an equal part of the memory, among so many `sharers`."""
    store = Store(tuning.cache_gb, tuning.cache_dir)
    store.free_bytes //= sharers
    return store


def initial_betas(
    replica: Replica,
    pipeline: Pipeline,
    level: Level,
    cuts: list[Cut],
    pieces: list[nn.Module],
    batch: Batch,
) -> list[float]:
    """Return for each cut the β at which p / 2β is now as large as y / `pipeline.beta`."""
    if not pipeline.stores_variables:
        return []
    crossing: list[Tensor] = []
    with replica.trial_step(), replica.computing_at(level):
        x = replica.in_memory_format(batch).inputs.clone()
        for piece, cut in zip(pieces, cuts, strict=False):
            crossing.append(
                restricted(
                    piece(x, *batch.further_inputs), filtered_shape(cut, pipeline.downsample)
                )
            )
            crossing[-1].requires_grad_().retain_grad()
            x = prolonged(crossing[-1], cut.shape)
        (
            replica.objective.loss(pieces[-1](x, *batch.further_inputs), batch) * len(batch)
        ).backward()
    betas = []
    for y in crossing:
        size = max(float(y.detach().norm()), 1e-12)
        slope = 0.0 if y.grad is None else float(y.grad.norm())
        # With no gradient yet, as under a last layer of zeros, a change of y is taken to cost one.
        betas.append(pipeline.beta * (slope or len(batch) / size) / (2 * size))
    return betas


class AuxiliaryVariables:
    """Kept by the pipeline stage before the cut. A sample's first visit sets its λ to y."""

    def __init__(
        self,
        pipeline: Pipeline,
        beta: float,
        samples: tuple[int, ...],
        dtype: torch.dtype,
        store: Store,
        copies: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """Each of the stage's `copies` keeps all samples' variables."""
        self.beta, self._eta, self._copies = beta, pipeline.eta, copies
        self._writing: deque[tuple[Array, Tensor, Any]] = deque()
        """Rows, their new cells, and the event after which an accelerator has copied those."""
        room = store.allocate(stored_shape(pipeline, samples), stored_dtype(dtype))
        self.cells = torch.from_numpy(room).zero_()
        self.known = np.zeros(samples[0], bool)
        self._largest = torch.finfo(self.cells.dtype).max

    def read(self, rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return λ and u for the samples `rows`."""
        is_needed = any(np.isin(rows.numpy(), written).any() for written, _, _ in self._writing)
        while self._writing and (is_needed or self._writing[0][2].query()):
            self._finish_oldest()
        stored = to_device(self.cells[rows], y.device).to(y.dtype)
        values, *multipliers = (_shaped(part, y) for part in stored.unbind(1))
        if len(new := np.flatnonzero(~self.known[rows.numpy()])):
            index = to_device(torch.from_numpy(new), y.device)
            values[index] = y[index]
        return values, next(iter(multipliers), None)

    def penalty_gradient(
        self, rows: Tensor, y: Tensor, values: Tensor, u: Tensor | None
    ) -> Tensor | None:
        """Return the gradient by y of the mean of β‖λ − y‖² − ⟨κ, λ − y⟩, or None if it is zero."""
        if not self.known[rows.numpy()].any():
            return None
        gap = y - values
        return (gap if u is None else gap.add_(u)).mul_(2 * self.beta / len(y))

    def update(
        self, rows: Tensor, y: Tensor, values: Tensor, u: Tensor | None, gradient: Tensor
    ) -> None:
        """Step on λ by `eta` / 2β, and then on κ. `gradient` is of the batch's mean loss."""
        slope = (values - y).add_(gradient, alpha=len(y) / (2 * self.beta))
        values = torch.add(values, slope if u is None else slope.sub_(u), alpha=-self._eta)
        new = [values] if u is None else [values, (y - values).add_(u)]
        cells = torch.stack([part.movedim(1, -1).flatten(1) for part in new], 1)
        cells = cells.clamp_(-self._largest, self._largest).to(self.cells.dtype)
        if self._copies.size > 1:
            parts = zip(*self._copies.all_gather((rows, cells.cpu())), strict=True)
            rows, cells = map(torch.cat, parts)
        self.known[rows.numpy()] = True
        if cells.is_cpu:
            self._write(rows.numpy(), cells)
        else:
            copy = host_buffer(cells.numel(), cells.dtype, y.device).view(cells.shape)
            copy.copy_(cells, non_blocking=True)
            self._writing.append((rows.numpy(), copy, recorded_event(y.device)))

    def finish_writing(self) -> None:
        while self._writing:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        rows, cells, event = self._writing.popleft()
        if not event.query():
            event.synchronize()
        self._write(rows, cells)

    def _write(self, rows: Array, cells: Tensor) -> None:
        # Where one epoch ends and the next begins, a batch can hold a sample twice.
        samples, first = np.unique(rows, return_index=True)
        self.cells.numpy()[samples] = cells.numpy()[first]


def _shaped(cells: Tensor, like: Tensor) -> Tensor:
    """Cells are stored with their channels last, as most models' activations lie in memory."""
    return cells.unflatten(1, (*like.shape[2:], like.shape[1])).movedim(-1, 1)
