"""The default method: it chooses a plan from measurements, and has the coarse stages reviewed."""

from dataclasses import dataclass, replace

import numpy as np

from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid, Level, Rule
from coarsefine.methods import windows
from coarsefine.methods.common.cropping import (
    depends_on_position,
    inspection_plan,
    signal_plan,
    with_windows,
)
from coarsefine.methods.common.filling import with_batch_for_update
from coarsefine.methods.common.fine_tuning import with_frozen_layers
from coarsefine.methods.common.halving import hierarchy
from coarsefine.methods.common.levels import SMALLEST_EDGE, coarsened
from coarsefine.methods.common.settling import with_settled_layers
from coarsefine.methods.common.small_patches import small_patch_plan
from coarsefine.methods.plain import Plain
from coarsefine.methods.progressive import FACTORS, SHARES, progressive_plan
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe
from coarsefine.planning.traits import fine_detail
from coarsefine.tasks.problem import Problem

MOSTLY_DETAIL = 0.5
"""Windows are used if more than this share of what there is to learn is in the finest detail."""
SMALL_RECEPTIVE_FIELD = 48
"""The default windows suit a model that sees up to this many cells across."""
WHOLE_SHARE = 0.15
"""The share of the budget for whole samples, if the model sees the whole sample at once."""
MULTILEVEL_BATCH = 4
"""The smallest batch size at which coarser grids may join the gradient."""
LONG_WINDOW_RUN = 750
"""If the time buys this many steps on the largest window, starting on smaller ones does harm."""
FINE_SHARES = (0.04, 0.12, 0.20, 0.24, 0.22, 0.18)
"""For the six levels of `progressive`, where the finer ones repay more time."""
AMPLE_GAIN, SMOOTH = 2.5, 0.9
"""A coarse step teaches less. A plan that multiplies the steps by less needs inputs this smooth."""
FEW_STEPS, FEW_COSTLY_STEPS, SMALL_BATCH = 30, 100, 4
"""A budget that buys fewer full steps cannot repay probing and filtering five grids. Filtering is
costly for volumes, and probing, which takes two samples, beside a small batch."""
HALVINGS = (4, 0.2), (2, 0.65), (1, 0.15)
"""The factors and shares for such a short budget."""
LEAST_AGREEMENT = 0.6
"""The lowest correlation of a pretrained model's coarse outputs with its full-resolution ones."""
FIELD_AGREEMENT = 0.8
"""The same for any model of a field, at half the edge."""
SLOW_LOADING = 0.5
"""Loading that takes this share of a full step leaves coarse levels little to save."""
NEARLY_FREE, MAX_GROWTH, FEWEST_BATCHES = 1.25, 4, 8
"""A batch is doubled if a step then takes less than `NEARLY_FREE` times as long."""


@dataclass(frozen=True)
class Auto:
    """Chooses grids, windows, frozen layers, batch sizes and the estimator. It has no options."""

    def plan(self, probe: Probe) -> Plan:
        _note_slow_loading(probe)
        if probe.counts_windows:
            return _window_plan(probe)
        if probe.continues_a_run:
            probe.reasons.append("Full resolution throughout: the model has finished a run there.")
            return Plain().plan(probe)
        if plan := small_patch_plan(probe):
            return plan
        if plan := inspection_plan(probe):  # Details need the early layers, so none is frozen.
            return plan
        plan = signal_plan(probe) or with_windows(probe, _grid_plan(probe))
        if probe.traits.is_trained:
            return with_frozen_layers(probe, plan)
        if len(plan) == 1:
            return Plan([with_batch_for_update(probe, plan[0])])
        return with_settled_layers(probe, plan) if _favours_fine_levels(probe) else plan


def prefers_windows(problem: Problem) -> bool:
    """Return whether `auto` will use windows, which its batch size then counts."""
    return problem.task.tied_to_cells or (fine_detail(problem) or 0) > MOSTLY_DETAIL


def _note_slow_loading(probe: Probe) -> None:
    if not probe.loading_seconds or probe.counts_windows:
        return
    if probe.loading_seconds > SLOW_LOADING * (step := probe.timer.step_seconds(probe.full)):
        probe.reasons.append(
            f"Loading limits the speed: a batch takes {1000 * probe.loading_seconds:,.1f} ms to "
            f"load at any level, and {1000 * step:,.1f} ms to train on at full resolution. Give "
            "the loader workers, or move its randomness into augment, so that it can be cached."
        )


