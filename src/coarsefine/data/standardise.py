"""Bringing each channel to zero mean and unit deviation, as the command does for files."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from coarsefine.data.regions import spread_cells
from coarsefine.data.rows import Rows, as_tensor

MAX_CACHED = 8


@dataclass(frozen=True)
class Standardiser:
    """The mean and deviation of each channel. Calling it standardises a batch."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    _cache: dict[object, tuple[Tensor, Tensor]] = field(
        default_factory=dict, compare=False, repr=False
    )

    @classmethod
    def measure(cls, inputs: Rows) -> "Standardiser":
        """Return the statistics of a spread of the cells, without NaN.

        A constant channel gets deviation 1.
        """
        channels = as_tensor(spread_cells(inputs)).double().movedim(1, 0).flatten(1)
        std, mean = torch.std_mean(channels, 1, correction=0)
        if mean.isnan().any():
            mean = channels.nanmean(1).nan_to_num(0)
            std = (channels - mean[:, None]).square().nanmean(1).sqrt()
        return cls(tuple(mean.tolist()), tuple(torch.where(std > 0, std, 1.0).tolist()))

    def __call__(self, x: Tensor) -> Tensor:
        # Broadcasting over a short last axis is slow, so the factors are spread over one sample.
        key = (x.shape[1:], x.stride()[1:], x.dtype, x.device)
        if key not in self._cache:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()
            shape = (-1,) + (1,) * (x.ndim - 2)
            mean, std = (
                torch.empty_like(x[:1]).copy_(torch.tensor(values).view(shape))
                for values in (self.mean, self.std)
            )
            self._cache[key] = mean, 1 / std
        mean, scale = self._cache[key]
        return (x - mean).mul_(scale)
