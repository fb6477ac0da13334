"""Chooses the grid for label maps and fields, from the sizes of the targets' structures."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile

from coarsefine.grids.level import Grid
from coarsefine.methods.auto import constants
from coarsefine.planning.fingerprint import Candidate, MapFingerprint


def choose_grid(found: MapFingerprint) -> tuple[Candidate, str]:
    """Return the grid on which the model is to run, and why."""
    if found.is_restoration:
        return found.candidates[0], "a restoration is about the finest detail"
    if found.is_pretrained:
        return found.candidates[0], "the model is pretrained, and has learned at that scale"
    largest = _grid_of_largest(found)
    if largest is found.candidates[0] and is_small(found, largest):
        return largest, "the samples are small already"
    if found.layout >= constants.SHARED_LAYOUT and largest.factor > 1:
        return largest, "the samples share a layout, so seeing much of one is worth some detail"
    sharp = min(largest, _coarsest_keeping(found, min), key=lambda one: one.factor)
    context = constants.CONTEXT * largest.factor / sharp.factor
    if sharp is largest or _share_seen(found, [context]) >= constants.LEAST_VIEW:
        return sharp, "a coarser one would lose too much of the targets"
    return largest, "on a finer one the model would see too little of the largest structures"


def _coarsest_keeping(found: MapFingerprint, pick: Callable[[Sequence[float]], float]) -> Candidate:
    """Return the coarsest grid that holds all classes or channels (`min`), or any (`max`)."""
    holding = takewhile(
        lambda one: one.kept and pick(one.kept) >= constants.KEPT_WELL, found.candidates[1:]
    )
    return [found.candidates[0], *holding][-1]


def _grid_of_largest(found: MapFingerprint) -> Candidate:
    """Return the coarsest useful grid that holds the class or channel of the largest structures."""
    return min(_coarsest_keeping(found, max), _coarsest_useful(found), key=lambda one: one.factor)


def _coarsest_useful(found: MapFingerprint) -> Candidate:
    """Past the first grid with small samples, a model would see no more and have fewer labels."""
    return next((one for one in found.candidates if is_small(found, one)), found.candidates[-1])


def is_small(found: MapFingerprint, grid: Candidate) -> bool:
    """Return whether two whole label maps fit in the smallest step, and the model sees them."""
    whole = found.edges_on(grid)
    fits = 2 * math.prod(whole) * found.passes <= smallest_step(found).cells
    return found.has_classes and fits and _share_seen(found, whole) >= constants.WHOLE_VIEW


def _share_seen(found: MapFingerprint, edges: Sequence[float]) -> float:
    """Return how much of the longest of these edges one of the model's outputs depends on."""
    return (found.view or math.inf) / max(edges)


def context_on(found: MapFingerprint, grid: Candidate) -> Grid:
    """Return the cells of `grid` that the model has to see, to make out the largest structures."""
    largest, whole = _grid_of_largest(found), found.edges_on(grid)
    if largest is _coarsest_useful(found) and not found.is_restoration:  # They may be larger still.
        return whole
    length = constants.CONTEXT * max(largest.factor, grid.factor) * min(found.spacing)
    axes = zip(whole, found.spacing_on(grid), strict=True)
    return tuple(min(edge, math.ceil(length / cell)) for edge, cell in axes)


def smallest_step(found: MapFingerprint) -> constants.SmallestStep:
    """Return the smallest step of all ranks together."""
    cells, windows, edge = constants.SMALLEST_STEPS[min(3, len(found.extent))]
    if found.is_restoration:  # Its targets are as rich as its inputs, so fewer cells do.
        affordable = found.pace.cells_in(1 / constants.RESTORING_STEPS) / found.passes
        cells = max(1, round(min(cells / 2, affordable)))
    windows = windows * found.passes if found.pace.may_change_batch else found.pace.batch_size
    return constants.SmallestStep(cells * found.passes, windows, edge)
