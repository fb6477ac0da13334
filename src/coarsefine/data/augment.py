"""Random flips and shifts, drawn for each sample and applied to a whole batch in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError, by


@dataclass(frozen=True)
class Augment:
    """An `augment` for `fit`. Label maps and fields move with their inputs.

    Args:
        flip: The spatial axes to mirror, each with probability one half. -1 is left to right.
        shift: The largest shift along each axis, as a share of its edge. Borders are mirrored.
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
        """`spatial` says whether the targets lie on a grid. By default their shape decides."""
        grid = inputs.shape[2:]
        dims = len(grid)
        if any(not -dims <= axis < dims for axis in self.flip):
            raise CoarsefineError(
                f"flip is {tuple(self.flip)}, but the spatial axes of a {by(grid)} sample are "
                f"0 to {dims - 1}."
            )
        if spatial is None:
            vectors = targets.ndim == 2 and (targets.is_floating_point() or targets.shape[1] == 1)
            spatial = targets.ndim > dims and not vectors
        target_grid = targets.shape[-dims:] if spatial else grid

        # Shifts are whole cells of the coarser grid. Grids that do not nest cannot shift together.
        pairs = zip(grid, target_grid, strict=True)
        units = [min(pair) if max(pair) % min(pair) == 0 else 1 for pair in pairs]
        draws = torch.rand(dims, 2, len(inputs), 1, device=inputs.device)
        mirrored = {axis % dims for axis in self.flip}
        moves = []
        for axis, unit in enumerate(units):
            reach = round(unit * self.shift)
            offsets = (draws[axis, 0] * (2 * reach + 1)).long() - reach
            moves.append((offsets, unit, draws[axis, 1] < 0.5 if axis in mirrored else None))

        index = _source_cells(grid, moves)
        if spatial:
            same = target_grid == grid
            targets = _gather(targets, index if same else _source_cells(target_grid, moves), dims)
        return _gather(inputs, index, dims), targets


def _source_cells(grid: Sequence[int], moves: list[tuple[Tensor, int, Tensor | None]]) -> Tensor:
    """For each sample and cell, the flat number of the cell that it is copied from."""
    index: Tensor | None = None
    for edge, (offsets, unit, flipped) in zip(grid, moves, strict=True):
        cells = torch.arange(edge, device=offsets.device) + offsets * (edge // unit)
        # Mirroring about the outer face, not the last cell, is the same on every grid.
        cells = cells.maximum(-1 - cells).minimum(2 * edge - 1 - cells)
        if flipped is not None:
            cells = torch.where(flipped, edge - 1 - cells, cells)
        index = cells if index is None else (index[:, :, None] * edge + cells[:, None]).flatten(1)
    assert index is not None
    return index


def _gather(x: Tensor, index: Tensor, dims: int) -> Tensor:
    flat = x.reshape(len(x), -1, math.prod(x.shape[-dims:]))
    # Writing into a tensor like the source keeps its memory layout.
    moved = torch.gather(flat, 2, index[:, None].expand_as(flat), out=torch.empty_like(flat))
    return moved.reshape(x.shape)
