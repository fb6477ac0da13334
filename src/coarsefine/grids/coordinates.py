"""Boxes and points, which are given in cells and so change with the grid.

Cell `i` reaches from `i` to `i + 1`. The first column is x, along the last axis of the grid. A box
has its low corner and then its high one. Any further columns, such as a label, stay as they are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

CORNERS = {"boxes": 2, "points": 1}
"""Each kind of coordinates, and how many points make up one."""
LARGEST_SHARE = 2
"""Coordinates that all stay below this are shares of the edge, and not cells."""


def are_shares(values: Tensor) -> Tensor:
    return (values.abs() < LARGEST_SHARE).all()


def mapped(
    values: Tensor, kind: str, scale: Tensor | Sequence[float], offset: Tensor | None = None
) -> Tensor:
    """Return `values * scale + offset`. A negative scale mirrors, and a box's corners are swapped.

    `scale` and `offset` have a number for each axis of the grid, or a row of them for each sample.
    """
    values = values if values.is_floating_point() else values.float()
    factors = _for_columns(scale, values)
    corners, rest = _corners(values, kind, factors.shape[-1])
    is_padding = _is_padding(corners)
    corners = [corner * factors for corner in corners]
    if offset is not None:
        corners = [corner + _for_columns(offset, values) for corner in corners]
    if kind == "boxes":
        corners = [torch.minimum(*corners), torch.maximum(*corners)]
    return torch.where(is_padding, values, torch.cat([*corners, rest], -1))


def clipped(values: Tensor, kind: str, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return boxes cut to `grid`, or points as they are, and whether each is still to be seen."""
    edges = _for_columns(grid, values)
    corners, rest = _corners(values, kind, len(grid))
    if kind == "points":
        return values, ((corners[0] >= 0) & (corners[0] <= edges)).all(-1)
    low, high = (corner.clamp(min=0).minimum(edges) for corner in corners)
    least = (corners[1] - corners[0]).clamp(max=1)  # A sliver of a larger box is no object.
    cut = torch.where(_is_padding(corners), values, torch.cat([low, high, rest], -1))
    return cut, ((high - low >= least) & (high > low)).all(-1)


def box_edges(boxes: Tensor, dims: int) -> Tensor:
    """Return each box's length along each axis of the grid."""
    (low, high), _ = _corners(boxes, "boxes", dims)
    return (high - low).flip(-1)


def _is_padding(corners: list[Tensor]) -> Tensor:
    """Return which rows stand for nothing, by having all zeros or all one negative number."""
    columns = torch.cat(corners, -1)
    return ((columns == columns[..., :1]) & (columns <= 0)).all(-1, keepdim=True)


def _corners(values: Tensor, kind: str, dims: int) -> tuple[list[Tensor], Tensor]:
    count = CORNERS[kind]
    *corners, rest = values.split([dims] * count + [values.shape[-1] - count * dims], -1)
    return corners, rest


def _for_columns(by_axis: Tensor | Sequence[float], values: Tensor) -> Tensor:
    numbers = torch.as_tensor(by_axis).to(values).flip(-1)
    if numbers.ndim == 1:
        return numbers
    return numbers.view(len(numbers), *[1] * (values.ndim - 2), -1)
