"""The plan for label maps and fields: one grid for the model, and perhaps a refiner above it.

A network computes something else at another scale, so a handover between grids would throw away
what it has learned. The model therefore trains on one grid throughout.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from coarsefine.data.patch_size import shortened
from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid, Level, grid_name, scaled
from coarsefine.methods.auto import constants
from coarsefine.methods.auto.decision import Decision
from coarsefine.plan import Stage
from coarsefine.planning.fingerprint import Candidate, MapFingerprint


def choose_grid(found: MapFingerprint) -> tuple[Candidate, str]:
    """Return the grid on which the model is to run, and why."""
    if found.is_restoration:
        return found.candidates[0], "a restoration is about the finest detail"
    if found.is_pretrained:
        return found.candidates[0], "the model is pretrained, and has learned at that scale"
    largest = _structure(found)
    most = _coarsest_keeping(found, partial(np.quantile, q=1 / 3), constants.KEPT_BY_MOST)
    usual = min(largest, most, key=lambda one: one.factor)

    def views(grid: Candidate) -> float:
        """Return how many times the model's view holds the context that it needs."""
        return (found.view or math.inf) / max(_context(found, grid))

    least, ample = constants.VIEWS
    if usual is not largest and views(usual) < least:
        return largest, "on a finer one the model would see too little of the largest structures"
    for one in found.candidates[: found.candidates.index(usual)]:
        steps = found.pace.steps(math.prod(_context(found, one)), _fewest_windows(found))
        if views(one) >= ample and steps >= constants.AMPLE_STEPS:
            return one, f"the model sees enough there, and the budget buys {steps:,.0f} steps"
    return usual, "a coarser one would lose too much of the targets, or have too few cells"


def plan(found: MapFingerprint, grid: Candidate, why: str, may_refine: bool) -> Decision:
    """Return the stages of a model on `grid`."""
    reasons: list[str] = []
    if grid.factor == 1:
        return Decision(_stages_on(found, grid, 1.0, reasons), grid, why, reasons)
    refining = _refining_stage(found, grid, reasons) if may_refine and found.can_refine else None
    stages = _stages_on(found, grid, 1 - refining.share if refining else 1.0, reasons)
    stages = [replace(stage, scored=True) for stage in stages] + ([refining] if refining else [])
    if may_refine and found.can_review:  # The labels may depend on the inputs' finest detail.
        fallback = _stages_on(found, found.candidates[0], 1.0, [])[-1]
        stages[0] = replace(stages[0], reviewed=True)
        stages.append(replace(fallback, share=1.0, is_fallback=True))
    return Decision(stages, grid, why, reasons)


def usual_level(found: MapFingerprint, grid: Candidate) -> Level:
    """Return the level of whole samples on `grid`, or of patches with as many cells as usual."""
    if not found.is_patched or grid.factor == 1:
        return grid.level
    return replace(grid.level, window=_even(tuple(map(min, _whole(found, grid), found.full.grid))))


def _coarsest_keeping(
    found: MapFingerprint, summary: Callable[[Sequence[float]], float], least: float
) -> Candidate:
    """Return the coarsest grid on which a `summary` of what the targets keep is at `least` so."""
    holding = takewhile(lambda one: one.kept and summary(one.kept) >= least, found.candidates[1:])
    return [found.candidates[0], *holding][-1]


def _structure(found: MapFingerprint) -> Candidate:
    """Return the coarsest grid that holds the class or the channel with the largest structures."""
    return _coarsest_keeping(found, max, constants.KEPT_BY_LARGEST)


def _whole(found: MapFingerprint, grid: Candidate) -> Grid:
    """Return the edges of a whole sample on `grid`."""
    return scaled(found.extent, found.full.grid, grid.level.grid)


def _spacing(found: MapFingerprint, grid: Candidate) -> list[float]:
    axes = zip(found.spacing, found.full.grid, grid.level.grid, strict=True)
    return [length * fine / coarse for length, fine, coarse in axes]


def _context(found: MapFingerprint, grid: Candidate) -> Grid:
    """Return the cells of `grid` that the model has to see, to make out the largest structures."""
    structure = _structure(found)
    length = constants.WINDOW * max(structure.factor, grid.factor) * min(found.spacing)
    if structure is found.candidates[-1] and structure.factor > 1:  # They may be larger still.
        length = math.inf
    axes = zip(_whole(found, grid), _spacing(found, grid), strict=True)
    return tuple(round(min(edge, max(constants.WINDOW / 2, length / cell))) for edge, cell in axes)


