"""What survives on a coarser grid. That bounds what a model there can reach."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from coarsefine.grids.level import Grid, Level, coarsened, scaled
from coarsefine.grids.resample import as_real, interpolate, resample
from coarsefine.tasks.problem import Problem

MOST_SAMPLES, MOST_VALUES, MOST_CLASSES = 16, 2**22, 16
"""How much is measured. Of many classes, those with the most cells are."""
BLOCK = 8
"""The edge over which a texture is averaged."""


def variance_kept(inputs: Tensor, grid: Grid) -> float:
    """Return the share of a batch's variance that the cells of `grid` can hold."""
    total, kept = (
        x.transpose(0, 1).flatten(1).var(1, correction=0).sum()
        for x in (inputs, resample(inputs, grid, "mean"))
    )
    return float(kept / total) if total > 0 else 1.0


def targets_kept(
    problem: Problem, maps: Tensor, levels: Sequence[Level]
) -> list[tuple[float, ...]]:
    """Return what the maps keep on each level, class by class or channel by channel.

    For classes that is the Dice of the round trip, and for fields 1 less its relative error.
    """
    periodic = problem.train.entries[0].periodic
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


def texture_lost(inputs: Tensor, maps: Tensor, levels: Sequence[Level]) -> list[float]:
    """Return how much of what the inputs' texture tells of the maps each level loses.

    A large region may be known only by its fine texture, which a round trip of its label does not
    show. So each map is fitted, block by block, to the inputs' means and to their roughness on each
    grid. The result is the share of its variance that needs the finer grids, for the map that needs
    them least.
    """
    blocks = coarsened(tuple(inputs.shape[2:]), BLOCK)

    def by_block(x: Tensor) -> Tensor:
        cells = resample(x, blocks, "mean").movedim(1, -1).flatten(0, -2).double()
        return cells - cells.mean(0)

    means, roughness, coarse = by_block(inputs), [], inputs
    for grid in (tuple(inputs.shape[2:]), *(level.grid for level in levels)):
        coarse = resample(coarse, grid, "mean")
        steps = (coarse - coarse.roll(1, axis) for axis in range(2, coarse.ndim))
        roughness.append(by_block(torch.cat([x.abs_().mean(1, keepdim=True) for x in steps], 1)))
    y = by_block(maps.nan_to_num(0))

    def explained(finest: int) -> Tensor:
        x = torch.cat([means, *roughness[finest:]], 1)
        fitted = x @ (torch.linalg.pinv(x.T @ x) @ (x.T @ y))
        return (fitted.square().sum(0) / y.square().sum(0)).nan_to_num(0)

    return [float((explained(0) - explained(n + 1)).min()) for n in range(len(levels))]


def some_maps(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return a few inputs and their targets, with a channel of 0 and 1 for each class.

    Both have the shape (samples, channels, *grid).
    """
    task, dims = problem.task, len(problem.grid)
    first = problem.train.peek(1).targets
    channels = min(MOST_CLASSES, max(1, (task.classes or 2) - 1))
    count = max(2, min(MOST_SAMPLES, MOST_VALUES // (first.numel() * channels)))
    some = problem.train.peek(count)
    inputs = as_real(problem.preprocessor.inputs(some).inputs.cpu())
    targets = some.targets.cpu().reshape(count, -1, *first.shape[-dims:])
    if not task.labelled:
        return inputs, as_real(targets)
    every = 1 + 2 * (targets.numel() // 2**20)  # An odd step meets every column.
    labels, counts = targets.flatten()[::every].unique(return_counts=True)
    by_size = labels[counts.argsort(descending=True)].tolist()
    # The commonest class is what lies around the others, and survives any grid.
    classes = [n for n in by_size if n >= 0 and n != task.ignore_index][1 : 1 + MOST_CLASSES]
    masks = [targets == n for n in classes or [math.inf]]
    return inputs, torch.cat(masks, 1).float()
