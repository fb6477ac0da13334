"""The Neuron Inverter network, which predicts ion-channel conductances from voltage traces."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.models.layers import CONVOLUTIONS, MAX_POOLS, perceptron, target_units

KERNEL = 4


class NeuronInverter(nn.Module):
    def __init__(
        self,
        in_channels: int,
        grid: Sequence[int],
        outputs: int,
        widths: Sequence[int] = (30, 90, 180),
        hidden: Sequence[int] = (512, 512, 512, 256, 128),
        dropout: float = 0.05,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        dims = len(grid)
        cells = list(grid)
        blocks = []
        for a, b in pairwise([in_channels, *widths]):
            blocks.append(
                nn.Sequential(CONVOLUTIONS[dims](a, b, KERNEL), MAX_POOLS[dims](KERNEL), nn.ReLU())
            )
            cells = [(edge - KERNEL + 1) // KERNEL for edge in cells]
        if min(cells) < 1:
            raise CoarsefineError(
                f"Samples of {format_shape(grid)} are too short for this network. Give it fewer "
                f"blocks, as with --model-options '{{widths: [30, 90]}}'."
            )
        width = widths[-1] * math.prod(cells)
        self.features = nn.Sequential(*blocks)
        self.norm = nn.BatchNorm1d(width)
        self.head = perceptron([width, *hidden, outputs], nn.ReLU, dropout)
        self.units = target_units(target_mean, target_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.units(self.head(self.norm(self.features(x).flatten(1))))
