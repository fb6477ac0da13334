"""How clean samples are corrupted: a blur and a coarser grid, then fresh noise and holes."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.grids.filters import blurred
from coarsefine.grids.resample import resample


@dataclass(frozen=True)
class Corruption:
    """A restoration task with every option settled. `Restoration` documents them."""

    kind: str
    low: float
    high: float
    dtype: str
    """The dtype of the clean samples."""
    paired: bool
    """Whether the inputs are measurements, to which nothing is done."""
    noise: float
    blur: float
    missing: float
    hole: int
    scale: int

    @property
    def degrades(self) -> bool:
        return bool(self.blur) or self.scale > 1

    def degrade(self, clean: Tensor) -> Tensor:
        """Return `clean` blurred and coarsened, in its dtype. Edges must divide by `scale`."""
        if not self.degrades:
            return clean
        x = clean if clean.dtype == torch.float64 else clean.float()
        grid = tuple(edge // self.scale for edge in x.shape[2:])
        x = resample(blurred(x, self.blur, len(grid)) if self.blur else x, grid)
        return (x if clean.is_floating_point() else x.round()).to(clean.dtype)

    def degraded_anew(self, batch: Batch) -> Batch:
        """Return a coarse level's batch with its inputs made from its targets.

        Restricting the inputs would narrow their filter, and teach the model to undo another one.
        """
        if not self.degrades:
            return batch
        inputs = self.degrade(batch.targets)
        # A model may give an output of one size at every level.
        return batch.with_inputs(inputs) if inputs.shape == batch.inputs.shape else batch

    def corrupt(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a float batch with random noise and holes."""
        if self.noise:
            deviation = self.noise * (self.high - self.low)
            noise = torch.empty_like(x).normal_(0, deviation, generator=generator)
            x = noise.add_(x)
            if self.limits is not None:
                x.clamp_(*self.limits)
        return x.masked_fill(self._holes(x, generator), self.low) if self.missing else x

    def corrupt_repeatably(self, x: Tensor) -> Tensor:
        """Return `corrupt(x)` seeded by each sample, so every run, batch and rank agrees."""
        if not (self.noise or self.missing):
            return x
        corrupted = []
        for sample in x.to("cpu", torch.float32).contiguous().split(1):
            generator = torch.Generator().manual_seed(zlib.crc32(sample.numpy().data))
            corrupted.append(self.corrupt(sample, generator))
        return torch.cat(corrupted).to(x)

    @property
    def limits(self) -> tuple[int, float] | None:
        """The values at which whole-number data saturates, as its files would. None for floats."""
        if np.dtype(self.dtype).kind not in "iu":
            return None
        return np.iinfo(self.dtype).min, float(np.iinfo(self.dtype).max)

    def _holes(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a mask of random cubes of a lattice, which each sample shifts at random."""
        count, grid = len(x), x.shape[2:]
        lattice = [math.ceil(edge / self.hole) + 1 for edge in grid]
        holes = torch.rand(count, 1, *lattice, generator=generator, device=x.device) < self.missing
        for axis, edge in enumerate(grid, 2):
            offsets = torch.randint(self.hole, (count, 1), generator=generator, device=x.device)
            cubes = (torch.arange(edge, device=x.device) + offsets) // self.hole
            shape = [count, *(edge if other == axis else 1 for other in range(1, x.ndim))]
            holes = holes.take_along_dim(cubes.view(shape), axis)
        return holes
