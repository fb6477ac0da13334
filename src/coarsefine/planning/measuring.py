"""Takes the fingerprint of a model and its data. It measures, and decides nothing."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from coarsefine.errors import format_shape
from coarsefine.grids.level import Grid, Level, coarsened
from coarsefine.planning.boxes import boxes_kept
from coarsefine.planning.candidates import map_level, map_levels, sample_levels
from coarsefine.planning.fingerprint import (
    Candidate,
    Fingerprint,
    MapFingerprint,
    SampleFingerprint,
)
from coarsefine.planning.layout import layout_agreement
from coarsefine.planning.probe import Probe
from coarsefine.planning.round_trips import some_maps, targets_kept, texture_lost, variance_kept
from coarsefine.surgery.sample_statistics import WithoutSampleStatistics
from coarsefine.tasks.step import DetectionTask

MOST_TEXTURE_LOST = 0.3
"""A grid is ruled out if only finer texture explains this share of every class's variance."""
LEAST_AGREEMENT = 0.6
"""The lowest correlation of a pretrained model's coarse outputs with its full-resolution ones."""
LEAST_OF_MAPS = 0.998
"""If a step's model gives maps, its grid keeps this share of the inputs' variance, which is a
relative error of about 4%."""


def take_fingerprint(probe: Probe, factor: float | None) -> Fingerprint:
    """Return the fingerprint. The grid of a given `factor` is among its candidates."""
    measure = _of_maps if probe.task.spatial else _of_samples
    return measure(probe, factor)


def _common_fields(probe: Probe) -> dict[str, Any]:
    return {
        "pace": probe.pace,
        "can_review": probe.can_review,
        "is_pretrained": probe.traits.is_trained,
        "continues_a_run": probe.problem.continues_a_run,
        "must_stay_full": probe.why_not_coarse(),
        "has_noisy_norms": probe.has_noisy_norms,
    }


def _asked_grid(probe: Probe, factor: float) -> Grid:
    """Return the grid of a factor that the user has named, or else that of an earlier run."""
    learned = probe.problem.learned_factors if probe.resolution == "auto" else None
    return coarsened(probe.full.grid, learned or factor, 1, probe.spacing, probe.kept_axes)


def _of_samples(probe: Probe, asked: float | None) -> SampleFingerprint:
    full, inputs = probe.full, probe.traits.some_inputs()
    levels = sample_levels(full.grid, probe.spacing, probe.kept_axes)
    if asked:
        grid = _asked_grid(probe, asked)
        levels[asked] = Level(grid, None, next(iter(levels.values()), full).rule)
    levels = dict(sorted(levels.items()))
    measure, kept, least = _kept_by(probe, inputs, list(levels.values()))
    candidates = [Candidate(1.0, full, (1.0,))]
    for (factor, level), share in zip(levels.items(), kept, strict=True):
        if factor > (asked or 1) and (share < least or not _suits_pretrained_model(probe, level)):
            break
        candidates.append(Candidate(factor, level, (share,)))
    fields, layers = _common_fields(probe), None
    if probe.traits.is_trained:
        layers = probe.freezing.last_and_later_layers(probe.cheapest)
    last_layer, later_layers = layers or ((), ())
    return SampleFingerprint(
        tuple(candidates),
        **fields,
        lr=probe.lr,
        follows_grid=probe.scale_fault is None and not probe.task.is_dense,
        is_dense=probe.task.is_dense,
        pools_values=probe.pools_values,
        stride=probe.stride,
        measure=measure,
        last_layer=last_layer,
        later_layers=later_layers,
    )


def _kept_by(
    probe: Probe, inputs: Tensor, levels: list[Level]
) -> tuple[str, Iterable[float], float]:
    """Return what is measured, how much of it each level keeps, and the least that is of use."""
    if isinstance(probe.task, DetectionTask):
        return "boxes", boxes_kept(probe.problem, levels), -math.inf
    kept = (variance_kept(inputs, level.grid) for level in levels)
    return "variance of the inputs", kept, LEAST_OF_MAPS if probe.task.is_dense else -math.inf


def _suits_pretrained_model(probe: Probe, level: Level) -> bool:
    if not probe.traits.is_trained or probe.problem.learned_factors or probe.task.is_dense:
        return True
    if (tried := probe.nearest(level.grid, level.rule)) is None:
        return False
    if (agreement := probe.traits.agreement(tried)) < LEAST_AGREEMENT:
        probe.reasons.append(
            f"No grid of {format_shape(level.grid)} or less: the pretrained model's outputs "
            f"there have a correlation of only {agreement:.2f} with those at full resolution."
        )
    return agreement >= LEAST_AGREEMENT


