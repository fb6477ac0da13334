"""Checks that a model and its data belong together, and works out the task."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from coarsefine.data.samples import Batch, Samples
from coarsefine.data.sources import check_finite
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.grids.level import Grid, Level
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.surgery.state import modes_preserved
from coarsefine.tasks.ignored_labels import settle_ignored
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.outputs import align, main_output
from coarsefine.tasks.preprocessing import Feed
from coarsefine.tasks.task import (
    Task,
    check_labels,
    infer_kind,
    label_values,
)


@dataclass(frozen=True)
class Problem:
    """Data that has been checked against the model."""

    train: Samples
    val: Samples | None
    feed: Feed
    objective: Objective
    grid: Grid
    """That of the training inputs, at full resolution."""
    group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide each batch among them."""
    pipeline_group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide the model among them. Only the first has the data."""

    @property
    def ranks(self) -> int:
        return self.group.size * self.pipeline_group.size

    @property
    def task(self) -> Task:
        return self.objective.task

    def batch_at(self, stored: Batch, level: Level, augment: bool) -> Batch:
        """What a step at `level` would be given. `stored` is copied, so it can be used again."""
        copy = stored[0].clone(), stored[1].clone()
        return self.feed.batch(self.train.restrict(copy, level), self.task, augment)


def rejection(inputs: Tensor, error: Exception) -> CoarsefineError:
    return CoarsefineError(
        f"The model rejects a batch of shape {tuple(inputs.shape)} (samples, channels, grid): "
        f"{describe(error)}. Check its input channels, its number of axes and the size it expects."
    )


def take_in(
    model: nn.Module, train: Samples, val: Samples | None, feed: Feed, train_name: str = "train"
) -> Problem:
    recipe = feed.recipe
    splits = {train_name: train} if val is None else {train_name: train, "val": val}
    stored = train.peek(2)
    if val is not None:
        _check_alike(stored, val.peek(2))
    inputs = feed.inputs(stored[0]).contiguous()
    with modes_preserved(model), torch.no_grad():
        model.eval()
        try:
            output = model(inputs)
        except Exception as error:
            raise rejection(inputs, error) from error
    shape = tuple(main_output(output).shape[1:])

    task = Task(infer_kind(train, recipe.task, shape))
    targets = feed.batch(stored, task)[1]
    pair = align(task, output, targets)
    if pair is None and recipe.corruption is not None and recipe.loss is None:
        raise CoarsefineError(
            f"The model turns an input of {format_shape(inputs.shape[1:])} into "
            f"{format_shape(shape)}, but its target is {format_shape(targets.shape[1:])}. Pad its "
            "convolutions, give it the target's channels, and have it enlarge the grid by the "
            "task's scale."
        )
    if pair is None and recipe.loss is None:
        raise CoarsefineError(
            f"The model's output for a sample is {format_shape(shape)}, which does not match a "
            f"target of {format_shape(targets.shape[1:])} ({stored[1].dtype}, read as the task "
            f"{task.kind!r}). Change the model's last layer, or set the task or the loss."
        )
    for samples in splits.values():
        samples.label_maps = task.kind == "segment"
    stand_in = task.ignore_index
    if task.labelled:
        labels = {name: label_values(samples.all_targets()) for name, samples in splits.items()}
        task = replace(task, classes=None if pair is None else pair[0].shape[1])
        task, stand_in = settle_ignored(
            task, set().union(*labels.values()), recipe, output, targets
        )
        for name, values in labels.items():
            check_labels(task, values, name)
    elif recipe.ignore_index is not None:
        raise CoarsefineError(
            f"ignore_index is for labels, and the task is {task.kind!r}. "
            "Mask those targets in a loss of your own."
        )
    elif recipe.loss is None:  # The user's own loss may take NaN to mean a missing value.
        for name, samples in splits.items():
            done = 0
            for chunk in samples.all_targets():
                check_finite(chunk.double().cpu().numpy(), f"{name} targets", done)
                done += len(chunk)
    width = math.prod(targets.shape[1:]) if task.kind == "regress" else 0
    shown = len(shape) + 1, isinstance(output, Tensor)
    objective = Objective(recipe, feed.device, task, pair is not None, stand_in, width, shown)
    return Problem(train, val, feed, objective, tuple(inputs.shape[2:]))


def _check_alike(train: Batch, val: Batch) -> None:
    """Validation samples may lie on another grid, but must be the same kind of thing."""
    for part, ours, theirs in zip(("inputs", "targets"), train, val, strict=True):
        if ours.ndim != theirs.ndim or (part == "inputs" and ours.shape[1] != theirs.shape[1]):
            raise CoarsefineError(
                f"The {part} are {format_shape(ours.shape[1:])} in train but "
                f"{format_shape(theirs.shape[1:])} in val. Give both the same channels and axes."
            )
