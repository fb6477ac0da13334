"""A small picture of one sample at a level, for the report."""

import base64
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.samples import Samples
from coarsefine.grids.level import Level, scaled
from coarsefine.grids.resample import resample

LARGEST = {1: 2048, 2: 256}


def previews(samples: Samples, levels: list[Level]) -> list[dict[str, Any]]:
    """One sample at each level, as bytes on a common scale. A volume shows its middle slice."""
    stored = samples.peek(1)
    whole = _visible(stored[0])
    low, span = whole.min(), (whole.max() - whole.min()).clamp(min=1e-30)
    pictures = []
    for level in levels:
        x = _visible(samples.restrict(stored, level)[0])
        grid = tuple(x.shape[1:])
        if (edge := max(grid)) > (most := LARGEST[len(grid)]):
            x = resample(x, scaled(grid, (edge,) * len(grid), (most,) * len(grid)))
        cells = ((x - low) / span * 255).round().clamp(0, 255).to(torch.uint8).numpy()
        pictures.append({"shape": cells.shape, "bytes": base64.b64encode(cells.tobytes()).decode()})
    return pictures


def _visible(inputs: Tensor) -> Tensor:
    x = inputs[0].float().cpu()
    while x.ndim > 3:
        x = x[:, x.shape[1] // 2]
    return x if x.ndim == 3 and len(x) == 3 else x[:1]
