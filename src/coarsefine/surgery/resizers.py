"""Layers that resize a model's inputs to a size of their own, as in torchvision's detectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from coarsefine.grids.level import Grid


def resizers_in(model: nn.Module) -> list[nn.Module]:
    """Return the layers that scale images to a shorter edge `min_size`, up to `max_size`."""
    return [
        module
        for module in model.modules()
        if isinstance(vars(module).get("min_size"), tuple | list)
        and isinstance(vars(module).get("max_size"), int)
    ]


@contextmanager
def resizing_in_proportion(layers: Sequence[Any], full: Grid, grid: Grid) -> Iterator[None]:
    """Have the layers enlarge inputs on `grid` only as much as they do those on `full`."""
    sizes = [(layer.min_size, layer.max_size) for layer in layers]
    for layer in layers:
        layer.min_size = tuple(round(size * min(grid) / min(full)) for size in layer.min_size)
        layer.max_size = round(layer.max_size * max(grid) / max(full))
    try:
        yield
    finally:
        for layer, size in zip(layers, sizes, strict=True):
            layer.min_size, layer.max_size = size
