"""A convolution whose filters are defined on the continuum, and so mean the same on any grid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, check_integer, check_positive, format_shape
from coarsefine.grids.filters import mirrored
from coarsefine.grids.spacing import cell_edges
from coarsefine.grids.windows import box
from coarsefine.models.layers import CONVOLUTIONS


class MeshFreeConv(nn.Module):
    """A filter for each channel, applied by FFT, between two 1×1 convolutions.

    The filter's symbol is `exp(-kᵀAk/2 - i b·k) (c₀ + i c·k)`: diffusion with the covariance A, a
    drift by b, and a mix of the result with its gradient. Lengths are in cells of the full
    resolution, and `fit` tells the layer when it trains on a coarser grid.

    Args:
        dims: The number of spatial axes: 1, 2 or 3.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        filters: How many filters lie between them. By default `out_channels`.
        width: The filters' deviation before training. Two grids agree once it is about a cell of
            the coarser one.
        margin: How far the input is mirrored, against wrap-around. By default four widths. With 0
            it is periodic.
        extent: The length of a sample, or one for each axis. If given, lengths are in its units,
            and outside `fit` an input of any size is taken to be a whole sample.
    """

    def __init__(
        self,
        dims: int,
        in_channels: int,
        out_channels: int,
        filters: int | None = None,
        *,
        width: float = 1.5,
        margin: float | None = None,
        extent: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if dims not in CONVOLUTIONS:
            raise CoarsefineError(f"dims must be 1, 2 or 3; got {dims!r}.")
        filters = out_channels if filters is None else filters
        for count in (in_channels, out_channels, filters):
            check_integer("A number of channels or filters", count)
        lengths = extent if isinstance(extent, Sequence | None) else [extent] * dims
        self.extent = None if lengths is None else tuple(lengths)
        if self.extent is not None and len(self.extent) != dims:
            raise CoarsefineError(f"extent must be one length or {dims}; got {extent!r}.")
        for length in (width, margin or 1, *(self.extent or ())):
            check_positive("Each of width, margin and extent", length)
        self.dims, self.width = dims, width
        self.margin = 4 * width if margin is None else margin
        self.mix_in = CONVOLUTIONS[dims](in_channels, filters, 1, bias=False)
        self.mix_out = CONVOLUTIONS[dims](filters, out_channels, 1)
        # These four are in units of the width, so that one learning rate suits any unit.
        self.spread = nn.Parameter(torch.zeros(filters, dims, dims))
        """The Cholesky factor of A, with the logarithm of its diagonal."""
        self.drift = nn.Parameter(0.5 * torch.randn(filters, dims))
        self.value = nn.Parameter(torch.randn(filters))
        self.slope = nn.Parameter(torch.randn(filters, dims))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.dims + 2:
            raise CoarsefineError(
                f"MeshFreeConv takes samples, channels and {self.dims} axes; got "
                f"{format_shape(x.shape)}."
            )
        x = self.mix_in(x)
        # The FFT has no kernels for half precision.
        with torch.autocast(x.device.type, enabled=False):
            filtered = self._filtered(x.to(torch.promote_types(x.dtype, torch.float32)))
        return self.mix_out(filtered.to(x.dtype))

    def _filtered(self, x: Tensor) -> Tensor:
        grid, axes = x.shape[2:], tuple(range(2, x.ndim))
        spacing = cell_edges(tuple(grid), self.extent)
        margins = [math.ceil(self.margin / cell) for cell in spacing]
        for axis, edge, margin in zip(axes, grid, margins, strict=True):
            if margin:
                x = mirrored(x, axis, margin, _fast_length(edge + 2 * margin) - edge - margin)
        spectrum = torch.fft.rfftn(x, dim=axes) * self._symbol(x, spacing)
        x = torch.fft.irfftn(spectrum, x.shape[2:], axes)
        return x[box(margins, grid)]

    def _symbol(self, x: Tensor, spacing: Sequence[float]) -> Tensor:
        """Return each filter's frequency response, in the shape of the real FFT of `x`."""
        frequencies = [
            (torch.fft.rfftfreq if axis == self.dims - 1 else torch.fft.fftfreq)(
                edge, cell / self.width / (2 * math.pi), dtype=x.dtype, device=x.device
            )
            for axis, (edge, cell) in enumerate(zip(x.shape[2:], spacing, strict=True))
        ]
        k = torch.stack(torch.meshgrid(frequencies, indexing="ij")).flatten(1)
        spread, drift, value, slope = (
            p.to(x.dtype) for p in (self.spread, self.drift, self.value, self.slope)
        )
        factor = spread.tril(-1) + spread.diagonal(dim1=1, dim2=2).exp().diag_embed()
        exponent = (factor @ factor.mT).flatten(1) @ (k[:, None] * k).flatten(0, 1) / -2
        # Smaller values would be denormal numbers, which are slow.
        envelope = exponent.clamp(min=-40).exp()
        phase = drift @ k
        even, odd = envelope * value[:, None], envelope * (slope @ k)
        cos, sin = phase.cos(), phase.sin()
        symbol = torch.complex(even * cos + odd * sin, odd * cos - even * sin)
        return symbol.unflatten(1, [len(line) for line in frequencies])


def _fast_length(edge: int) -> int:
    """Return the next length with no prime factor above 5, at which the FFT is fast."""
    return next(n for n in range(edge, 2 * edge + 1) if 30 ** n.bit_length() % n == 0)
