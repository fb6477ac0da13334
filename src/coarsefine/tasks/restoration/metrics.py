"""PSNR and SSIM, for any number of axes."""

import torch
from torch import Tensor

from coarsefine.grids.filters import filtered, gaussian

SSIM_DEVIATION, SSIM_RADIUS = 1.5, 5
SSIM_FLOORS = 0.01**2, 0.03**2
HIGHEST_PSNR = 100.0
"""One blank sample that is restored exactly must not make the mean infinite."""


def psnr(x: Tensor, y: Tensor) -> Tensor:
    """Return each sample's PSNR, for values from 0 to 1."""
    return (-10 * (x - y).square().flatten(1).mean(1).log10()).clamp(max=HIGHEST_PSNR)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Return each sample's SSIM, for values from 0 to 1, as Wang et al. (2004) define it.

    torchmetrics has none for signals, and its filter is not separable, which is slow for volumes.
    """
    moments = torch.stack([x, y, x * x + y * y, x * y])
    for axis in range(3, moments.ndim):
        radius = min(SSIM_RADIUS, (moments.shape[axis] - 1) // 2)
        moments = filtered(moments, axis, gaussian(SSIM_DEVIATION, radius))
    mean_x, mean_y, squares, product = moments
    squared_means = mean_x * mean_x + mean_y * mean_y
    product_of_means = mean_x * mean_y
    luminance = (2 * product_of_means + SSIM_FLOORS[0]) / (squared_means + SSIM_FLOORS[0])
    covariance = product - product_of_means
    structure = (2 * covariance + SSIM_FLOORS[1]) / (squares - squared_means + SSIM_FLOORS[1])
    return (luminance * structure).flatten(1).mean(1)
