"""What is done to each sample before the network sees it, and how its output is brought back.

Training, evaluation, prediction and exported models all run this. The standardisation that all
samples share follows on the device, in `tasks.preprocessing`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.rows import Array, as_tensor
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import box_of

NEAR_FLOAT_LIMIT = 1e38
"""A no-data tag gives the extremes of float32 with too few digits to compare them exactly."""
MEASURED_VALUES = 2**26
"""Of a larger sample, only a spread gives its mean and deviation."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    grid: Grid | None = None
    """The size to which samples are brought. None leaves each at its own."""
    resizes: bool = False
    """Whether they are resized to it, as images are. Otherwise they are padded or cropped."""
    keeps_aspect: bool = False
    """Whether they are scaled to fit it and then padded. Only those that are resized may grow."""
    own_scale: bool = False
    """Whether each sample is standardised by itself."""
    unit_channels: Sequence[int] = ()
    """The channels that are in physical units, which `own_scale` leaves as they are."""

    @property
    def changes_samples(self) -> bool:
        return self.own_scale or self.grid is not None

    def apply(self, cells: Array, spaced_grid: Grid | None = None) -> Array:
        """Return one sample, of shape (channels, *edges), as the network is to get it.

        It is first resampled to `spaced_grid`, its size at the spacing that all samples share.
        """
        if spaced_grid is not None:
            cells = _resized(cells, spaced_grid)
        if self.own_scale:
            cells = self.scaled(_writable(cells)[None].float())[0].numpy()
        if self.grid is None:
            return cells
        if self.keeps_aspect:
            size = np.array(cells.shape[1:])
            factor = min(*(self.grid / size), math.inf if self.resizes else 1)
            fitting = (factor * size).round().clip(1).astype(int).tolist()
            return pad_or_crop(_resized(cells, tuple(fitting)), self.grid)
        return _resized(cells, self.grid) if self.resizes else pad_or_crop(cells, self.grid)

    def undo(self, outputs: Tensor, spaced_grid: Grid, own_grid: Grid) -> Tensor:
        """Return a batch of maps on the samples' own grid, without any padding."""
        if self.grid is not None and not self.resizes:
            outputs = as_tensor(pad_or_crop(outputs.numpy(), spaced_grid))
        return resample(outputs, own_grid)

    def scaled(self, batch: Tensor) -> Tensor:
        """Return each sample with zero mean and unit deviation in each channel. NaN stays NaN."""
        if not self.own_scale:
            return batch
        channels, *grid = batch.shape[1:]
        stride = math.ceil((channels * math.prod(grid) / MEASURED_VALUES) ** (1 / len(grid)))
        some, axes = batch[box_of([slice(None, None, stride)] * len(grid))], [*range(2, batch.ndim)]
        known = ~some.isnan()
        count = known.sum(axes, keepdim=True).clamp(min=1)
        mean = torch.where(known, some, 0).sum(axes, keepdim=True) / count
        std = (torch.where(known, some - mean, 0).square().sum(axes, keepdim=True) / count).sqrt()
        is_scaled = torch.tensor(
            [n not in self.unit_channels for n in range(channels)], device="cpu"
        )
        is_scaled = is_scaled.view(-1, *[1] * len(grid))
        return (batch - mean * is_scaled).div_(torch.where(is_scaled & (std > 0), std, 1))


def is_missing(cells: Any, nodata: float) -> Any:
    """Return where an array or a tensor of floats is not finite, or has the value `nodata`."""
    missing = ~(abs(cells) < math.inf)
    if abs(nodata) > NEAR_FLOAT_LIMIT:
        return missing | (cells * math.copysign(1, nodata) > NEAR_FLOAT_LIMIT)
    return missing | (cells == nodata) | (cells == float(np.float32(nodata)))


def pad_or_crop(cells: Array, grid: Grid, fill: float = 0) -> Array:
    """Pad or crop `cells` to `grid`: a signal at its end, and anything else around its middle.

    Framing the result to the size of `cells` undoes the padding.
    """
    size = cells.shape[-len(grid) :]
    if size == grid:
        return cells
    result = np.full((*cells.shape[: -len(grid)], *grid), fill, cells.dtype)
    overlap = np.minimum(size, grid).tolist()

    def window(edges: Grid) -> tuple[slice, ...]:
        if len(edges) == 1:
            return (slice(overlap[0]),)
        starts = [(edge - length) // 2 for edge, length in zip(edges, overlap, strict=True)]
        return tuple(slice(at, at + length) for at, length in zip(starts, overlap, strict=True))

    channels = (slice(None),) * (cells.ndim - len(grid))
    result[channels + window(grid)] = cells[channels + window(size)]
    return result


def _resized(cells: Array, grid: Grid) -> Array:
    """Return one sample on `grid`, in its own dtype."""
    if cells.shape[1:] == grid:
        return cells
    values: Array = resample(_writable(cells)[None], grid)[0].numpy()
    rounded = values.dtype.kind != cells.dtype.kind
    return values.round().astype(cells.dtype) if rounded else values


def _writable(cells: Array) -> Tensor:
    return as_tensor(np.require(cells, requirements="W"))
