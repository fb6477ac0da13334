"""The default method: it takes a fingerprint, plans from that alone, and tries the levels."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Level, coarsened, grid_name
from coarsefine.methods.auto import frozen_norms, map_grid, maps, samples
from coarsefine.methods.auto.decision import Decision
from coarsefine.methods.common.levels import warn_full_size_only, why_rejected
from coarsefine.planning.fingerprint import (
    Candidate,
    Fingerprint,
    MapFingerprint,
    SampleFingerprint,
)
from coarsefine.planning.measuring import take_fingerprint
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage

SLOW_LOADING = 0.5
"""Loading that takes this share of a full step leaves coarse levels little to save."""


@dataclass(frozen=True)
class Auto:
    """Chooses grids, windows, frozen layers and batch sizes. It has no options of its own."""

    def plan(self, probe: Probe) -> Plan:
        found, decision = self._tried_decision(probe)
        _explain(probe, found, decision)
        return Plan(decision.stages)

    def finest_level(self, probe: Probe) -> Level:
        """Return the level on which its plan ends, with whole samples or whole patches."""
        found, decision = self._tried_decision(probe)
        if isinstance(found, MapFingerprint):
            usual = Stage(maps.usual_level(found, decision.grid), 1.0, probe.batch_size)
            return (_tried(probe, usual) or Plan(decision.stages).final).level
        return Plan(decision.stages).final.level

    def _tried_decision(self, probe: Probe) -> tuple[Fingerprint, Decision]:
        """Decide, and decide anew without any grid on which a step turns out to fail."""
        learned, resolution = probe.problem.learned_factors, probe.resolution
        if resolution == "auto" and learned is not None:
            asked: float | None = max(learned)
        else:
            asked = None if isinstance(resolution, str) else resolution
        full = probe.full.grid
        if asked and coarsened(full, asked, 1, probe.spacing, probe.kept_axes) == full:
            asked = 1
        probe.checks_scale &= not probe.task.spatial  # A model of maps stays on one grid.
        found = take_fingerprint(probe, asked if asked != 1 else None)
        if asked and asked > 1 and found.must_stay_full:
            raise CoarsefineError(
                f"The model cannot stay on a coarse grid: {found.must_stay_full}. Or leave "
                "resolution out, and shrink the samples yourself (--size)."
            )
        probe.checks_scale &= probe.scale_fault is None  # The plan will have only one grid.
        while True:
            decision = decide(found, resolution, asked)
            tried = [_tried(probe, stage) for stage in decision.stages]
            if None not in tried:
                return found, decision._replace(stages=list(filter(None, tried)))
            failed = decision.stages[tried.index(None)].level
            if isinstance(found, MapFingerprint) and _only_window_fails(probe, found, failed):
                found = replace(found, takes_windows=False)
            elif asked and failed.grid == decision.grid.level.grid:
                raise CoarsefineError(
                    f"resolution needs another factor: {why_rejected(probe, failed.shape)}"
                )
            else:
                found = found.without(failed.grid)


def decide(found: Fingerprint, resolution: str | float, factor: float | None = None) -> Decision:
    """Return the plan for a fingerprint, which holds the budget. It measures nothing.

    A `factor` names the model's grid, which `resolution` may otherwise leave to be chosen.
    """
    grid, why = found.candidates[0], "resolution is 'full'"
    if factor is not None:
        grid = next(one for one in found.candidates if one.factor == factor)
        why = "the weights were learned there" if resolution == "auto" else "resolution says so"
    elif resolution == "auto" and found.must_stay_full:
        why = f"the model cannot stay on a coarse one, since {found.must_stay_full}"
    elif resolution == "auto":
        grid, why = _choose_grid(found)
    if isinstance(found, MapFingerprint):
        decision = maps.plan(found, grid, why, may_refine=resolution == "auto")
    else:
        assert isinstance(found, SampleFingerprint)
        decision = samples.plan(found, grid, why)
    if found.has_noisy_norms and (found.continues_a_run or not found.is_pretrained):
        decision = frozen_norms.added_to(decision, found)
    if factor is None:
        return decision
    stages = [replace(stage, reviewed=False) for stage in decision.stages if not stage.is_fallback]
    return decision._replace(stages=stages)


def _choose_grid(found: Fingerprint) -> tuple[Candidate, str]:
    if isinstance(found, MapFingerprint):
        return map_grid.choose_grid(found)
    assert isinstance(found, SampleFingerprint)
    return samples.choose_grid(found)


def _tried(probe: Probe, stage: Stage) -> Stage | None:
    """Return the stage on the nearest level on which a step works, or None if there is none."""
    wanted = stage.level
    if stage.refines:
        return stage
    level: Level | None = wanted
    if wanted.grid == probe.full.grid:
        level = probe.full
    elif wanted.window is None or probe.problem.train.patch is None:
        level = probe.nearest(wanted.grid, wanted.rule)
    if level is not None and wanted.window is not None:
        if wanted.window == level.grid:
            level = probe.level(level.grid, level.rule)
        else:
            level = probe.nearest_window(level, wanted.window)
    return None if level is None else replace(stage, level=level)


def _only_window_fails(probe: Probe, found: MapFingerprint, failed: Level) -> bool:
    """Return whether windows were allowed, and whole samples or patches work on that grid."""
    grid = next(one for one in found.candidates if one.level.grid == failed.grid)
    usual = Stage(maps.usual_level(found, grid), 1.0, probe.batch_size)
    return found.takes_windows and _tried(probe, usual) is not None


def _explain(probe: Probe, found: Fingerprint, decision: Decision) -> None:
    """Give the probe the reasons, and what `plan` and the report show of each grid."""
    if probe.timer.loading_seconds and not probe.counts_windows:
        _note_slow_loading(probe)
    if probe.scale_fault:
        probe.reasons.append(f"One grid throughout: {probe.scale_fault}.")
    elif probe.rejected and len(probe.accepted()) == 1:
        warn_full_size_only(probe)
    probe.reasons.append(f"The finest grid is {grid_name(decision.grid.factor)}: {decision.why}.")
    probe.reasons += decision.reasons
    if probe.resolution == "full" and not found.must_stay_full:
        other, _ = _choose_grid(found)
        if other.factor > 1:
            probe.reasons.append(
                f"With resolution 'auto' the model would stay at {grid_name(other.factor)}, where "
                f"a sample costs {_cost(found, other):.0%} as much. You would get it back inside a "
                "module that takes full-size samples."
            )
    grids = [_row(found, one) | {"chosen": one is decision.grid} for one in found.candidates]
    probe.details |= {"fingerprint": asdict(found), "grids": grids}


def _cost(found: Fingerprint, grid: Candidate) -> float:
    """Return what the same samples cost on `grid`, as a share of their cost at full resolution."""
    return _step_cost(found, grid) / _step_cost(found, found.candidates[0])


def _step_cost(found: Fingerprint, grid: Candidate) -> float:
    size = found.pace.batch_size
    return found.pace.cost(size * math.prod(grid.level.grid), size)


def _row(found: Fingerprint, grid: Candidate) -> dict[str, Any]:
    measure = found.measure if isinstance(found, SampleFingerprint) else ""
    bound = grid.kept[0] if grid.kept else None
    if isinstance(found, MapFingerprint) and grid.kept:
        mean = sum(grid.kept) / len(grid.kept)
        measure, bound = ("Dice", mean) if found.has_classes else ("relative error", 1 - mean)
    return {
        "factor": grid.factor,
        "grid": found.edges_on(grid),
        "cost": _cost(found, grid),
        "step_seconds": _step_cost(found, grid) if found.pace.is_timed else None,
        "measure": measure,
        "round_trip": bound,
    }


def _note_slow_loading(probe: Probe) -> None:
    loading, step = probe.timer.loading_seconds, probe.timer.step_seconds(probe.full)
    if loading > SLOW_LOADING * step:
        probe.reasons.append(
            f"Loading limits the speed: a batch takes {1000 * loading:,.1f} ms to "
            f"load at any level, and {1000 * step:,.1f} ms to train on at full resolution. Give "
            "the loader workers, or move its randomness into augment, so that it can be cached."
        )
