"""Layers that the built-in networks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def conv_block(dims: int, inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        CONVOLUTIONS[dims](inputs, outputs, 3, stride=stride, padding=1, bias=False),
        NORMS[dims](outputs),
        nn.ReLU(inplace=True),
    )


class TargetUnits(nn.Module):
    """Scales each output channel to its target's units, so the layers before work near one."""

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
    return nn.Identity() if mean is None or std is None else TargetUnits(mean, std)