def _window_plan(probe: Probe) -> Plan:
    receptive_field = probe.traits.receptive_field()
    if (
        receptive_field
        and not probe.task.tied_to_cells
        and depends_on_position(probe, receptive_field)
    ):
        return _whole_sample_plan(probe)
    probe.reasons.append(
        "Windows, not coarser grids: a corruption has a fixed width in cells."
        if probe.task.tied_to_cells
        else "Windows, not coarser grids: most of what there is to learn is in the finest detail."
    )
    levels = windows.default_levels(probe, max(1, (receptive_field or 0) / SMALL_RECEPTIVE_FIELD))
    shares = list(windows.SHARES)
    if set(levels) == {probe.full}:
        return _whole_sample_plan(probe)
    if len(set(levels)) > 1 and _is_long_run(probe, levels[-1]):
        probe.reasons.append("One size of window: smaller ones pay only in a shorter run.")
        levels, shares = levels[-1:], [1.0]
    if receptive_field is None:
        probe.reasons.append("The model sees the whole sample at once, so it ends on whole ones.")
        levels.append(probe.full)
        shares.append(WHOLE_SHARE / (1 - WHOLE_SHARE))
    else:
        probe.reasons.append(f"The windows suit a model that sees {receptive_field} cells across.")
    return Plan(
        replace(stage, batch_size=probe.whole_batch) if stage.level == probe.full else stage
        for stage in windows.plan_of(probe, levels, shares)
    )


def _is_long_run(probe: Probe, window: Level) -> bool:
    if not probe.budget.timed or window.window is None:
        return False
    return probe.budget.amount >= LONG_WINDOW_RUN * probe.pass_seconds(window)


def _whole_sample_plan(probe: Probe) -> Plan:
    stage = Stage(probe.full, 1.0, probe.batch_size if probe.batch_is_given else probe.whole_batch)
    if stage.batch_size < MULTILEVEL_BATCH or not probe.rejected:
        return Plan([stage])
    coarser = hierarchy(probe, None, None)[1:]
    if coarser:
        probe.reasons.append("The model takes no windows, so coarser grids may join its gradient.")
    return Plan([replace(stage, coarser=coarser)])


def _grid_plan(probe: Probe) -> Plan:
    def is_safe(level: Level) -> bool:
        if not probe.traits.is_trained:
            return True
        if (agreement := probe.traits.agreement(level)) < LEAST_AGREEMENT:
            probe.reasons.append(
                f"No grid of {format_shape(level.grid)} or less: the pretrained model's outputs "
                f"there have a correlation of only {agreement:.2f} with those at full resolution."
            )
        return agreement >= LEAST_AGREEMENT

    if probe.checks_scale and _depends_on_cell_size(probe):
        return Plain().plan(probe)
    only_halves = _buys_few_steps(probe)
    proposed = HALVINGS if only_halves else tuple(zip(FACTORS, SHARES, strict=True))
    rule: Rule = "mean" if only_halves else "antialias"
    dims = len(probe.full.grid)
    coarsest = coarsened(probe.full.grid, proposed[0][0], spacing=probe.spacing)
    # The cells bound the gain, so a plan that is hopeless costs no probing.
    if _gains_too_little(probe, sum(share * factor**dims for factor, share in proposed), coarsest):
        return Plain().plan(probe)
    if len(plan := progressive_plan(probe, proposed, rule, is_safe)) == 1:
        return plan
    gain = sum(stage.share / probe.cost(stage.level) for stage in plan)
    if _gains_too_little(probe, gain, plan[0].level.grid):
        return Plan([replace(plan[-1], share=1.0)])
    # This comes after the test of the gain, whose threshold is for `progressive`'s shares.
    if not only_halves and _favours_fine_levels(probe):
        plan = _with_fine_shares(plan)
    costs = ", ".join(f"{probe.cost(stage.level):.0%}" for stage in plan[:-1])
    unit = "a sample there costs" if probe.has_filled else "their steps cost"
    probe.reasons.append(f"Coarser grids first: {unit} {costs} of a full one.")
    coarse = [
        replace(_with_larger_batch(probe, stage), reviewed=probe.can_review) for stage in plan[:-1]
    ]
    return Plan([*coarse, plan[-1]])


