"""Gaussian filters along any number of trailing axes."""

import math

import torch
from torch import Tensor


def gaussian(deviation: float, radius: int) -> list[float]:
    """Return the `2 * radius + 1` weights of a Gaussian kernel, which add up to one."""
    weights = [math.exp(-((cell / deviation) ** 2) / 2) for cell in range(-radius, radius + 1)]
    return [weight / math.fsum(weights) for weight in weights]


def filtered(x: Tensor, axis: int, weights: list[float]) -> Tensor:
    """Return `x` correlated with `weights` along `axis`, without padding, so that it shrinks."""
    edge = x.shape[axis] - len(weights) + 1
    total = x.narrow(axis, 0, edge) * weights[0]
    for offset, weight in enumerate(weights[1:], 1):
        total.add_(x.narrow(axis, offset, edge), alpha=weight)
    return total


def mirrored(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Return `x` padded along `axis` by reflection about its outer faces, by any amount."""
    edge = x.shape[axis]
    cells = torch.arange(-before, edge + after, device=x.device) % (2 * edge)
    return x.index_select(axis, cells.minimum(2 * edge - 1 - cells))


def blurred(x: Tensor, deviation: float, dims: int) -> Tensor:
    """Return `x` with a Gaussian blur along its last `dims` axes."""
    radius = math.ceil(3 * deviation)
    for axis in range(x.ndim - dims, x.ndim):
        x = filtered(mirrored(x, axis, radius, radius), axis, gaussian(deviation, radius))
    return x
