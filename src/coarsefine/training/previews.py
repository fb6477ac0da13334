"""Small pictures of samples, for the report. A volume shows its middle slice."""

import base64
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.samples import Samples
from coarsefine.grids.level import Level, scaled
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import box
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.metrics import normalised, psnr

LARGEST_EDGE = {1: 2048, 2: 256}
Picture = dict[str, Any]


def previews(samples: Samples, levels: list[Level]) -> list[Picture]:
    """Return one sample at each level, on a common scale."""
    stored = samples.peek(1)
    whole = _visible(stored.inputs[0])
    low = whole.min()
    span = (whole.max() - low).clamp(min=1e-30)
    pictures = []
    for level in levels:
        x = _visible(stored.at(level).inputs[0])
        grid = tuple(x.shape[1:])
        if (edge := max(grid)) > (most := LARGEST_EDGE[len(grid)]):
            x = resample(x, scaled(grid, (edge,) * len(grid), (most,) * len(grid)))
        pictures.append(_picture((x - low) / span))
    return pictures


def before_and_after(
    inputs: Tensor, outputs: Tensor, targets: Tensor, corruption: Corruption
) -> list[dict[str, Any]]:
    """Return pictures of each sample. Large ones show their middle, as shrinking hides noise."""
    inputs = resample(inputs, tuple(targets.shape[2:]), "decimate")
    given = {"input": inputs, "restored": outputs, "target": targets}
    parts = {name: normalised(x, corruption) for name, x in given.items()}
    unscored = {"target"}
    if not corruption.low <= inputs.mean() <= corruption.high:  # They are in other units.
        unscored.add("input")
        parts["input"] = (inputs - inputs.min()) / (inputs.max() - inputs.min())
    examples: list[dict[str, Any]] = [{} for _ in targets]
    for name, samples in parts.items():
        scored = name not in unscored and samples.shape == targets.shape
        scores = psnr(samples, parts["target"]).tolist() if scored else [None] * len(samples)
        for example, sample, score in zip(examples, samples, scores, strict=True):
            example[name] = _picture(_middle(_visible(sample))) | {"psnr": score}
    return examples


def _visible(sample: Tensor) -> Tensor:
    """Return the part of a sample that can be shown: RGB or one channel, in 1D or 2D."""
    x = sample.float().cpu()
    while x.ndim > 3:
        x = x[:, x.shape[1] // 2]
    return x if x.ndim == 3 and len(x) == 3 else x[:1]


def _middle(x: Tensor) -> Tensor:
    """Return the centre crop of at most the largest edge."""
    most = LARGEST_EDGE[x.ndim - 1]
    starts = [max(0, (edge - most) // 2) for edge in x.shape[1:]]
    return x[box(starts, [most] * len(starts))]


def _picture(x: Tensor) -> Picture:
    """Return values from 0 to 1 as bytes that JSON can hold."""
    cells = (x * 255).nan_to_num().round().clamp(0, 255).to(torch.uint8).numpy()
    return {"shape": cells.shape, "bytes": base64.b64encode(cells.tobytes()).decode()}
