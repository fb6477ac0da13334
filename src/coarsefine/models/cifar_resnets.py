"""The deep residual networks that were made for CIFAR, for classes and vectors."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, check_integer
from coarsefine.models.layers import CONVOLUTIONS, GLOBAL_POOLS, NORMS, conv_block, target_units


class _GroupedResNet(nn.Module):
    """A stem, three groups of blocks on ever coarser grids, global pooling and a linear layer."""

    def __init__(
        self,
        stem: nn.Module,
        block: Callable[[int, int, int, int], nn.Module],
        blocks: int,
        widths: Sequence[int],
        dims: int,
        outputs: Sequence[int],
        target_mean: Sequence[float] | None,
        target_std: Sequence[float] | None,
    ) -> None:
        super().__init__()
        self.outputs = tuple(outputs)
        self.stem = stem
        self.groups = nn.Sequential()
        for group, (narrower, width) in enumerate(pairwise(widths)):
            first = block(dims, narrower, width, 2 if group else 1)
            rest = (block(dims, width, width, 1) for _ in range(blocks - 1))
            self.groups.append(nn.Sequential(first, *rest))
        self.finish: nn.Module = nn.Identity()
        self.pool = GLOBAL_POOLS[dims](1)
        self.head = nn.Linear(widths[-1], math.prod(outputs))
        self.units = target_units(target_mean, target_std)

    def forward(self, x: Tensor) -> Tensor:
        features = self.pool(self.finish(self.groups(self.stem(x)))).flatten(1)
        return self.units(self.head(features).unflatten(1, self.outputs))


class CifarResNet(_GroupedResNet):
    """He et al. (2016), with a projection where the shape changes. `depth` is 6n + 2."""

    def __init__(
        self,
        dims: int,
        in_channels: int,
        outputs: Sequence[int],
        depth: int = 20,
        width: int = 16,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
    ) -> None:
        check_integer("width", width)
        stem = conv_block(dims, in_channels, width)
        widths = [width, width, 2 * width, 4 * width]
        blocks = _blocks_per_group(depth, 2)
        super().__init__(stem, _BasicBlock, blocks, widths, dims, outputs, target_mean, target_std)


class WideResNet(_GroupedResNet):
    """Zagoruyko and Komodakis (2016). `depth` is 6n + 4, and `widen` multiplies the channels."""

    def __init__(
        self,
        dims: int,
        in_channels: int,
        outputs: Sequence[int],
        depth: int = 16,
        widen: int = 4,
        width: int = 16,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
    ) -> None:
        check_integer("widen", widen)
        check_integer("width", width)
        widths = [width, *(width * widen * 2**group for group in range(3))]
        stem = _convolution(dims, in_channels, width)
        blocks = _blocks_per_group(depth, 4)
        super().__init__(
            stem, _PreActivationBlock, blocks, widths, dims, outputs, target_mean, target_std
        )
        self.finish = nn.Sequential(NORMS[dims](widths[-1]), nn.ReLU(inplace=True))


class _BasicBlock(nn.Module):
    def __init__(self, dims: int, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = conv_block(dims, inputs, outputs, stride)
        self.second = nn.Sequential(_convolution(dims, outputs, outputs), NORMS[dims](outputs))
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut.append(_convolution(dims, inputs, outputs, stride, kernel=1))
            self.shortcut.append(NORMS[dims](outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(self.first(x)) + self.shortcut(x), inplace=True)


class _PreActivationBlock(nn.Module):
    def __init__(self, dims: int, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(NORMS[dims](inputs), nn.ReLU(inplace=True))
        self.first = conv_block(dims, inputs, outputs, stride)
        self.second = _convolution(dims, outputs, outputs)
        same = stride == 1 and inputs == outputs
        self.shortcut = None if same else _convolution(dims, inputs, outputs, stride, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        active = self.activate(x)
        change = self.second(self.first(active))
        return change + (x if self.shortcut is None else self.shortcut(active))


def _convolution(
    dims: int, inputs: int, outputs: int, stride: int = 1, kernel: int = 3
) -> nn.Module:
    return CONVOLUTIONS[dims](inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _blocks_per_group(depth: Any, others: int) -> int:
    """Return the number of blocks in each group, when `others` layers lie outside the blocks."""
    if type(depth) is not int or depth < 6 + others or (depth - others) % 6:
        usual = "20, 32, 44, 56 or 110" if others == 2 else "16, 22, 28 or 40"
        raise CoarsefineError(f"depth must be 6n + {others}, such as {usual}; got {depth!r}.")
    return (depth - others) // 6
