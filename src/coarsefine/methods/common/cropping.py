"""Where `auto` adds windows to its grids, or uses them in their place."""

import math
from collections.abc import Sequence
from dataclasses import replace

from coarsefine.errors import format_shape
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe
from coarsefine.training.reviews import LEAST_STEPS

SMOOTH_SIGNAL = 0.99
"""A signal is left to grids only if a quarter of its cells keep this share of its variance."""
SHORTEST_WINDOW = 128
SIGNAL_WINDOWS, WHOLE_SHARE = ((4, 0.4), (2, 0.3)), 0.3
"""How many times shorter than the signal each window is, with its share of the budget."""
ALIKE, SMALLEST_ALIKE = 0.35, 192
"""Images of at least this edge are views of one kind of object if their details correlate so."""
IMAGE_WINDOWS = (3, 0.4), (2, 0.3)
SIGNAL_STEP_COST, IMAGE_STEP_COST = 0.5, 0.25
"""About what a step on the first windows costs, as a share of an ordinary one."""
LARGE_SAMPLE = 2**17
"""Dense samples with fewer cells are never cropped."""
REACH, MOST_CELLS = 1.5, 0.25
"""A dense window is this many receptive fields wide, and has at most this share of the cells."""
WINDOWS = 4
"""The fewest dense windows in a batch."""


def signal_plan(probe: Probe) -> Plan | None:
    """Return growing windows for a globally pooled 1D model whose signal grids would destroy."""
    full = probe.full
    if len(full.grid) > 1 or probe.task.spatial or full.grid[0] < 4 * SHORTEST_WINDOW:
        return None
    if not (probe.traits.pools_globally and _reaches_a_review(probe, SIGNAL_STEP_COST)):
        return None
    [length] = full.grid
    if (kept := probe.traits.variance_kept((length // 4,))) >= SMOOTH_SIGNAL:
        return None
    why = (
        f"a quarter of the cells would lose {1 - kept:.0%} of the signal's variance, and the model "
        "pools over its whole length"
    )
    sizes = [_batch_size(probe, probe.batch_size * factor // 2) for factor, _ in SIGNAL_WINDOWS]
    return _growing_windows(probe, SIGNAL_WINDOWS, sizes, why)


def inspection_plan(probe: Probe) -> Plan | None:
    """Return growing windows for a globally pooled model of large images that are much alike.

    What tells such images apart is local, as a flaw in a part is, and coarser grids blur it.
    """
    grid, traits = probe.full.grid, probe.traits
    if len(grid) != 2 or min(grid) < SMALLEST_ALIKE or probe.task.spatial:
        return None
    if traits.is_trained or not traits.pools_globally or (likeness := traits.likeness()) < ALIKE:
        return None
    why = f"the samples show one kind of object (their details correlate by {likeness:.2f})"
    if not _reaches_a_review(probe, IMAGE_STEP_COST):
        probe.reasons.append(f"Full resolution throughout: {why}.")
        return Plan([Stage(probe.full, 1.0, probe.batch_size)])
    return _growing_windows(probe, IMAGE_WINDOWS, [probe.batch_size] * len(IMAGE_WINDOWS), why)


def _growing_windows(
    probe: Probe, windows: Sequence[tuple[int, float]], batch_sizes: Sequence[int], why: str
) -> Plan | None:
    full, stages = probe.full, []
    for (factor, share), size in zip(windows, batch_sizes, strict=True):
        if (level := probe.nearest_window(full, tuple(n // factor for n in full.grid))) is None:
            return None
        stages.append(Stage(level, share, size, reviewed=True))
    probe.reasons.append(f"Growing windows, not coarser grids: {why}.")
    return Plan([*stages, Stage(full, WHOLE_SHARE, probe.batch_size)])


def _reaches_a_review(probe: Probe, step_cost: float) -> bool:
    """Return whether the first windows last until a review can tell if they miss the label."""
    _, share = SIGNAL_WINDOWS[0]
    steps = share * probe.affordable_steps() / (step_cost if probe.budget.timed else 1)
    return probe.can_review and steps >= LEAST_STEPS


def with_windows(probe: Probe, plan: Plan) -> Plan:
    """Return a dense task's `plan` with windows on the grids that dwarf what the model sees.

    Only a budget of time is repaid with more steps for the cells that are left out.
    """
    if not (probe.budget.timed and probe.task.spatial):
        return plan
    if math.prod(probe.full.grid) < LARGE_SAMPLE:
        return plan
    if (receptive_field := probe.traits.receptive_field()) is None:
        return plan
    edge = _window_edge(receptive_field)
    if edge >= max(probe.full.grid) or depends_on_position(probe, receptive_field):
        return plan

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


def depends_on_position(probe: Probe, receptive_field: int) -> bool:
    """Return whether a trial shows that the model treats a window unlike the whole sample."""
    window = tuple(min(_window_edge(receptive_field), edge) for edge in probe.full.grid)
    if window == probe.full.grid or probe.traits.is_local(window, receptive_field):
        return False
    probe.reasons.append("No windows: the model's outputs depend on where a cell lies.")
    return True


def _window_edge(receptive_field: int) -> int:
    return max(32, 16 * math.ceil(REACH * receptive_field / 16))


def _batch_size(probe: Probe, wanted: int) -> int:
    """Return a number of windows, unless the user has set the batch size."""
    return probe.batch_size if probe.batch_is_given else max(probe.batch_size, wanted)