def _depends_on_cell_size(probe: Probe) -> bool:
    """Return whether the model computes other values on a grid of half the edge.

    A class survives that. Values do not, and have to be learned again on each grid.
    """
    half = coarsened(probe.full.grid, 2, SMALLEST_EDGE, probe.spacing)
    level = None if half == probe.full.grid else probe.nearest(half)
    if probe.scale_fault:
        probe.reasons.append(f"Full resolution throughout: {probe.scale_fault}.")
        return True
    if level is None or not probe.task.has_fields:
        return False
    # An output that starts at zero shows nothing, and gives exactly zero.
    if (agreement := probe.traits.agreement(level)) >= FIELD_AGREEMENT or agreement == 0:
        return False
    probe.reasons.append(
        f"Full resolution throughout: the targets are values, and the model's outputs at "
        f"{format_shape(level.grid)} have a correlation of only {agreement:.2f} with those there."
    )
    return True


def _favours_fine_levels(probe: Probe) -> bool:
    """Return whether to spend more time at the finer levels, and freeze early layers there.

    That pays in training from scratch with one target a sample. With a target for each cell it does
    not, and under a budget of steps a cheaper step buys nothing.
    """
    return probe.budget.timed and not (probe.task.spatial or probe.traits.is_trained)


def _with_fine_shares(plan: Plan) -> Plan:
    """Move a plan from `progressive`'s shares to `FINE_SHARES`. It may have merged some levels."""
    ends = np.cumsum([stage.share for stage in plan])
    shares = np.diff(np.interp(ends, np.cumsum(SHARES), np.cumsum(FINE_SHARES)), prepend=0)
    return Plan(replace(stage, share=share) for stage, share in zip(plan, shares, strict=True))


def _buys_few_steps(probe: Probe) -> bool:
    is_costly = len(probe.full.grid) > 2 or probe.batch_size <= SMALL_BATCH
    few = FEW_COSTLY_STEPS if is_costly else FEW_STEPS
    if not probe.budget.timed or (steps := probe.affordable_steps()) >= few:
        return False
    probe.reasons.append(
        f"The budget buys only {steps:.0f} steps at full resolution, so any coarser grids are "
        "halvings, made by block means."
    )
    return True


def _gains_too_little(probe: Probe, gain: float, coarsest: Grid) -> bool:
    """Return whether coarse grids lose too much for their gain, in a model trained from scratch."""
    if gain >= AMPLE_GAIN or probe.traits.is_trained:
        return False
    if (kept := probe.traits.variance_kept(coarsest)) < SMOOTH:
        probe.reasons.append(
            f"Full resolution throughout: coarser grids would give at most {gain:.1f} times the "
            f"steps, and {format_shape(coarsest)} loses {1 - kept:.0%} of the inputs' variance."
        )
    return kept < SMOOTH


def _with_larger_batch(probe: Probe, stage: Stage) -> Stage:
    """Grow the batch where a step is mostly overhead, so that more samples are nearly free."""
    if not probe.budget.timed or probe.batch_is_given or probe.loading_seconds or probe.has_filled:
        return stage
    level = stage.level
    part = probe.work(level) / probe.work(probe.full)
    seconds, full_seconds = probe.pass_seconds(level), probe.pass_seconds(probe.full)
    # The seconds of a pass that grow with the batch. The rest is overhead.
    computing = max(0.0, full_seconds - seconds) * part / (1 - part) if part < 1 else seconds
    growth = 1
    # No step may need more memory than one at full resolution, which the probe has tried.
    most = min(MAX_GROWTH, 1 / part, probe.epoch_size / FEWEST_BATCHES / stage.batch_size)
    while 2 * growth <= most and growth * computing < (NEARLY_FREE - 1) * seconds:
        seconds += growth * computing
        growth *= 2
    if growth > 1:
        waste = "overhead and the exchange between ranks" if probe.data_ranks > 1 else "overhead"
        probe.reasons.append(
            f"Batches of {growth * stage.batch_size} at {format_shape(level.grid)}: most of a step "
            f"there is {waste}."
        )
    return replace(stage, batch_size=growth * stage.batch_size)
