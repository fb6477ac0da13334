"""What each stage of a plan should take in time and memory. Nothing is trained."""

from dataclasses import asdict
from typing import Any

from coarsefine.data.samples import ArraySamples
from coarsefine.estimators.allocation import work_units
from coarsefine.estimators.one_level import Term
from coarsefine.executors.replica import SingleDevice
from coarsefine.plan import Stage
from coarsefine.planning.probe import Probe
from coarsefine.surgery.state import saved_for_backward, state_preserved
from coarsefine.tasks.problem import Problem
from coarsefine.training.stages import Course

WEIGHT_COPIES = 4
"""Each trained weight has a gradient and, under Adam, two moments."""


def forecast(
    course: Course, probe: Probe, executor: SingleDevice, problem: Problem
) -> list[dict[str, Any]]:
    stages = []
    for stage in course.plan:
        step = _step_seconds(stage, probe, executor, problem)
        span = (course.last_second - course.first_second) / step
        steps = stage.share * (probe.budget.steps(probe.epoch_size, stage.batch_size) or span)
        figures = {"steps": round(steps), "step_seconds": step, "seconds": steps * step}
        stages.append({"stage": asdict(stage), **figures, **_bytes(stage, executor, problem)})
    return stages


def _step_seconds(stage: Stage, probe: Probe, executor: SingleDevice, problem: Problem) -> float:
    seconds = probe.timer.stage_seconds(stage, passes=3)
    if stage.multiples:
        levels = stage.level, *stage.coarser
        seconds *= work_units(levels, stage.multiples, stage.level.grid)
    if stage.split and stage.split.coupling != "serial" and problem.ranks > 1:
        seconds /= stage.split.projected
    with executor.head.resized_to(stage.level.shape):
        return seconds + probe.exchange_seconds + executor.time_update()


def _bytes(stage: Stage, executor: SingleDevice, problem: Problem) -> dict[str, int]:
    """On one rank. Activations are what autograd keeps for two samples, scaled to a pass."""
    level, train, model = stage.level, problem.train, executor.model
    batch = problem.batch_at(train.peek(2), level, augment=False)
    with state_preserved(model), executor.head.resized_to(level.shape):
        with saved_for_backward(model.parameters()) as kept:
            executor.gradient([Term(*batch, level)])
        weights = sum(p.nbytes * WEIGHT_COPIES**p.requires_grad for p in model.parameters())
    samples = -(-stage.batch_size // problem.group.size // problem.feed.recipe.accumulate)
    activations = sum(kept.values()) * samples / 2
    cache = 0
    if isinstance(train, ArraySamples) and level.grid != problem.grid:
        cache = train.bytes_at(level) * problem.feed.recipe.tuning.cache
    return {"weight_bytes": weights, "activation_bytes": round(activations), "cache_bytes": cache}
