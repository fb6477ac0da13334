"""One network for fields on the unit square, with a choice of the layer that mixes cells."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import coarsefine as cf

WIDTH, DEPTH, MODES = 16, 4, 8


class FourierLayer(nn.Module):
    """The layer of Li et al. (2021): a free matrix over the channels for each low frequency."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2 * MODES, MODES, WIDTH, WIDTH, 2) / WIDTH**2)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(x)
        rows = torch.arange(-MODES, MODES)
        weights = torch.view_as_complex(self.weights)
        mixed = torch.einsum("bixy,xyio->boxy", spectrum[:, :, rows, :MODES], weights)
        low = torch.zeros_like(spectrum[..., :MODES])
        low[:, :, rows] = mixed
        return torch.fft.irfft2(low, x.shape[2:])


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "ordinary": lambda: nn.Conv2d(WIDTH, WIDTH, 7, padding=3),
    # Like the Fourier layer it is periodic, so that both transform the same grid.
    "mesh-free": lambda: cf.MeshFreeConv(2, WIDTH, WIDTH, width=0.08, margin=0, extent=1),
    "fourier": FourierLayer,
}


class Operator(nn.Module):
    """Each block adds a 1×1 convolution to the layer. The input gets the cells' coordinates."""

    def __init__(self, layer: str = "mesh-free") -> None:
        super().__init__()
        self.lift, self.project = nn.Conv2d(3, WIDTH, 1), nn.Conv2d(WIDTH, 1, 1)
        self.layers = nn.ModuleList(LAYERS[layer]() for _ in range(DEPTH))
        self.skips = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 1) for _ in range(DEPTH))

    def forward(self, x: Tensor) -> Tensor:
        centres = [(torch.arange(edge) + 0.5) / edge - 0.5 for edge in x.shape[2:]]
        places = torch.stack(torch.meshgrid(centres, indexing="ij")).expand(len(x), -1, -1, -1)
        x = self.lift(torch.cat([x, 4 * places], 1))
        for layer, skip in zip(self.layers, self.skips, strict=True):
            x = F.gelu(layer(x) + skip(x))
        return self.project(x)
