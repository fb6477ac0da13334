"""The two CosmoFlow networks, which predict cosmological parameters from particle counts."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.models.layers import (
    AVERAGE_POOLS,
    CONVOLUTIONS,
    MAX_POOLS,
    NORMS,
    check_depth,
    conv_block,
    perceptron,
    target_units,
)

WIDTHS = (16, 32, 64, 128, 256, 256, 256)
HALVINGS = (1, 1, 1, 2, 1, 0, 0)
"""How often each block halves the grid. The fourth has a stride, and the first five are pooled."""
MLPERF_WIDTHS = (32, 64, 128, 256, 512)
OUTPUT_LIMIT = 1.2


class CosmoFlow(nn.Module):
    """The network of the MRMF paper's authors. `depth` keeps the first so many convolutions."""

    def __init__(
        self,
        in_channels: int,
        grid: Sequence[int],
        outputs: int,
        depth: int = 7,
        hidden: Sequence[int] = (2048, 256),
        dropout: float = 0.05,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        check_depth(depth, len(WIDTHS))
        dims = len(grid)
        cells = list(grid)
        layers: list[nn.Module] = [NORMS[dims](in_channels)]
        for (a, b), halvings in zip(
            pairwise([in_channels, *WIDTHS[:depth]]), HALVINGS, strict=False
        ):
            stride = max(1, halvings)
            layers.append(conv_block(dims, a, b, stride))
            if halvings:
                layers.append(AVERAGE_POOLS[dims](2))
                cells = [math.ceil(edge / stride) // 2 for edge in cells]
        self.features = nn.Sequential(*layers)
        width = WIDTHS[depth - 1] * _cell_count(cells, grid)
        self.head = perceptron([width, *hidden, outputs], nn.ReLU, dropout)
        self.units = target_units(target_mean, target_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.units(self.head(self.features(x).flatten(1)))


class MLPerfCosmoFlow(nn.Module):
    """MLPerf's network. It takes raw counts, and its outputs lie within ±1.2."""

    def __init__(
        self,
        in_channels: int,
        grid: Sequence[int],
        outputs: int,
        depth: int = 5,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        check_depth(depth, len(MLPERF_WIDTHS))
        dims = len(grid)
        self.features = nn.Sequential(
            *(
                nn.Sequential(
                    CONVOLUTIONS[dims](a, b, 3, padding=1), nn.LeakyReLU(0.3), MAX_POOLS[dims](2)
                )
                for a, b in pairwise([in_channels, *MLPERF_WIDTHS[:depth]])
            )
        )
        width = MLPERF_WIDTHS[depth - 1] * _cell_count([edge >> depth for edge in grid], grid)
        self.head = perceptron([width, *hidden, outputs], lambda: nn.LeakyReLU(0.3), dropout)

    def forward(self, x: Tensor) -> Tensor:
        return OUTPUT_LIMIT * torch.tanh(self.head(self.features(torch.log1p(x)).flatten(1)))


def check_counts(inputs: Array, targets: Array) -> None:
    """Refuse data that MLPerf's network cannot represent."""
    if inputs.min() < 0 or abs(targets).max() > OUTPUT_LIMIT:
        raise CoarsefineError(
            f"cosmoflow-mlperf takes counts and predicts values within ±{OUTPUT_LIMIT}, but the "
            f"inputs start at {inputs.min():.3g} and the targets reach {abs(targets).max():.3g}. "
            "Scale the targets to [-1, 1], or use --model cosmoflow."
        )


def _cell_count(cells: Sequence[int], grid: Sequence[int]) -> int:
    if min(cells) < 1:
        raise CoarsefineError(
            f"Samples of {format_shape(grid)} are too small for this network. Lower its depth, as "
            f"with --model-options '{{depth: 3}}'."
        )
    return math.prod(cells)