def _of_maps(probe: Probe, asked: float | None) -> MapFingerprint:
    problem, full, task = probe.problem, probe.full, probe.task
    spacing = tuple(probe.spacing or [1.0] * len(full.grid))
    is_patched = problem.train.reads_windows_alone and full.target_grid == full.grid
    extent = problem.train.typical_grid if is_patched else full.grid
    is_restoration = task.tied_to_cells or _is_corrupted_by_augment(probe)
    levels = {} if is_restoration else map_levels(full, extent, spacing, probe.kept_axes)
    if asked and (asked not in levels or probe.resolution == "auto"):
        levels[asked] = map_level(full, _asked_grid(probe, asked))
    levels = dict(sorted(levels.items()))
    coarse = _map_candidates(probe, levels, asked) if levels else []
    has_choice = bool(coarse) and task.labelled and not asked
    view = probe.traits.receptive_field()
    sees_all = view is None
    if sees_all:  # That may be only through norms or means over all cells, so measure without them.
        with WithoutSampleStatistics():
            view = probe.traits.receptive_field()
    return MapFingerprint(
        (Candidate(1.0, full, (1.0,) * len(coarse[0].kept if coarse else [1])), *coarse),
        **_common_fields(probe),
        has_classes=task.categorical,
        layout=layout_agreement(problem.train, task.ignore_index) if has_choice else 0.0,
        is_restoration=is_restoration,
        extent=extent,
        is_patched=is_patched,
        spacing=spacing,
        kept_axes=probe.kept_axes,
        view=view,
        sees_all=sees_all,
        takes_windows=_takes_windows(probe, view, sees_all, is_restoration),
        can_refine=probe.resolution == "auto" and bool(coarse) and _can_refine(probe),
        passes=probe.data_ranks * probe.accumulate,
    )


def _is_corrupted_by_augment(probe: Probe) -> bool:
    """Return whether a window's inputs equal its targets until `augment` corrupts them.

    Under a budget of steps or epochs, windows would save nothing, so it does not matter.
    """
    problem = probe.problem
    if problem.config.augment is None or probe.task.categorical or not probe.budget.timed:
        return False
    some = problem.train.peek(2)
    if not (some.inputs.equal(some.targets) and some.inputs.any() and probe.trial_window):
        return False
    clean, seen = (problem.prepare_at(some, probe.trial_window, flag) for flag in (False, True))
    return clean.inputs.equal(clean.targets) and not seen.inputs.equal(seen.targets)


def _map_candidates(
    probe: Probe, levels: dict[float, Level], asked: float | None
) -> list[Candidate]:
    """Return the levels with their round trips, up to one that loses the classes' texture."""
    inputs, maps = some_maps(probe.problem)
    listed = list(levels.values())
    candidates = list(map(Candidate, levels, listed, targets_kept(probe.problem, maps, listed)))
    if asked or not probe.task.categorical:
        return candidates
    for index, lost in enumerate(texture_lost(inputs, maps, listed)):
        if lost > MOST_TEXTURE_LOST:
            probe.reasons.append(
                f"No grid of {format_shape(listed[index].grid)} or less: the classes differ by a "
                f"texture that is too fine for it, and which explains {lost:.0%} of the labels."
            )
            return candidates[:index]
    return candidates


def _takes_windows(probe: Probe, view: int | None, sees_all: bool, is_restoration: bool) -> bool:
    """Return whether a window of a sample is a fair example of the task for this model."""
    problem = probe.problem
    if any(entry.role == "target" and entry.kind == "other" for entry in problem.train.entries):
        return False
    # A dataset that loads a whole sample for each window should make use of what it loads.
    if probe.trial_window is None or (problem.train.reloads_samples and not is_restoration):
        return False
    if problem.train.patch is not None or is_restoration:
        return True
    if view is None:  # A class is seen nearby, but a field may depend on all of the input.
        return probe.task.categorical
    with WithoutSampleStatistics() if sees_all else nullcontext():
        return probe.traits.is_local(view)


def _can_refine(probe: Probe) -> bool:
    """Return whether the model turns one field into one map of scores or values on its grid."""
    problem, full, output = probe.problem, probe.full, probe.output
    if len(problem.train.entries) != 2 or len(full.grid) > 3 or full.target_grid != full.grid:
        return False
    if problem.objective.takes_batch or probe.task.probabilities or probe.task.tied_to_cells:
        return False
    is_real = not problem.train.peek(1).inputs.is_complex()
    is_map = isinstance(output, Tensor) and tuple(output.shape[2:]) == full.grid
    if not (is_real and is_map and output.is_floating_point()):
        return False
    # A correction is unbounded, and a user's loss may count on the range of the model's outputs.
    objective = problem.objective
    return objective.users_loss is None or objective.takes_logits or probe.traits.gives_both_signs()
