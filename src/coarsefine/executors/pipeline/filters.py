"""Downsampling filters: what crosses a cut travels, and is stored, on a coarser grid."""

import math

import torch.nn.functional as F
from torch import Tensor

from coarsefine.surgery.cuts import Cut


def filtered_shape(cut: Cut, factor: float) -> tuple[int, ...]:
    """Return a sample's shape after the filter. Only a grid of one to three axes is filtered."""
    if not cut.spatial or len(cut.shape) > 4:
        return cut.shape
    return cut.shape[0], *(math.ceil(edge / factor) for edge in cut.shape[1:])


def restricted(batch: Tensor, shape: tuple[int, ...]) -> Tensor:
    return batch if batch.shape[1:] == shape else F.interpolate(batch, shape[1:], mode="area")


def prolonged(batch: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a new tensor, even of the same shape: the operation after a cut may work in place."""
    if batch.shape[1:] == shape:
        return batch.clone()
    return F.interpolate(batch, shape[1:], mode="nearest-exact")
