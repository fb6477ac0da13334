"""Where `auto` adds windows to its grids, or uses them in their place."""

import math
from dataclasses import replace

from coarsefine.errors import format_shape
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe

SMOOTH_SIGNAL = 0.99
"""A signal is left to grids only if a quarter of its cells keep this share of its variance."""
SHORTEST_WINDOW = 128
SIGNAL_WINDOWS, WHOLE_SHARE = ((4, 0.4), (2, 0.45)), 0.15
"""How many times shorter than the signal each window is, with its share of the budget."""
LARGE_SAMPLE = 2**17
"""Dense samples with fewer cells are never cropped."""
REACH, MOST_CELLS, WINDOWS = 1.5, 0.25, 4
"""A dense window is this many receptive fields wide, and must leave at most this share of cells."""


def signal_plan(probe: Probe) -> Plan | None:
    """Return growing windows for a globally pooled 1D model whose signal grids would destroy."""
    full = probe.full
    if len(full.grid) > 1 or probe.has_spatial_targets or full.grid[0] < 4 * SHORTEST_WINDOW:
        return None
    [length] = full.grid
    if (kept := probe.traits.variance_kept((length // 4,))) >= SMOOTH_SIGNAL:
        return None
    stages = []
    for factor, share in SIGNAL_WINDOWS:
        level = probe.nearest_window(full, (length // factor,))
        if level is None or probe.resizes_head:
            return None
        size = _batch_size(probe, probe.batch_size * factor // 2)
        stages.append(Stage(level, share, size, reviewed=probe.can_review))
    probe.reasons.append(
        f"Growing windows, not coarser grids: a quarter of the cells would lose {1 - kept:.0%} of "
        "the signal's variance, and the model pools over its whole length."
    )
    return Plan([*stages, Stage(full, WHOLE_SHARE, probe.batch_size)])


def with_windows(probe: Probe, plan: Plan) -> Plan:
    """Return a dense task's `plan` with windows on the grids that dwarf what the model sees."""
    if not probe.has_spatial_targets or math.prod(probe.full.grid) < LARGE_SAMPLE:
        return plan
    if (receptive_field := probe.traits.receptive_field()) is None:
        return plan
    edge = max(32, 16 * math.ceil(REACH * receptive_field / 16))

    def cropped(stage: Stage) -> Stage:
        grid = stage.level.grid
        window = tuple(min(edge, whole) for whole in grid)
        if math.prod(window) > MOST_CELLS * math.prod(grid):
            return stage
        if (level := probe.nearest_window(stage.level, window)) is None:
            return stage
        probe.reasons.append(
            f"Windows of {format_shape(level.shape)} at {format_shape(grid)}: the model sees only "
            f"{receptive_field} cells across."
        )
        return replace(
            stage, level=level, batch_size=_batch_size(probe, WINDOWS * probe.accumulate)
        )

    return Plan(map(cropped, plan))


def _batch_size(probe: Probe, wanted: int) -> int:
    """Return a number of windows, unless the user has set the batch size."""
    return probe.batch_size if probe.batch_is_given else max(probe.batch_size, wanted)
