"""Small pictures of samples, for the report. A volume shows its middle slice."""

import base64
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.samples import Samples
from coarsefine.grids.level import Level, Rule, scaled
from coarsefine.grids.resample import as_real, resample
from coarsefine.grids.windows import box
from coarsefine.tasks.base import Task

THUMBNAIL_EDGE = {1: 1024, 2: 160}
LARGEST_EDGE = {1: 2048, 2: 256}
Picture = dict[str, Any]


def previews(samples: Samples, levels: list[Level]) -> list[Picture]:
    """Return one sample at each level, on a common scale."""
    stored = samples.peek(1)
    whole = _visible(stored.inputs[0])
    low, span = _range(whole)
    pictures = []
    for level in levels:
        x = _visible(stored.at(level).inputs[0])
        grid = tuple(x.shape[1:])
        if (edge := max(grid)) > (most := LARGEST_EDGE[len(grid)]):
            x = resample(x, scaled(grid, (edge,) * len(grid), (most,) * len(grid)))
        pictures.append(_picture((x - low) / span))
    return pictures


def centre_picture(sample: Tensor) -> Picture:
    """Return a picture of values from 0 to 1. A large one is cropped, as shrinking hides noise."""
    x = _visible(sample)
    most = LARGEST_EDGE[x.ndim - 1]
    starts = [max(0, (edge - most) // 2) for edge in x.shape[1:]]
    return _picture(x[box(starts, [most] * len(starts))])


def _visible(sample: Tensor) -> Tensor:
    """Return the part of a sample that can be shown: RGB or one channel, in 1D or 2D."""
    x = (sample.abs() if sample.is_complex() else sample).float().cpu()
    while x.ndim > 3:
        x = x[:, x.shape[1] // 2]
    return x if x.ndim == 3 and len(x) == 3 else x[:1]


def _picture(x: Tensor) -> Picture:
    """Return values from 0 to 1 as bytes that JSON can hold."""
    cells = (x * 255).nan_to_num().round().clamp(0, 255).to(torch.uint8).numpy()
    return {"shape": cells.shape, "bytes": base64.b64encode(cells.tobytes()).decode()}


def thumbnail(sample: Tensor) -> Picture:
    """Return a small picture of one sample, over its own range."""
    return _picture(_stretched(_small(_visible(sample), "antialias")))


def map_pictures(
    task: Task, inputs: Tensor, truth: Tensor, predicted: Tensor
) -> dict[str, Picture]:
    """Return pictures of a sample, its target and its prediction. Masks are laid over the sample.

    A volume shows the slice across its shortest axis in which the prediction is most wrong.
    """
    dims, decided = inputs.ndim - 1, (truth, predicted)
    maps = [*task.shown_maps(*(x.reshape(-1, *x.shape[-dims:]).float().cpu() for x in decided))]
    parts = [resample(as_real(inputs[None])[0].cpu(), tuple(maps[0].shape[1:])), *maps]
    while parts[0].ndim > 3:
        axis = 1 + min(range(parts[0].ndim - 1), key=lambda n: parts[0].shape[1 + n])
        wrong = (parts[1] != parts[2]) if task.categorical else (parts[1] - parts[2]).abs()
        at = int(wrong.nan_to_num(0).movedim(axis, 0).flatten(1).sum(1).argmax())
        parts = [x.select(axis, at) for x in parts]
    shown = _stretched(_small(_visible(parts[0]), "antialias"))
    maps = [_small(x[:1], "decimate" if task.categorical else "antialias") for x in parts[1:]]
    if task.categorical and dims > 1:
        maps = [_overlaid(shown, labels[0].long()) for labels in maps]
    else:
        maps = list(_stretched(torch.stack(maps)))
    return dict(zip(("input", "true", "predicted"), map(_picture, (shown, *maps)), strict=True))


def _small(x: Tensor, rule: Rule) -> Tensor:
    grid, most = tuple(x.shape[1:]), THUMBNAIL_EDGE[x.ndim - 1]
    return resample(x, tuple(max(1, min(n, round(n * most / max(grid)))) for n in grid), rule)


def _stretched(x: Tensor) -> Tensor:
    low, span = _range(x)
    return (x - low) / span


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest value and the distance to the highest, without missing cells."""
    low, high = x.nan_to_num(x.nanmean().item()).aminmax()
    return low, (high - low).clamp(min=1e-30)


def _overlaid(picture: Tensor, labels: Tensor) -> Tensor:
    """Return a picture in grey, with a colour over each class but the background."""
    hues = labels * 0.618 + torch.tensor([0, 2 / 3, 1 / 3]).view(3, 1, 1) + 0.45
    colours = ((hues % 1 * 6 - 3).abs() - 1).clamp(0, 1)
    grey = picture.mean(0, keepdim=True).expand(3, -1, -1)
    return torch.where(labels > 0, 0.45 * grey + 0.55 * colours, grey)
