"""PSNR and SSIM, for any number of axes. Each is the mean of the samples' own values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.grids.filters import filtered, gaussian
from coarsefine.tasks.restoration.corruption import Corruption

SSIM_DEVIATION, SSIM_RADIUS = 1.5, 5
SSIM_FLOORS = 0.01**2, 0.03**2
HIGHEST_PSNR = 100.0
"""One blank sample that is restored exactly must not make the mean infinite."""


def psnr(x: Tensor, y: Tensor) -> Tensor:
    """For each sample, on a range of 0 to 1."""
    return (-10 * (x - y).square().flatten(1).mean(1).log10()).clamp(max=HIGHEST_PSNR)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """For each sample, on a range of 0 to 1, as Wang et al. (2004) define it.

    torchmetrics has none for signals, and its filter is not separable, which is slow for volumes.
    """
    moments = torch.stack([x, y, x * x + y * y, x * y])
    for axis in range(3, moments.ndim):
        radius = min(SSIM_RADIUS, (moments.shape[axis] - 1) // 2)
        moments = filtered(moments, axis, gaussian(SSIM_DEVIATION, radius))
    a, b, squares, product = moments
    means, both = a * a + b * b, a * b
    light = (2 * both + SSIM_FLOORS[0]) / (means + SSIM_FLOORS[0])
    structure = (2 * (product - both) + SSIM_FLOORS[1]) / (squares - means + SSIM_FLOORS[1])
    return (light * structure).flatten(1).mean(1)


def normalised(x: Tensor, corruption: Corruption) -> Tensor:
    """On a range of 0 to 1. Whole-number data saturates, as it does in what `predict` writes."""
    x = x.float()
    if np.dtype(corruption.dtype).kind in "iu":
        x = x.clamp(np.iinfo(corruption.dtype).min, float(np.iinfo(corruption.dtype).max))
    return (x - corruption.low) / (corruption.high - corruption.low)


def fidelity_metrics(corruption: Corruption) -> dict[str, Any]:
    def averaged(measure: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        def metric(restored: Tensor, clean: Tensor) -> Tensor:
            x, y = normalised(restored, corruption), normalised(clean, corruption)
            # One sample at a time stays in the processor's cache.
            return torch.cat(list(map(measure, x.split(1), y.split(1)))).mean()

        return metric

    return {"psnr": averaged(psnr), "ssim": averaged(ssim)}
