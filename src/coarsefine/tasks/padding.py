"""Takes the padding off patches, for a user's loss, which cannot be told to leave cells out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.tasks.outputs import main_output


def loss_without_padding(
    loss: Callable[[Any, Batch], Tensor], output: Any, batch: Batch, real: Tensor
) -> Tensor:
    """Return the loss over the cells that are `real`, a mask of shape (samples, *grid).

    A padded batch is scored sample by sample. Padding fills whole planes, also after a flip or a
    shift, so those are dropped from every entry and every output that has a grid.
    """
    on_device = [
        real.movedim(axis, 1).reshape(len(real), edge, -1).any(2)
        for axis, edge in enumerate(real.shape[1:], 1)
    ]
    # The host needs these for the crops' shapes, and has to wait for them once. It cannot know
    # them beforehand, since augmentation on the device moves the padding.
    planes = list(torch.cat(on_device, 1).cpu().split(list(real.shape[1:]), 1))
    if all(is_real.all() for is_real in planes):
        return loss(output, batch)
    total = 0 * main_output(output).sum()  # On a coarse grid a thin sample may have no cell left.
    for row in planes[0].any(1).nonzero().flatten().tolist():
        cropped = partial(_cropped, row=row, planes=planes)
        tensors = [
            tensor[row : row + 1] if entry.kind == "other" else cropped(tensor)
            for tensor, entry in zip(batch.tensors, batch.entries, strict=True)
        ]
        value = loss(map_leaves(Tensor, cropped, output), Batch(tuple(tensors), batch.entries))
        total = total + value * real[row].sum()
    return total / real.sum().clamp(min=1)


def _cropped(x: Tensor, row: int, planes: list[Tensor]) -> Tensor:
    """Return one sample of a batch, with only the `planes` that are real on each axis."""
    if x.ndim == 0 or len(x) != len(planes[0]):
        return x
    x = x[row : row + 1]
    for axis, is_real in enumerate(planes if x.ndim > len(planes) else [], -len(planes)):
        edge = x.shape[axis]  # A deeply supervised output is coarser.
        under = torch.arange(edge, device="cpu") * is_real.shape[1] // edge
        x = x.index_select(axis, to_device(is_real[row, under].nonzero().flatten(), x.device))
    return x
