"""What spoils clean samples: a blur and a coarser grid once, then fresh noise and holes."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coarsefine.grids.filters import blurred
from coarsefine.grids.resample import resample


@dataclass(frozen=True)
class Corruption:
    """A restoration task with every option settled. `Restoration` documents them."""

    kind: str
    low: float
    high: float
    dtype: str
    """That of the clean samples."""
    paired: bool
    """Whether the inputs are measurements, to which nothing is done."""
    noise: float
    blur: float
    missing: float
    hole: int
    scale: int

    def degrade(self, clean: Tensor) -> Tensor:
        """The part with no randomness, in the dtype of `clean`. Edges must divide by `scale`."""
        if not self.blur and self.scale == 1:
            return clean
        x = clean if clean.dtype == torch.float64 else clean.float()
        grid = tuple(edge // self.scale for edge in x.shape[2:])
        x = resample(blurred(x, self.blur, len(grid)) if self.blur else x, grid)
        return (x if clean.is_floating_point() else x.round()).to(clean.dtype)

    def spoil(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Noise and holes on a float batch. Whole-number data saturates, as its files would."""
        if self.noise:
            noise = torch.empty_like(x).normal_(0, self._deviation, generator=generator)
            x = noise.add_(x)
            if np.dtype(self.dtype).kind in "iu":
                x.clamp_(np.iinfo(self.dtype).min, float(np.iinfo(self.dtype).max))
        return x.masked_fill(self._holes(x, generator), self.low) if self.missing else x

    def spoil_repeatably(self, x: Tensor) -> Tensor:
        """Each sample seeds its own draw, so that every run, batch and rank scores the same."""
        if not (self.noise or self.missing):
            return x
        spoilt = []
        for sample in x.to("cpu", torch.float32).contiguous().split(1):
            generator = torch.Generator().manual_seed(zlib.crc32(sample.numpy().data))
            spoilt.append(self.spoil(sample, generator))
        return torch.cat(spoilt).to(x)

    @property
    def _deviation(self) -> float:
        return self.noise * (self.high - self.low)

    def _holes(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        """Cubes of a lattice, which lies anywhere against each sample's cells."""
        count, grid = len(x), x.shape[2:]
        lattice = [math.ceil(edge / self.hole) + 1 for edge in grid]
        holes = torch.rand(count, 1, *lattice, generator=generator, device=x.device) < self.missing
        for axis, edge in enumerate(grid, 2):
            offsets = torch.randint(self.hole, (count, 1), generator=generator, device=x.device)
            cubes = (torch.arange(edge, device=x.device) + offsets) // self.hole
            shape = [count, *(edge if other == axis else 1 for other in range(1, x.ndim))]
            holes = holes.take_along_dim(cubes.view(shape), axis)
        return holes
