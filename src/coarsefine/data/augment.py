"""Random flips and shifts, drawn for each sample and applied to a whole batch in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry, pair_entries
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids import coordinates


@dataclass(frozen=True)
class Augment:
    """An `augment` for `fit`. Label maps, fields, boxes and points move with their inputs.

    Args:
        flip: The spatial axes to mirror, each with probability one half. -1 is left to right.
        shift: The largest shift along each axis, as a share of its edge. Borders are mirrored.
            Samples with boxes or points are not shifted.
    """

    flip: Sequence[int] = (-1,)
    shift: float = 0.125

    def __post_init__(self) -> None:
        if not isinstance(self.flip, Sequence) or not all(type(a) is int for a in self.flip):
            raise CoarsefineError(f"flip must list axes, such as (-1,); got {self.flip!r}.")
        if not isinstance(self.shift, Real) or not 0 <= self.shift <= 0.5:
            raise CoarsefineError(f"shift must be from 0 to 0.5; got {self.shift!r}.")

    def __call__(
        self, inputs: Tensor, targets: Tensor, *, spatial: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the batch with each sample flipped and shifted at random.

        `spatial` says whether the targets lie on a grid. By default their shape decides.
        """
        if spatial is None:
            vectors = targets.ndim == 2 and (targets.is_floating_point() or targets.shape[1] == 1)
            spatial = targets.ndim > inputs.ndim - 2 and not vectors
        draws = torch.rand(len(inputs), inputs.ndim - 2, device=inputs.device)
        batch = Batch((inputs, targets), pair_entries("field" if spatial else "other"))
        batch = augmented(self, batch, draws)
        return batch.inputs, batch.targets


def augmented(augment: Augment, batch: Batch, draws: Tensor) -> Batch:
    """Return the batch with all its entries flipped and shifted alike.

    `draws` has a number in [0, 1) for each sample and axis. A shift wraps around on periodic axes.
    """
    if batch.is_uneven:
        samples = zip(batch.samples(), draws.split(1), strict=True)
        return Batch.of_samples([augmented(augment, *sample) for sample in samples], batch.grid)
    grid, dims = batch.grid, len(batch.grid)
    if any(not -dims <= axis < dims for axis in augment.flip):
        raise CoarsefineError(
            f"flip is {tuple(augment.flip)}, but the spatial axes of a {format_shape(grid)} sample "
            f"are 0 to {dims - 1}."
        )
    parts = list(zip(batch.tensors, batch.entries, strict=True))
    grids = {tuple(tensor.shape[-dims:]) for tensor, entry in parts if entry.on_grid}
    # A mirrored border would show objects that have no box.
    shift = 0 if any(entry.has_coordinates for entry in batch.entries) else augment.shift
    moves, mirrored = [], {axis % dims for axis in augment.flip}
    for axis, edges in enumerate(zip(*grids, strict=True)):
        # Shifts are whole cells of the coarsest grid. Grids that do not nest cannot shift together.
        units = 1 if any(edge % min(edges) for edge in edges) else min(edges)
        wraps = axis in batch.entries[0].periodic
        moves.append(_Moves(units, round(units * shift), axis in mirrored, wraps))
    chosen = [
        (draws[:, axis] * move.choices).long().clamp(max=move.choices - 1)
        for axis, move in enumerate(moves)
    ]
    sources = {one: _source_cells(one, moves, chosen) for one in grids}

    def moved(tensor: Tensor, entry: Entry) -> Tensor:
        if entry.has_coordinates:
            flips = torch.stack(chosen, 1)  # With no shifts, the choices are 0 and 1.
            offsets = flips * torch.tensor(grid, device=flips.device)
            return coordinates.mapped(tensor, entry.kind, 1 - 2 * flips, offsets)
        if entry.on_grid and tensor.numel():
            return _gather(tensor, sources[tuple(tensor.shape[-dims:])], dims)
        return tensor

    return Batch(tuple(moved(*part) for part in parts), batch.entries)


class _Moves(NamedTuple):
    """What may happen along one axis: a shift by up to `reach` of its `units`, and a flip."""

    units: int
    reach: int
    flips: bool
    wraps: bool

    @property
    def choices(self) -> int:
        shifts = 2 * self.reach + 1
        return 2 * shifts if self.flips else shifts


@lru_cache(maxsize=64)
def _axis_tables(edge: int, moves: _Moves, stride: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return offsets along the padded axis and back, where each move starts, and a window."""
    step = edge // moves.units
    cells = torch.arange(-moves.reach * step, edge + moves.reach * step, device=device)
    # Mirroring about the outer face, not the last cell, is the same on every grid.
    mirrored = cells.maximum(-1 - cells).minimum(2 * edge - 1 - cells)
    cells = (cells % edge if moves.wraps else mirrored) * stride
    starts = torch.arange(2 * moves.reach + 1, device=device)[:, None] * step
    starts = torch.cat([starts, starts + len(cells)])
    return torch.cat([cells, cells.flip(0)]), starts, torch.arange(edge, device=device)


def _source_cells(grid: Sequence[int], moves: Sequence[_Moves], draws: list[Tensor]) -> Tensor:
    """Return, for each sample and cell, the index in the whole batch that it is copied from."""
    stride, device = math.prod(grid), draws[0].device
    index = torch.arange(0, len(draws[0]) * stride, stride, device=device)[:, None]
    for edge, move, draw in zip(grid, moves, draws, strict=True):
        stride //= edge
        line, starts, window = _axis_tables(edge, move, stride, device)
        index = (index[:, :, None] + line[starts[draw] + window][:, None]).flatten(1)
    return index.flatten()


def _gather(x: Tensor, index: Tensor, dims: int) -> Tensor:
    """Copy the cells at `index`, channels together, which suits channels-last images."""
    cells = x.reshape(len(x), -1, math.prod(x.shape[-dims:])).transpose(1, 2)
    moved = cells.reshape(len(index), -1).squeeze(1).index_select(0, index)
    return moved.view(cells.shape).transpose(1, 2).reshape(x.shape)
