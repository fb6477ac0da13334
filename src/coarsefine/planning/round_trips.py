"""What survives on a coarser grid. That bounds what a model there can reach."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.resample import as_real, interpolate, resample
from coarsefine.tasks.problem import Problem

MOST_SAMPLES, MOST_VALUES, MOST_CLASSES = 16, 2**22, 16
"""How much is measured. Of many classes, those with the most cells are."""


def variance_kept(inputs: Tensor, grid: Grid) -> float:
    """Return the share of a batch's variance that the cells of `grid` can hold."""
    total, kept = (
        x.transpose(0, 1).flatten(1).var(1, correction=0).sum()
        for x in (inputs, resample(inputs, grid, "mean"))
    )
    return float(kept / total) if total > 0 else 1.0


def targets_kept(problem: Problem, levels: Sequence[Level]) -> list[tuple[float, ...]]:
    """Return what the maps keep on each level, class by class or channel by channel.

    For classes that is the Dice of the round trip, and for fields 1 less its relative error.
    """
    maps, periodic = _maps(problem), problem.train.entries[0].periodic
    grid, axes = tuple(maps.shape[2:]), [0, *range(2, maps.ndim)]
    is_known = ~maps.isnan()
    values = maps.nan_to_num(0)
    spread = (maps - maps.nanmean(axes, keepdim=True)).square().nansum(axes)
    varies, found, coarse = spread > 0, [], maps
    for level in levels:
        coarse = resample(coarse, scaled(grid, problem.grid, level.grid), "mean")
        back = interpolate(coarse, grid, periodic).nan_to_num_(0)
        if problem.task.categorical:
            back = back.gt_(0.5).mul_(is_known)
            kept = 2 * (back * values).sum(axes) / (back.sum(axes) + values.sum(axes))
        else:
            kept = 1 - (back.sub_(values).mul_(is_known).square_().sum(axes) / spread).sqrt()
        found.append(tuple(kept[varies].clamp(0, 1).tolist()))
    return found


def _maps(problem: Problem) -> Tensor:
    """Return a few targets as (samples, channels, *grid), with a channel of 0 and 1 for a class."""
    task, dims = problem.task, len(problem.grid)
    first = problem.train.peek(1).targets
    channels = min(MOST_CLASSES, max(1, (task.classes or 2) - 1))
    count = max(2, min(MOST_SAMPLES, MOST_VALUES // (first.numel() * channels)))
    targets = problem.train.peek(count).targets.cpu()
    targets = targets.reshape(count, -1, *targets.shape[-dims:])
    if not task.labelled:
        return as_real(targets)
    labels, counts = targets.flatten()[:: 1 + 2 * (targets.numel() // 2**20)].unique(
        return_counts=True
    )
    by_size = labels[counts.argsort(descending=True)].tolist()
    # The commonest class is what lies around the others, and survives any grid.
    classes = [n for n in by_size if n >= 0 and n != task.ignore_index][1 : 1 + MOST_CLASSES]
    masks = [targets == n for n in classes or [math.inf]]
    return torch.cat(masks, 1).float()
