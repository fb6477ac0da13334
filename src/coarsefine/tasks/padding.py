"""Takes the padding off patches, for a loss that cannot be told to leave cells out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.torch_compat import map_leaves


def loss_without_padding(
    loss: Callable[[Any, Tensor], Tensor], output: Any, targets: Tensor, real: Tensor
) -> Tensor:
    """Return the loss over the cells that are `real`, a mask of shape (samples, *grid).

    A padded batch is scored sample by sample. Padding fills whole planes, also after a flip or a
    shift, so those are dropped from the targets and from every output that has a grid.
    """
    if real.all() or not real.any():
        return loss(output, targets)
    total = torch.zeros((), device=real.device)
    for row in real.flatten(1).any(1).nonzero().flatten().tolist():
        own = real[row]
        planes = [
            own.movedim(axis, 0).reshape(edge, -1).any(1) for axis, edge in enumerate(own.shape)
        ]

        def cropped(x: Tensor, row: int = row, planes: list[Tensor] = planes) -> Tensor:
            if x.ndim == 0 or len(x) != len(real):
                return x
            x = x[row : row + 1]
            for axis, kept in enumerate(planes if x.ndim > len(planes) else [], -len(planes)):
                edge = x.shape[axis]  # A deeply supervised output is coarser.
                under = torch.arange(edge, device=x.device) * len(kept) // edge
                x = x.index_select(axis, kept[under].nonzero().flatten())
            return x

        total = total + loss(map_leaves(Tensor, cropped, output), cropped(targets)) * own.sum()
    return total / real.sum()