def _fewest_windows(found: MapFingerprint) -> int:
    if not found.pace.may_change_batch:
        return found.pace.batch_size
    return constants.FEWEST_WINDOWS[min(3, len(found.extent))] * found.ranks


def _step_cells(found: MapFingerprint, share: float) -> float:
    """Return the cells of a step: the fewest, or more if they are nearly free or time is ample."""
    pace, fewest = found.pace, constants.STEP_CELLS[min(3, len(found.extent))] * found.ranks
    if found.is_restoration:  # Every cell has a target of its own, with little noise.
        fewest //= 2
    if not pace.budget.timed:
        return fewest
    affordable = (
        share * pace.budget.amount / (2 * constants.ENOUGH_STEPS) - pace.fixed
    ) / pace.each
    return max(fewest, pace.fixed / pace.each, math.sqrt(max(0, affordable) * fewest))


def _stages_on(
    found: MapFingerprint, grid: Candidate, share: float, reasons: list[str]
) -> list[Stage]:
    pace, level, whole, usual = (
        found.pace,
        grid.level,
        _whole(found, grid),
        usual_level(found, grid),
    )
    if not (pace.budget.timed or found.is_restoration):  # Fewer cells would buy no more steps.
        return [Stage(usual, share, pace.batch_size)]

    cells = _step_cells(found, share)
    window = shortened(usual.shape, cells / _fewest_windows(found), _spacing(found, grid))
    # A deep network must see more than its padding, and a field all that its values depend on.
    least = [max(constants.WINDOW, (found.view or 0) // 2) // (2 if len(whole) > 2 else 1)] * len(
        whole
    )
    if not found.has_classes:
        least = list(map(max, least, _context(found, grid)))
    window = _even(tuple(map(min, usual.shape, map(max, window, least))))
    saves_little = not found.is_patched and 4 * math.prod(window) > math.prod(usual.shape)
    level = replace(level, window=window) if found.takes_windows and not saves_little else usual

    def batch_size(shape: Grid) -> int:
        if not pace.may_change_batch:
            return pace.batch_size
        size = max(2, round(cells / math.prod(shape) / found.ranks)) * found.ranks
        return size if found.is_patched else min(size, max(pace.epoch_size, 2 * found.ranks))

    stage = Stage(level, share, batch_size(level.shape))
    if level.shape == usual.shape:
        return [stage]
    reasons.append(
        f"Batches of {stage.batch_size} windows of {format_shape(window)}: small steps learn more "
        "in the same time."
    )
    if found.view is not None:
        return [stage]
    reasons.append("The model sees all of its input at once, so it ends on larger samples.")
    last = Stage(usual, share * constants.WHOLE_SHARE, batch_size(usual.shape))
    return [replace(stage, share=share - last.share), last]


def _even(window: Grid) -> Grid:
    """Return a window whose longer edges halve evenly three times."""
    return tuple(edge - edge % 8 if edge >= 16 else edge for edge in window)


def _refining_stage(found: MapFingerprint, grid: Candidate, reasons: list[str]) -> Stage | None:
    """Return a refiner's stage, if the budget outlasts what the model's grid can give."""
    pace, [alone, *_] = found.pace, _stages_on(found, grid, 1.0, [])
    cells = constants.STEP_CELLS[len(found.extent)] * found.ranks
    counted = pace.budget.steps(pace.epoch_size, alone.batch_size)
    steps = counted or pace.budget.amount / pace.cost(max(cells, pace.fixed / pace.each))
    lost = 1 - min(grid.kept, default=1)
    # The less the grid loses, the longer the model has before that is what limits it.
    error = constants.DICE_ERROR if found.has_classes else constants.FIELD_ERROR
    needed = constants.ENOUGH_STEPS * max(0.35, error / max(lost, 1e-4))
    if (share := min(0.5, 1 - needed / steps)) < 0.15:
        return None
    finer = [one for one in found.candidates if one.factor < grid.factor]
    fine = [one for one in finer if 1 - min(one.kept, default=1) <= error / 5][-1]
    region = scaled(alone.level.shape, alone.level.grid, fine.level.grid)
    windows = 2 * constants.FEWEST_WINDOWS[len(region)] * found.ranks
    window = shortened(region, cells / windows, _spacing(found, fine))
    reasons.append(
        f"A refiner at {grid_name(fine.factor)} gets the last {share:.0%}: the round trip to the "
        f"model's grid loses up to {lost:.0%}, and the model gets {(1 - share) * steps:,.0f} steps "
        "before it."
    )
    return Stage(replace(fine.level, window=window), share, windows, refines=True)
