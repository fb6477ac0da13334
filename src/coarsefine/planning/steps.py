"""What coarse grids keep of the data of a user's step, where that is more than one target."""

import torch

from coarsefine.grids.coordinates import box_edges
from coarsefine.grids.level import Level
from coarsefine.tasks.problem import Problem

MEASURED_SAMPLES = 16
SMALLEST_BOX = 6
"""A detector finds objects of so many cells across. Its finest maps have a stride of 4 or 8."""


def boxes_kept(problem: Problem, levels: list[Level]) -> list[float]:
    """Return for each level the share of the boxes that can be found there, of those that can be
    at full resolution."""
    some, dims = problem.train.peek(min(MEASURED_SAMPLES, problem.train.count)), len(problem.grid)
    place = [entry.kind for entry in some.entries].index("boxes")
    boxes = [one.tensors[place].flatten(0, -2).float().cpu() for one in some.samples()]
    shares = box_edges(torch.cat(boxes), dims) / torch.tensor(problem.grid)

    def found(grid: tuple[int, ...]) -> int:
        return int(((shares * torch.tensor(grid)).amin(1) >= SMALLEST_BOX).sum())

    return [found(level.grid) / max(1, found(problem.grid)) for level in levels]
