"""What each stage of a plan should take in time and memory. Nothing is trained."""

import math
from typing import Any

from coarsefine.estimators.allocation import work_units
from coarsefine.executors.replica import Replica, Term
from coarsefine.planning.probe import Probe
from coarsefine.plans import Stage
from coarsefine.surgery.state import saved_for_backward
from coarsefine.tasks.problem import Problem
from coarsefine.training.stages import TimedPlan

WEIGHT_COPIES = 4
"""Each trained weight has a gradient and, under Adam, two moments."""


def forecast(
    schedule: TimedPlan, probe: Probe, replica: Replica, problem: Problem
) -> dict[str, Any]:
    """Return what `coarsefine plan --json` prints."""
    stages: list[dict[str, Any]] = []
    for stage in schedule.plan.intended:
        # A refiner's step has about as many cells as the model's, which stands in for it.
        tried = schedule.plan.final if stage.refines else stage
        step = _step_seconds(tried, probe, replica, problem)
        timed_steps = (schedule.last_second - schedule.first_second) / step
        steps = stage.share * (
            probe.budget.steps(probe.epoch_size, stage.batch_size) or timed_steps
        )
        figures = {"steps": round(steps), "step_seconds": step, "seconds": steps * step}
        sizes = _bytes(tried, replica, problem) | {"cache_bytes": _cache_bytes(stage, problem)}
        stages.append({"stage": stage.to_dict(), **figures, **sizes})
    if probe.counts_windows and probe.times_costs:  # A whole step could take long to time.
        plain = probe.pace.cost(probe.whole_batch * math.prod(probe.full.grid), probe.whole_batch)
    else:
        plain = _step_seconds(Stage(probe.full, 1.0, probe.whole_batch), probe, replica, problem)
    return {
        "full_resolution_seconds": plain * sum(entry["steps"] for entry in stages),
        "probing_seconds": schedule.first_second,
        "stages": stages,
        **probe.details,
        "reasons": probe.reasons,
        "warnings": probe.warnings,
    }


def _step_seconds(stage: Stage, probe: Probe, replica: Replica, problem: Problem) -> float:
    seconds = probe.timer.stage_seconds(stage, passes=3)
    seconds += probe.timer.making_seconds(stage.level) * stage.batch_size / problem.group.size
    if stage.multiples:
        seconds *= work_units((stage.level, *stage.coarser), stage.multiples, stage.level.grid)
    with replica.head.resized_to(stage.level.shape):
        seconds += probe.timer.time_update()
    if stage.pipeline and stage.pipeline.coupling != "serial" and problem.ranks > 1:
        seconds /= stage.pipeline.projected
    return seconds + probe.exchange_seconds


def _bytes(stage: Stage, replica: Replica, problem: Problem) -> dict[str, int]:
    """Return one rank's memory. Activations are what autograd saves for two samples, scaled up."""
    level, train, model = stage.level, problem.train, replica.model
    batch = problem.prepare_at(train.peek(2), level)
    with replica.trial_step(level):
        with saved_for_backward(model.parameters()) as saved:
            replica.gradient([Term(batch, level)])
        weights = sum(
            p.nbytes * (WEIGHT_COPIES if p.requires_grad else 1) for p in model.parameters()
        )
    samples = math.ceil(stage.batch_size / (problem.group.size * problem.config.accumulate))
    return {
        "weight_bytes": weights,
        "activation_bytes": round(sum(saved.values()) * samples / 2),
    }


def _cache_bytes(stage: Stage, problem: Problem) -> int:
    return 0 if problem.train.lacks_room_for(stage.level) else problem.train.bytes_at(stage.level)
