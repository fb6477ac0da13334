"""A small residual network with global pooling, for classes and vectors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from coarsefine.models.layers import GLOBAL_POOLS, conv_block, target_units

SIGNAL_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 128, 128, 128, 128, 128)
"""Halving a signal saves only half of the work, so its widths grow more slowly than an image's."""
SHORT_SIGNAL, LARGE_EDGE = 1024, 256


def layer_sizes(grid: Sequence[int], may_stay_coarse: bool = False) -> dict[str, Any]:
    """Return the widths, strides and kernels of a `ResNet` that suits samples on `grid`.

    Large samples get a longer first stride, since most of the work is in the first layers. Images
    that `may_stay_coarse` get neither that nor more layers, as a coarser grid saves more.
    """
    edge = max(grid)
    if len(grid) == 1 and edge >= SHORT_SIGNAL:
        stride = 8 if edge >= 4 * SHORT_SIGNAL else 4
        # With one layer for each halving down to 32 cells, the last sees a third of the signal.
        layers = 1 + round(math.log2(edge / stride / 32))
        sizes = {"stem_stride": stride, "stem_kernel": 2 * stride - 1, "kernel": 5}
        return {"widths": list(SIGNAL_WIDTHS[:layers]), **sizes}
    layers = min(8, max(4, round(math.log2(max(1, edge / 8)))))
    if len(grid) == 2 and layers > 4 and may_stay_coarse:
        return {"widths": [16, 32, 64, 128], "stem_stride": 2}
    if len(grid) > 1 and edge >= LARGE_EDGE:
        widths = [min(16 * 2**i, 128) for i in range(layers)]
        return {"widths": widths, "stem_stride": 4, "stem_kernel": 5}
    widths = [min(16 * 2**i, 256) for i in range(layers)]
    return {"widths": widths, "stem_stride": 2 if edge >= 64 else 1}


class ResNet(nn.Module):
    """A stem, then for each further width a strided convolution and a residual one."""

    def __init__(
        self,
        dims: int,
        in_channels: int,
        outputs: Sequence[int],
        widths: Sequence[int],
        stem_stride: int,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
        stem_kernel: int = 3,
        kernel: int = 3,
    ) -> None:
        super().__init__()
        self.outputs = tuple(outputs)
        self.stem = conv_block(dims, in_channels, widths[0], stem_stride, kernel=stem_kernel)
        self.stages = nn.Sequential(*(_Stage(dims, a, b, kernel) for a, b in pairwise(widths)))
        self.head = nn.Linear(widths[-1], math.prod(outputs))
        self.units = target_units(target_mean, target_std)
        self.pool = GLOBAL_POOLS[dims](1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.pool(self.stages(self.stem(x))).flatten(1)
        return self.units(self.head(features).unflatten(1, self.outputs))


class _Stage(nn.Module):
    def __init__(self, dims: int, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.down = conv_block(dims, inputs, outputs, stride=2, kernel=kernel)
        self.residual = conv_block(dims, outputs, outputs, kernel=kernel)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.residual(x)
