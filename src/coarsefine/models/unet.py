"""A UNet that takes any size, for label maps and fields."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coarsefine.models.layers import CONVOLUTIONS, conv_block, target_units

WIDTHS, DEEP_WIDTHS = (16, 32, 64, 128), (8, 16, 32, 64, 128, 128)
"""Four levels see 68 cells across, and each further one doubles that. Most of the work is in the
outer levels, so a deeper network has narrower ones."""
THICK = 2
"""An axis whose cells are so many times longer than the finest is neither filtered nor halved."""


def unet_widths(levels: int, outputs: int, may_stay_coarse: bool, is_volume: bool) -> list[int]:
    """Return the widths of the default network, for samples that have room for so many levels.

    A coarse grid needs only four. A volume's kernels cost more, so four already count as deep.
    """
    levels = min(levels, len(WIDTHS)) if may_stay_coarse else levels
    if levels < len(WIDTHS) or (levels == len(WIDTHS) and not is_volume):
        return list(WIDTHS[:levels])
    narrowest = DEEP_WIDTHS[0] if outputs <= WIDTHS[0] else WIDTHS[0]
    return [max(narrowest, width) for width in DEEP_WIDTHS[:levels]]


class UNet(nn.Module):
    """One level for each width. `scale` is the output's grid over the input's, for each axis.

    With the `spacing` of the cells, the first levels work within thick slices, as nnU-Net's do.
    """

    def __init__(
        self,
        dims: int,
        in_channels: int,
        outputs: int,
        widths: Sequence[int],
        scale: Sequence[float],
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
        norm: bool = True,
        spacing: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.scale = tuple(scale)
        block = partial(conv_block, dims, norm=norm)
        strides, kernels = _strides_and_kernels(spacing or [1] * dims, len(widths))
        levels = zip(pairwise([in_channels, *widths]), strides, kernels, strict=True)
        self.down = nn.ModuleList(
            nn.Sequential(block(a, b, stride, kernel=kernel), block(b, b, kernel=kernel))
            for (a, b), stride, kernel in levels
        )
        ups = zip(pairwise(reversed(widths)), reversed(kernels[:-1]), strict=True)
        self.up = nn.ModuleList(_Up(dims, a, b, norm, kernel) for (a, b), kernel in ups)
        resized = any(ratio != 1 for ratio in scale)
        self.refine = block(widths[0], widths[0]) if resized else None
        self.head = CONVOLUTIONS[dims](widths[0], outputs, 1)
        self.units = target_units(target_mean, target_std)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            x = down(x)
            skips.append(x)
        for up, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = up(x, skip)
        if self.refine is not None:
            grid = [max(1, round(n * r)) for n, r in zip(x.shape[2:], self.scale, strict=True)]
            x = self.refine(interpolate(x, grid, "nearest-exact"))
        return self.units(self.head(x))


@torch.fx.wrap
def interpolate(x: Tensor, grid: Sequence[int], mode: str) -> Tensor:
    """Repeat cells in the type that they have. CUDA's autocast would make them float32."""
    if x.dtype not in (torch.bfloat16, torch.float16) or x.is_meta:
        return F.interpolate(x, grid, mode=mode)
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, grid, mode=mode)


def _strides_and_kernels(
    spacing: Sequence[float], levels: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Return each level's stride and kernel size on each axis."""
    strides, kernels = [[1] * len(spacing)], []
    for _ in range(levels):
        spacing = [length * stride for length, stride in zip(spacing, strides[-1], strict=True)]
        is_fine = [length < THICK * min(spacing) for length in spacing]
        kernels.append([3 if fine else 1 for fine in is_fine])
        strides.append([2 if fine else 1 for fine in is_fine])
    return strides[:-1], kernels


class _Up(nn.Module):
    def __init__(self, dims: int, inputs: int, outputs: int, norm: bool, kernel: list[int]) -> None:
        super().__init__()
        self.narrow = CONVOLUTIONS[dims](inputs, outputs, 1)
        self.merge = conv_block(dims, 2 * outputs, outputs, norm=norm, kernel=kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = interpolate(self.narrow(x), skip.shape[2:], "nearest")
        return self.merge(torch.cat([skip, x], 1))
