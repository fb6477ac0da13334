"""The small network that corrects a coarse model's maps on a finer grid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coarsefine.models.layers import NORMS
from coarsefine.models.unet import UNet


class Refiner(nn.Module):
    """Takes a sample's channels followed by the coarse model's, and adds a correction to those.

    The correction starts at zero, so training begins from exactly the coarse predictions. It is in
    units of `scales`, which has a number for each of the coarse model's channels.
    """

    scales: Tensor

    def __init__(
        self,
        dims: int,
        in_channels: int,
        scales: Sequence[float],
        widths: Sequence[int],
        spacing: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        channels = in_channels + len(scales)
        self.standardise = NORMS[dims](channels, affine=False)
        self.body = UNet(dims, channels, len(scales), widths, [1] * dims, spacing=spacing)
        for parameter in self.body.head.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("scales", torch.tensor(scales).view(-1, *[1] * dims))

    def forward(self, x: Tensor) -> Tensor:
        return x[:, -len(self.scales) :] + self.scales * self.body(self.standardise(x))
