"""Makes a model show what it does with its feature maps, whatever its convolutions have learned.

Real features differ between grids through padding and lost detail, in any model. So they are
replaced by maps that are the same on every grid. An output that still differs is one that counts
cells, as a sum over them or a position among them does.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv, NormWithStatistics

RIPPLE = 0.002
"""A map varies by this share of its value. That gives it a peak and a slope, but is too little for
the way in which a model pools it to matter."""


class StandInFeatures:
    """Use it for the pass at full resolution first, and then for those on other grids."""

    def __init__(self, model: nn.Module) -> None:
        # A norm over the cells would magnify the ripple, so its output is replaced too.
        kinds = Conv, NormWithStatistics, nn.GroupNorm
        self._layers = [module for module in model.modules() if isinstance(module, kinds)]
        self._acts_on_grid: dict[int, bool] = {}
        """For each call of such a layer. One that follows a global pooling is left alone."""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Replace the feature maps of one forward pass."""
        calls = count()

        def replaced(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            if not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)):
                return output
            call = next(calls)
            on_grid = self._acts_on_grid.setdefault(call, math.prod(inputs[0].shape[2:]) > 1)
            return smooth_like(output, seed=call) if on_grid else output

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(replaced))
            yield


def smooth_like(maps: Tensor, seed: int) -> Tensor:
    """Return maps of the same shape whose values depend only on a cell's relative position.

    Every second sample is the negative of the one before, so that no ReLU silences all of them.
    """
    generator = torch.Generator().manual_seed(seed)
    samples, channels, *grid = maps.shape
    values = torch.randn(channels, generator=generator).to(maps.device)
    values = torch.stack([-values if sample % 2 else values for sample in range(samples)])
    ripple = torch.zeros((), device=maps.device)
    for edge in grid:
        centres = (torch.arange(edge, device=maps.device) + 0.5) / edge
        ripple = ripple[..., None] + torch.sin(2 * math.pi * centres)
    return (values.view(samples, channels, *[1] * len(grid)) * (1 + RIPPLE * ripple)).to(maps.dtype)
