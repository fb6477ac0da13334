"""Networks for restoration. None has batch norm, so a window or a tile acts as the whole does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.grids.resample import interpolate
from coarsefine.models.layers import CONVOLUTIONS, target_units
from coarsefine.models.mesh_free import MeshFreeConv
from coarsefine.models.unet import UNet

RESIDUAL_SCALE = 0.3
"""With no normalisation, unscaled residual branches blow up at the best learning rates."""


class Restorer(nn.Module):
    """A network that adds a correction to its input. That starts at zero, so it does no harm.

    The body works on the input's grid, and gives `scale` values along each axis for every cell.
    """

    body: nn.Module

    def __init__(
        self,
        dims: int,
        in_channels: int,
        outputs: int,
        scale: Sequence[int],
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.dims, self.in_channels, self.scale = dims, in_channels, tuple(scale)
        self.corrections = outputs * math.prod(scale)
        self.skips = in_channels == outputs
        self.units = target_units(target_mean, target_std)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        if max(self.scale) > 1:
            y = pixel_shuffle(y, self.scale)
            x = interpolate(x, y.shape[2:])
        return self.units(y + x if self.skips else y)

    def _convolution(self, inputs: int, outputs: int, kernel: int = 3) -> nn.Module:
        return CONVOLUTIONS[self.dims](inputs, outputs, kernel, padding=kernel // 2)


class RestorationUNet(Restorer):
    def __init__(self, widths: Sequence[int] = (16, 32, 64), **common: Any) -> None:
        super().__init__(**common)
        ones = [1] * self.dims
        self.body = unet = UNet(
            self.dims, self.in_channels, self.corrections, widths, ones, norm=False
        )
        _zeroed(unet.head)


class RestorationResNet(Restorer):
    """Residual blocks of two convolutions, all on the input's grid."""

    def __init__(self, width: int = 24, depth: int = 3, **common: Any) -> None:
        super().__init__(**common)
        conv = self._convolution
        blocks = [
            _Residual(conv(width, width), nn.ReLU(True), conv(width, width)) for _ in range(depth)
        ]
        last = _zeroed(conv(width, self.corrections))
        self.body = nn.Sequential(conv(self.in_channels, width), *blocks, last)


class ESPCN(Restorer):
    """The three layers of Shi et al. (2016)."""

    def __init__(self, widths: Sequence[int] = (64, 32), **common: Any) -> None:
        super().__init__(**common)
        conv = self._convolution
        first, second = widths
        layers = conv(self.in_channels, first, 5), nn.Tanh(), conv(first, second), nn.Tanh()
        self.body = nn.Sequential(*layers, _zeroed(conv(second, self.corrections)))


class MeshFreeNet(Restorer):
    """Residual blocks of one mesh-free convolution, so that no layer depends on the grid."""

    def __init__(
        self, width: int = 16, depth: int = 3, filter_width: float = 1.5, **common: Any
    ) -> None:
        super().__init__(**common)
        conv = self._convolution
        blocks = [
            _Residual(
                MeshFreeConv(self.dims, width, width, width=filter_width),
                nn.SiLU(),
                conv(width, width, 1),
            )
            for _ in range(depth)
        ]
        last = _zeroed(conv(width, self.corrections, 1))
        self.body = nn.Sequential(conv(self.in_channels, width, 1), *blocks, last)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.add(input, super().forward(input), alpha=RESIDUAL_SCALE)


def pixel_shuffle(x: Tensor, scale: Sequence[int]) -> Tensor:
    """Return torch's pixel shuffle of `x`, for any number of axes."""
    dims, grid = len(scale), x.shape[2:]
    order = [axis for n in range(dims) for axis in (2 + dims + n, 2 + n)]
    cells = x.unflatten(1, (-1, *scale)).permute(0, 1, *order)
    return cells.reshape(*cells.shape[:2], *(edge * r for edge, r in zip(grid, scale, strict=True)))


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
