"""From a plan that stays on a coarse grid to the description of what the user gets back."""

from contextlib import suppress
from dataclasses import replace

from coarsefine.executors.replica import Replica
from coarsefine.grids.level import MULTIPLES, Level, scaled
from coarsefine.plans import Stage
from coarsefine.surgery.coarse_model import Resolution
from coarsefine.surgery.rescaling import coordinates_in
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.problem import Problem, target_deviations

REFINER_WIDTHS = (16, 32, 64)
"""It sees 32 cells across. The coarse model supplies the wider context."""
LOGITS, CORRECTION = 4.0, 0.1
"""The unit of a correction: of logits, and of a field as a share of its deviation."""


def resolution_of(problem: Problem, stage: Stage) -> Resolution:
    """Return the resolution of a model that stays on the grid of `stage`."""
    level, full, first = stage.level, problem.grid, problem.train.peek(1)
    inputs = [{"key": e.key, "kind": e.kind} for e in first.entries[: first.input_count]]
    output_scale = None
    if problem.task.spatial:
        output_scale = _ratios(first.targets.shape[-len(full) :], full)
    elif problem.task.is_dense and not coordinates_in(first):
        output_scale = [1.0] * len(full)
    return Resolution(
        factors=_ratios(full, level.grid),
        rule=level.rule,
        periodic=list(first.entries[0].periodic),
        output_scale=output_scale,
        inputs=inputs if len(inputs) > 1 or inputs[0]["kind"] != "field" else [],
        coordinates=coordinates_in(first),
        any_arguments=first.form is not None,
        tile=list(scaled(level.shape, level.grid, full)) if problem.train.patch else None,
    )


def required_multiple(replica: Replica, problem: Problem, level: Level) -> int:
    """Return what the model needs its edges to be multiples of, as a UNet may."""
    batch = problem.preprocessor.inputs(problem.train.peek(1))
    if batch.form is not None:
        return 1
    for multiple in MULTIPLES:
        if any(edge % multiple for edge in level.shape):
            break
        grid = tuple(edge + multiple for edge in level.shape)
        with suppress(Exception), replica.trial_step(no_grad=True):
            output = main_output(batch.at(Level(grid)).call(replica.model.eval()))
            if level.target_grid != level.grid or output.shape[-len(grid) :] == grid:
                return multiple
    return 1


def with_refiner(
    resolution: Resolution, problem: Problem, level: Level, outputs: int
) -> Resolution:
    """Return `resolution` with a refiner on `level`, for a model with so many output channels."""
    factors, scales = _ratios(problem.grid, level.grid), [LOGITS] * outputs
    if problem.task.has_fields:
        deviations = problem.objective.spec.scales or target_deviations(problem.train, problem.task)
        scales = [CORRECTION * deviation for deviation in deviations]
    refiner = {
        "dims": len(factors),
        "in_channels": problem.train.peek(1).inputs.shape[1],
        "scales": scales,
        "widths": list(REFINER_WIDTHS),
        "spacing": problem.spacing
        and [a * b for a, b in zip(problem.spacing, factors, strict=True)],
    }
    return replace(resolution, refiner=refiner, refiner_factors=factors)


def _ratios(grid: tuple[int, ...], other: tuple[int, ...]) -> list[float]:
    return [edge / divisor for edge, divisor in zip(grid, other, strict=True)]
