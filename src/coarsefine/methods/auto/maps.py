"""The plan for label maps and fields: one grid for the model, and perhaps a refiner above it.

A network computes something else at another scale, so a handover between grids would throw away
what it has learned. The model therefore trains on one grid throughout.
"""

import math
from dataclasses import replace

from coarsefine.data.patch_size import shortened
from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid, Level, grid_name, scaled
from coarsefine.methods.auto import constants
from coarsefine.methods.auto.decision import Decision
from coarsefine.methods.auto.map_grid import context_on, is_small, smallest_step
from coarsefine.planning.fingerprint import Candidate, MapFingerprint
from coarsefine.plans import Stage

LEAST_SHARE, MOST_SHARE = 0.15, 0.5
"""Of a refiner."""


def plan(found: MapFingerprint, grid: Candidate, why: str, may_refine: bool) -> Decision:
    """Return the stages of a model on `grid`."""
    reasons: list[str] = []
    if grid.factor == 1:
        return Decision(_stages_on(found, grid, 1.0, reasons), grid, why, reasons)
    refining = _refining_stage(found, grid, reasons) if may_refine and found.can_refine else None
    stages = _stages_on(found, grid, 1 - refining.share if refining else 1.0, reasons)
    stages = [replace(stage, scored=True) for stage in stages] + ([refining] if refining else [])
    if found.can_review:  # The targets may be large, and yet depend on the inputs' finest detail.
        fallback = _stages_on(found, found.candidates[0], 1.0, [])[-1]
        stages[0] = replace(stages[0], reviewed=True)
        stages.append(replace(fallback, share=1.0, is_fallback=True))
    return Decision(stages, grid, why, reasons)


def usual_level(found: MapFingerprint, grid: Candidate) -> Level:
    """Return the level of whole samples on `grid`, or of patches with as many cells as usual."""
    if not found.is_patched or grid.factor == 1:
        return grid.level
    return replace(grid.level, window=_even(tuple(map(min, found.edges_on(grid), found.full.grid))))


def _step_cells(found: MapFingerprint, share: float) -> float:
    """Return the cells of a step: the fewest, or more if they are nearly free or time is ample."""
    pace, fewest = found.pace, smallest_step(found).cells
    if not pace.budget.timed:
        return fewest
    affordable = pace.cells_in(share / constants.AMPLE_STEPS)
    # Time beyond the ample steps goes in equal parts to more steps and to larger ones.
    return max(fewest, pace.fixed / pace.each, math.sqrt(affordable * fewest))


