"""`auto` for label maps that are cut into patches: many small ones, growing from coarse to fine.

A step on a few large patches is slow, and most of their cells are background. A budget that buys
few such steps is better spent on small patches, of which more lie on rare classes.
"""

import math

from coarsefine.data.patch_size import shortened
from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid, Level
from coarsefine.methods.common.levels import SMALLEST_EDGE, coarsened
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe

FEWEST_CELLS = {1: 2**14, 2: 2**14, 3: 2**16}
BATCH_SIZES = {1: 16, 2: 16, 3: 8}
"""The cells and patches of a rank's smallest step at full resolution, by the number of axes."""
ENOUGH_STEPS = 1000
"""The patches are made larger if the budget still buys this many steps on them."""
SMALLEST_BATCH = 8
"""Fewer small patches are too unlike the data as a whole for batch norm."""
MOST_COST = 0.5
"""Small patches are used if a step on them costs at most this share of an ordinary one."""
COARSE_STAGES = (3, 0.25, 0.5), (2, 0.25, 0.6), (1.4, 0.2, 0.8)
"""Each stage's factor, its share of the budget, and its cells as a share of the last stage's."""
LABELS_KEPT = 0.8
"""A coarse grid is used only if every class keeps this share of its cells there."""
WHOLE_SHARE = 0.3
"""The share of the budget for whole patches, if the model's outputs depend on all of a patch."""


def small_patch_plan(probe: Probe) -> Plan | None:
    """Return the plan, or None if ordinary patches suit the data, the model or the budget."""
    if not (probe.oversamples_rare_classes and probe.budget.timed):
        return None
    if probe.traits.is_trained or (size := _batch_size(probe)) is None:
        return None
    if probe.reloads_samples:
        probe.reasons.append(
            "No small patches: the dataset loads a whole sample for each. Move its randomness into "
            "augment, or have it return arrays of h5py or Zarr, and training may be much faster."
        )
        return None
    full = probe.full
    ordinary = probe.batch_size * math.prod(full.grid)
    affordable = ordinary * probe.affordable_steps() / ENOUGH_STEPS
    fewest = FEWEST_CELLS.get(len(full.grid), FEWEST_CELLS[3]) * probe.data_ranks
    cells = max(fewest, affordable) / size
    if cells * size > MOST_COST * ordinary or (finest := _window(probe, full.grid, cells)) is None:
        return None
    # A device that small patches leave idle gains nothing from them.
    if not (probe.timer.is_slow or _is_cheap(probe, finest, size)):
        return None
    probe.reasons.append(
        f"Batches of {size} patches of {format_shape(finest.shape)} at full resolution: the budget "
        f"buys only {probe.affordable_steps():.0f} steps on patches of {format_shape(full.grid)}."
    )
    stages = _coarse_stages(probe, cells, size)
    stages.append(Stage(finest, 1 - sum(stage.share for stage in stages), size))
    if probe.traits.sees_everything():
        probe.reasons.append("The model sees all of a patch at once, so it ends on whole ones.")
        whole = WHOLE_SHARE / (1 - WHOLE_SHARE)
        stages.append(Stage(full, whole, probe.batch_size))
    return Plan(stages)


def _batch_size(probe: Probe) -> int | None:
    passes = probe.accumulate * probe.data_ranks
    if probe.batch_is_given:
        return probe.batch_size if probe.batch_size >= SMALLEST_BATCH * passes else None
    usual = BATCH_SIZES.get(len(probe.full.grid), SMALLEST_BATCH)
    return max(usual * passes, probe.batch_size)


def _is_cheap(probe: Probe, window: Level, size: int) -> bool:
    seconds = probe.batch_seconds(window, size // probe.accumulate)
    return seconds <= MOST_COST * probe.pass_seconds(probe.full)


def _window(probe: Probe, grid: Grid, cells: float) -> Level | None:
    """Return a window of `grid` with about so many cells, about equally long in space."""
    lengths = probe.spacing or [1] * len(grid)
    spacing = [x * n / m for x, n, m in zip(lengths, probe.full.grid, grid, strict=True)]
    if (wanted := shortened(grid, cells, spacing)) == grid:
        return probe.nearest(grid) if grid != probe.full.grid else probe.full
    return probe.nearest_window(Level(grid), wanted)


def _coarse_stages(probe: Probe, cells: float, size: int) -> list[Stage]:
    """Return the stages on those coarser grids that keep the labels, if half the edge does."""

    def grid_of(factor: float) -> Grid:
        return coarsened(probe.full.grid, factor, SMALLEST_EDGE, probe.spacing)

    if (kept := probe.traits.labels_kept(grid_of(2))) < LABELS_KEPT:
        probe.reasons.append(
            f"No coarser grids: at half the edge, a class keeps only {kept:.0%} of its cells."
        )
        return []
    stages = []
    for factor, share, part in COARSE_STAGES:
        grid = grid_of(factor)
        if grid == probe.full.grid or probe.traits.labels_kept(grid) < LABELS_KEPT:
            continue
        if level := _window(probe, grid, part * cells):
            stages.append(Stage(level, share, size, reviewed=probe.can_review))
    if stages:
        probe.reasons.append("Coarser grids first: they keep the labels, and a patch sees more.")
    return stages
