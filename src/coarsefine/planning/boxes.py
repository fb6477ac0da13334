"""How many of the boxes a detector could still find on each coarse grid."""

import torch

from coarsefine.grids.coordinates import box_edges
from coarsefine.grids.level import Grid, Level
from coarsefine.tasks.detection import objects_in
from coarsefine.tasks.problem import Problem

MEASURED_SAMPLES = 24
SMALLEST_BOX = 14
"""A detector finds objects of so many cells across, which is about two strides of its finest map.
From the blood cells."""


def boxes_kept(problem: Problem, levels: list[Level]) -> list[float]:
    """Return for each level the share of the boxes that stay large enough, in the worst class.

    A box that is too small even at full resolution is lost on every coarser grid.
    """
    some = problem.train.peek(min(MEASURED_SAMPLES, problem.train.count))
    found = [objects_in(sample) for sample in some.samples()]
    boxes = torch.cat([boxes for boxes, *_ in found]).float().cpu()
    labels = torch.cat([torch.zeros(len(x)) if y is None else y.cpu() for x, y, _ in found])
    shares = box_edges(boxes, len(problem.grid)) / torch.tensor(problem.grid)

    def kept(grid: Grid) -> float:
        is_large = ((shares * torch.tensor(grid)).amin(1) >= SMALLEST_BOX).float()
        return min((float(is_large[labels == n].mean()) for n in labels.unique()), default=0.0)

    return [kept(level.grid) for level in levels]
