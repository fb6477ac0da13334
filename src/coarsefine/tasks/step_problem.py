"""Tries a user's step on a few samples, and finds out what the planner has to know of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.runtime.seeds import reseed
from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.surgery.calls import Call, outermost_calls
from coarsefine.surgery.rescaling import why_outputs_cannot_scale
from coarsefine.surgery.state import state_preserved, values_preserved
from coarsefine.tasks.detection import detection_metrics
from coarsefine.tasks.entries import entries_of
from coarsefine.tasks.metrics import Metrics, user_metrics
from coarsefine.tasks.objective import StepObjective
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import Problem
from coarsefine.tasks.step import DetectionTask, MapStepTask, Step, StepTask

EXAMINED, EXAMINED_VALUES = 16, 2**24
FOR_BUILT_IN_LOSSES = "ignore_index", "label_smoothing", "class_weights", "patch"


def check_step_problem(
    model: nn.Module, train: Samples, val: Samples | None, preprocessor: Preprocessor
) -> Problem:
    """Do as `check_problem` does, for data in any structure and a step that gives the loss."""
    config = preprocessor.config
    _check_options(config)
    count = max(2, EXAMINED_VALUES // train.peek(1).inputs.numel())
    entries = entries_of(train.peek(min(EXAMINED, count, train.count)), StepTask(), config)
    for samples in filter(None, (train, val)):
        samples.set_entries(entries)
    example = preprocessor.inputs(train.peek(2)).map(Tensor.contiguous)
    objective = StepObjective(config, StepTask(), Step(_step_function(config)))

    @contextmanager
    def trial(seed: int = 0) -> Iterator[Batch]:
        with state_preserved(model), objective.state_preserved():
            reseed(seed, "trial")
            yield example.clone()

    def calls_with(seed: int) -> tuple[list[Call], Tensor]:
        with trial(seed) as batch, outermost_calls(model) as calls:
            return calls, objective.forward(model, batch)["loss"]

    try:
        with values_preserved(model.parameters()):
            objective.find_parameters(model, lambda: calls_with(0)[1])
        calls, loss = calls_with(0)
    except CoarsefineError:
        raise
    except Exception as error:
        raise CoarsefineError(
            f"step fails on a batch of two samples of {format_shape(example.inputs.shape[1:])}: "
            f"{describe(error)}. It is called as step(model, batch), with the batch as the data "
            "gives it."
        ) from error
    if not loss.requires_grad and any(p.requires_grad for p in model.parameters()):
        raise CoarsefineError("The loss of step has no gradient. Do not detach it.")
    objective.step = _step_that_scores(objective.step, model, trial)

    predictions = None
    if any(entry.has_coordinates for entry in entries):
        with suppress(Exception), trial() as batch, torch.no_grad():
            predictions = batch.call(model.eval())
    objective.task = task = _task_of(calls, example)
    objective.spec = replace(objective.spec, task=task)
    metrics = Metrics({})
    if config.metrics is not None:
        metrics = user_metrics(config.metrics)
    elif isinstance(task, DetectionTask):
        metrics = detection_metrics(predictions, example)
    why = why_outputs_cannot_scale(predictions, example)
    if any(call.module is not model for call in calls) or not calls:
        why = "the step calls parts of the model, and only the whole could take full-size samples"
    elif type(task) is MapStepTask and not _have_same_maps(calls, calls_with(1)[0], example):
        why = "the step draws random numbers on the grid, whose meaning depends on the cells' size"
    return Problem(train, val, preprocessor, objective, metrics, example.grid, must_stay_full=why)


def _check_options(config: Recipe) -> None:
    unused = [name for name in FOR_BUILT_IN_LOSSES if getattr(config, name)]
    unused += ["task"] if config.task not in (None, "step") else []
    unused += ["loss"] if config.loss is not None and config.step is not None else []
    if unused:
        instead = " For random crops, use method='windows'." if "patch" in unused else ""
        raise CoarsefineError(
            f"{unused[0]} has no effect with a step of your own, or with lists of targets. Leave "
            f"it out.{instead}"
        )


def _step_function(config: Recipe) -> Callable[[nn.Module, Any], Any]:
    if config.step is not None:
        return config.step
    if (loss := config.user_loss) is None:
        raise CoarsefineError(
            "No built-in loss takes lists of targets. Give step, as in "
            "step=lambda model, batch: sum(model(*batch).values())."
        )
    return lambda model, batch: loss(model(batch[0]), batch[1])


def _step_that_scores(step: Step, model: nn.Module, trial: Callable[[], Any]) -> Step:
    """Return the step with the least that it needs to give a loss in an evaluation."""
    errors = []
    for needs in (False, False), (True, False), (False, True), (True, True):
        try:
            with trial() as batch, torch.no_grad():
                (tried := Step(step.function, *needs))(model.eval(), batch)
            return tried
        except Exception as error:
            errors.append(error)
    raise CoarsefineError(
        f"step fails with the model in eval mode, in which it is scored: {describe(errors[0])}. "
        "Have it return the loss in either mode."
    ) from errors[0]


def _task_of(calls: list[Call], batch: Batch) -> StepTask:
    if any(entry.kind == "boxes" for entry in batch.entries):
        return DetectionTask()
    outputs = tensors_in(calls[-1].output) if calls else []
    gives_vectors = outputs and not any(x.ndim > 2 and x.shape[-1] > 1 for x in outputs)
    has_maps = any(entry.kind == "label map" for entry in batch.entries)
    return StepTask() if gives_vectors and not has_maps else MapStepTask()


def _have_same_maps(calls: list[Call], again: list[Call], batch: Batch) -> bool:
    """Return whether the model's first call got the same values on the grid with both seeds."""
    pairs = zip(tensors_in(calls[0].arguments), tensors_in(again[0].arguments), strict=False)
    return all(a.equal(b) for a, b in pairs if a.shape[-1:] == batch.grid[-1:] and a.ndim > 2)
