"""Averaging gradients over the ranks that divide a batch, in one all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coarsefine.runtime.devices import to_device
from coarsefine.runtime.distributed import ProcessGroup


def averaged(
    group: ProcessGroup,
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    loss: Tensor | float,
    weight: Tensor | int,
) -> tuple[list[Tensor | None], Tensor]:
    """Return the means of the gradients and of the loss, with each rank counted by its `weight`.

    The gradients are overwritten. One that is None on every rank stays so.
    """
    device, used_here = parameters[0].device, [gradient is not None for gradient in gradients]
    pairs = zip(parameters, gradients, strict=True)
    filled = [torch.zeros_like(p) if gradient is None else gradient for p, gradient in pairs]
    values = [as_real(gradient) for gradient in filled]
    # After the gradients come the loss, the weight, and a 1 for each parameter that was used.
    tail = torch.ones(2 + len(parameters), dtype=values[0].dtype, device=device)
    tail = tail.to(torch.promote_types(tail.dtype, torch.float32))
    tail[:1].fill_(loss)
    if not all(used_here):
        tail[2:] = to_device(torch.tensor(used_here, device="cpu"), device)
    flat = torch.cat([*(gradient.reshape(-1) for gradient in values), tail])
    flat[: -len(parameters)].mul_(weight)  # A rank of weight zero has used its parameters too.
    group.all_reduce(flat)
    *parts, tail = flat.split([*(gradient.numel() for gradient in values), len(tail)])
    total = tail[1].masked_fill(tail[1] == 0, 1)
    for gradient, part in zip(values, parts, strict=True):
        torch.div(part.view(gradient.shape), total, out=gradient)
    if all(used_here):
        return list(filled), tail[0] / total
    uses = zip(filled, used_here, tail[2:].tolist(), strict=True)
    return [gradient if here or count else None for gradient, here, count in uses], tail[0] / total


def as_real(gradient: Tensor) -> Tensor:
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient
