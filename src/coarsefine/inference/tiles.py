"""Applying a local function to a large sample in overlapping tiles."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from coarsefine.data.rows import Array

ALIGNMENT = 16
"""Tiles start at multiples of this, so that a network's strides meet the same cells in each."""
BLEND = 8
DEFAULT_TILES = {1: 2**16, 2: 512, 3: 96}
"""The edge of a tile, by the number of spatial axes."""


@dataclass(frozen=True)
class Tiling:
    """Tiles of `tile` cells along each axis, each read with a margin of `overlap`.

    The result equals that of one pass if the function looks no further than `overlap`. In case it
    does, neighbours also fade into each other over `BLEND` cells.
    """

    tile: int
    overlap: int

    def slabs(self, apply: Callable[[Array], Tensor], x: Array, axis: int = 1) -> Iterator[Tensor]:
        """Yield `apply(x)`, for `x` of shape (channels, *grid), in pieces along `axis`.

        Only a tile of `x` is read at a time. The result may be on a whole number of times its grid.
        """
        tile = math.ceil(self.tile / ALIGNMENT) * ALIGNMENT
        overlap = math.ceil(self.overlap / ALIGNMENT) * ALIGNMENT
        edge = x.shape[axis]
        start = 0
        fading = None  # The end of the previous tile, to blend into this one.
        while True:
            last = start + tile + BLEND + overlap >= edge
            end = edge if last else start + tile + BLEND
            low, high = max(0, start - overlap), min(edge, end + overlap)
            padded = x[(slice(None),) * axis + (slice(low, high),)]
            if axis == x.ndim - 1:
                y = apply(padded)
            else:
                y = torch.cat(list(self.slabs(apply, padded, axis + 1)), axis + 1)
            ratio = y.shape[axis] // (high - low)
            y = y.narrow(axis, ratio * (start - low), ratio * (end - start))
            if fading is not None:
                ramp = (torch.arange(ratio * BLEND, dtype=y.dtype) + 0.5) / (ratio * BLEND)
                band = y.narrow(axis, 0, ratio * BLEND)
                band.copy_(fading.lerp(band, ramp.view(-1, *[1] * (y.ndim - axis - 1))))
            if last:
                yield y
                return
            done, fading = y.split([ratio * tile, ratio * BLEND], axis)
            yield done
            start += tile
