"""Layers that the built-in networks share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError

CONVOLUTIONS: dict[int, Callable[..., nn.Module]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
AVERAGE_POOLS = {1: nn.AvgPool1d, 2: nn.AvgPool2d, 3: nn.AvgPool3d}
GLOBAL_POOLS = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d}
MAX_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}


def conv_block(
    dims: int,
    inputs: int,
    outputs: int,
    stride: int | Sequence[int] = 1,
    norm: bool = True,
    kernel: int | Sequence[int] = 3,
) -> nn.Sequential:
    """Return a padded convolution, batch norm if `norm` is set, and a ReLU."""
    kernels = tuple(kernel) if isinstance(kernel, Sequence) else (kernel,) * dims
    if any(edge % 2 == 0 for edge in kernels):
        raise ValueError(f"a kernel's size must be odd; got {kernel}")
    padding = tuple(edge // 2 for edge in kernels)
    return nn.Sequential(
        CONVOLUTIONS[dims](inputs, outputs, kernels, stride, padding, bias=not norm),
        NORMS[dims](outputs) if norm else nn.Identity(),
        nn.ReLU(inplace=True),
    )


def perceptron(
    widths: Sequence[int], activation: Callable[[], nn.Module], dropout: float
) -> nn.Sequential:
    """Return linear layers, each but the last with an activation and dropout."""
    layers = [(nn.Linear(a, b), activation(), nn.Dropout(dropout)) for a, b in pairwise(widths)]
    return nn.Sequential(*[layer for three in layers for layer in three][:-2])


def check_depth(depth: int, most: int) -> None:
    if depth not in range(1, most + 1):
        raise CoarsefineError(f"depth must be a whole number from 1 to {most}; got {depth!r}.")


class TargetUnits(nn.Module):
    """A last layer that scales each channel to its target's units, so others work near one."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.ndim - 2)
        return x * self.std.view(shape) + self.mean.view(shape)


def target_units(mean: Sequence[float] | None, std: Sequence[float] | None) -> nn.Module:
    """Return a `TargetUnits` layer, or the identity if there are no statistics."""
    return nn.Identity() if mean is None or std is None else TargetUnits(mean, std)