def _window(found: MapFingerprint, grid: Candidate, cells: float) -> Grid:
    """Return the window of a step with so many cells."""
    usual, smallest = usual_level(found, grid).shape, smallest_step(found)
    wanted = shortened(usual, cells / smallest.windows, found.spacing_on(grid), found.kept_axes)
    # A deep network must see more than its padding, and a field all that its values depend on.
    edge = smallest.edge * max(1, (found.view or 0) // (2 * constants.CONTEXT))
    least = (edge,) * len(usual) if found.has_classes else context_on(found, grid)
    axes = zip(usual, wanted, least, strict=True)
    return _even(tuple(min(top, max(size, fewest, edge)) for top, size, fewest in axes))


def _stages_on(
    found: MapFingerprint, grid: Candidate, share: float, reasons: list[str]
) -> list[Stage]:
    """Return the stages that train the model on `grid`: on windows, if smaller steps pay."""
    pace, usual = found.pace, usual_level(found, grid)
    if not (pace.budget.timed or found.is_restoration):  # Fewer cells would buy no more steps.
        return [Stage(usual, share, pace.batch_size)]
    cells = _step_cells(found, share)
    window = _window(found, grid, cells)
    # Whole samples also show the model where their borders are, which windows do not.
    borders_count = not (found.is_patched or found.is_restoration)
    saves_little = borders_count and 4 * math.prod(window) > math.prod(usual.shape)
    if not found.takes_windows or saves_little or is_small(found, grid) or window == usual.shape:
        return [Stage(usual, share, _batch_size(found, usual, cells))]
    level = replace(usual, window=window)
    stage = Stage(level, share, _batch_size(found, level, cells))
    reasons.append(
        f"Batches of {stage.batch_size} windows of {format_shape(window)}: small steps learn more "
        "in the same time."
    )
    if not found.sees_all:
        return [stage]
    reasons.append("The model sees all of its input at once, so it ends on larger samples.")
    last = _larger_stage(found, grid, stage)
    return [replace(stage, share=share - last.share), last]


def _batch_size(found: MapFingerprint, level: Level, cells: float) -> int:
    """Return how many samples or windows of `level` make a step of so many cells."""
    pace, passes = found.pace, found.passes
    takes_small_steps = found.is_restoration and pace.budget.timed
    if not pace.may_change_batch or (level == found.full and not takes_small_steps):
        return pace.batch_size
    size = max(2, round(pace.affordable(cells, math.prod(level.shape)) / passes))
    if level.window is None and not found.is_patched:
        size = min(size, max(1, pace.epoch_size // passes))
    return min(size * passes, pace.batch_size) if level == found.full else size * passes


def _larger_stage(found: MapFingerprint, grid: Candidate, windows: Stage) -> Stage:
    """Return the end of a stage of `windows`, on the largest samples that it can afford."""
    pace, passes, level = found.pace, found.passes, usual_level(found, grid)
    share = windows.share * constants.WHOLE_SHARE
    most_cells = pace.cells_in(share / constants.WHOLE_STEPS)
    fewest = 2 * passes if pace.may_change_batch else pace.batch_size
    each = max(4 * math.prod(windows.level.shape), most_cells / fewest)
    if each < math.prod(level.shape):
        larger = shortened(level.shape, each, found.spacing_on(grid), found.kept_axes)
        level = replace(level, window=_even(larger))
    usual = _batch_size(found, level, _step_cells(found, windows.share))
    size = min(usual, most_cells / math.prod(level.shape)) // passes * passes
    return Stage(level, share, max(min(fewest, usual), int(size)))


def _even(window: Grid) -> Grid:
    """Return a window whose longer edges halve evenly three times."""
    return tuple(edge - edge % 8 if edge >= 16 else edge for edge in window)


def _refining_stage(found: MapFingerprint, grid: Candidate, reasons: list[str]) -> Stage | None:
    """Return a refiner's stage, if the model's grid loses classes or the budget outlasts it."""
    pace, alone = found.pace, _stages_on(found, grid, 1.0, [])[-1]
    cells, windows, _ = constants.SMALLEST_STEPS[len(found.extent)]
    counted = pace.budget.steps(pace.epoch_size, alone.batch_size)
    steps = counted or pace.budget.amount / pace.cost(_step_cells(found, 0), alone.batch_size)
    learning = constants.LEARNS_CLASSES if found.has_classes else constants.LEARNS_FIELDS
    # The less the grid loses, the longer the model trains before that is what limits it.
    lost = 1 - min(grid.kept, default=1)
    needed = learning.steps * max(1, learning.error / max(lost, 1e-6))
    # No amount of training teaches the model a class that its grid cannot hold.
    thin = sum(kept < constants.KEPT_BY_THIN for kept in grid.kept) / max(1, len(grid.kept))
    if (share := min(MOST_SHARE, max(thin, 1 - needed / steps))) < LEAST_SHARE:
        return None
    finer = [one for one in found.candidates if one.factor < grid.factor]
    fine = [one for one in finer if 1 - min(one.kept, default=1) <= learning.error / 5][-1]
    region = scaled(alone.level.shape, alone.level.grid, fine.level.grid)
    window = shortened(region, cells / (2 * windows), found.spacing_on(fine), found.kept_axes)
    reasons.append(
        f"A refiner at {grid_name(fine.factor)} gets the last {share:.0%}: a round trip to the "
        f"model's grid loses up to {lost:.0%}, which more training there cannot bring back."
    )
    level = replace(fine.level, window=window)
    return Stage(level, share, 2 * windows * found.passes, refines=True)
