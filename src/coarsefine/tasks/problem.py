"""Checks that a model and its data belong together, and works out the task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.config.training import TrainConfig
from coarsefine.data.batch import Batch, pair_entries
from coarsefine.data.patches import PatchSamples
from coarsefine.data.samples import Samples
from coarsefine.data.sources import check_finite
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.grids.level import Grid, Level
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.surgery.state import modes_preserved
from coarsefine.tasks import losses
from coarsefine.tasks.ignored_labels import find_ignored_label
from coarsefine.tasks.metrics import Metrics, default_metrics, users_metrics
from coarsefine.tasks.objective import Objective, TaskSpec
from coarsefine.tasks.outputs import align, main_output
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.task import Task, check_labels, infer_kind, label_values

MOSTLY = 0.9
"""If one class has this share of a label map's cells, cross-entropy is slow to find the others."""


@dataclass(frozen=True)
class Problem:
    """Data that has been checked against the model, with its preprocessing, loss and metrics."""

    train: Samples
    val: Samples | None
    preprocessor: Preprocessor
    objective: Objective
    metrics: Metrics
    grid: Grid
    """That of the training inputs, at full resolution."""
    group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide each batch among them."""
    pipeline_group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide the model among them. Only the first has the data."""
    spacing: Sequence[float] | None = None
    """A cell's edges in space, if they are known."""

    @property
    def config(self) -> TrainConfig:
        return self.preprocessor.config

    @property
    def device(self) -> torch.device:
        return self.preprocessor.device

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def ranks(self) -> int:
        return self.group.size * self.pipeline_group.size

    def with_config(self, config: TrainConfig) -> "Problem":
        return replace(self, preprocessor=replace(self.preprocessor, config=config))

    def prepare(self, stored: Batch, training: bool = False, draws: Tensor | None = None) -> Batch:
        """Return a stored batch as the model and the loss receive it."""
        return self.preprocessor.batch(stored, self.task, training, draws)

    def prepare_at(self, stored: Batch, level: Level, training: bool = False) -> Batch:
        """Return what a step at `level` would receive. `stored` is copied, so it can be reused."""
        return self.prepare(stored.clone().at(level), training)

    def example(self) -> Batch:
        """Return two samples at full resolution, to show the model."""
        return self.preprocessor.inputs(self.train.peek(2))


def rejection(batch: Batch, error: Exception) -> CoarsefineError:
    """Return the error to raise when the model fails on a batch."""
    return CoarsefineError(
        f"The model rejects a batch of shape {tuple(batch.inputs.shape)} (samples, channels, "
        f"grid): {describe(error)}. Check its input channels, its number of axes and the size it "
        "expects."
    )


def check_problem(
    model: nn.Module,
    train: Samples,
    val: Samples | None,
    preprocessor: Preprocessor,
    target_names: Sequence[str] | None = None,
    train_name: str = "train",
) -> Problem:
    """Run the model on two samples, work out the task from its output, and check the targets."""
    config, corruption = preprocessor.config, preprocessor.corruption
    splits = {train_name: train} if val is None else {train_name: train, "val": val}
    stored = train.peek(2)
    if val is not None:
        _check_same_axes(stored, val.peek(2))
    output = _eval_output(model, preprocessor.inputs(stored))
    shape = tuple(main_output(output).shape[1:])

    asked = config.task or ("segment" if config.loss in losses.FOR_MAPS_ONLY else None)
    task = Task(infer_kind(train, asked if corruption is None else "field", shape))
    if isinstance(train, PatchSamples) and not task.spatial:
        raise CoarsefineError(
            f"patch is for label maps and fields, and the task is {task.kind!r}. Leave it out."
        )
    for samples in splits.values():
        samples.entries = pair_entries(task.target_kind)
    targets = preprocessor.batch(stored, task).targets
    aligned = align(task, output, targets)
    if aligned is None and config.own_loss is None:
        raise _mismatch(stored, shape, task, is_restoration=corruption is not None)
    _check_options(config, task)

    loss_ignore_index = task.ignore_index
    if task.labelled:
        labels = {name: label_values(samples.all_targets()) for name, samples in splits.items()}
        task = replace(task, classes=None if aligned is None else aligned[0].shape[1])
        every_label = set().union(*labels.values())
        task, loss_ignore_index = find_ignored_label(task, every_label, config, output, targets)
        for name, values in labels.items():
            check_labels(task, values, name)
            if isinstance(samples := splits[name], PatchSamples):
                samples.expect_labels(task.classes, task.ignore_index)
    elif config.own_loss is None:  # The user's own loss may take NaN to mean a missing value.
        for name, samples in splits.items():
            _check_finite_targets(samples, name)

    if config.metrics is not None:
        metrics = users_metrics(config.metrics)
    elif aligned is None:
        metrics = Metrics({})
    else:
        metrics = default_metrics(task, corruption, math.prod(targets.shape[1:]), target_names)
    spec = TaskSpec(
        task,
        is_restoration=corruption is not None,
        loss_ignore_index=loss_ignore_index,
        output_ndim=len(shape) + 1,
        single_output=isinstance(output, Tensor),
        loss=None if config.own_loss else _built_in_loss(config, task, train),
        padded_axes=len(stored.grid) if any(map(_is_padded, splits.values())) else 0,
    )
    objective = Objective(config, spec, preprocessor.device)
    return Problem(train, val, preprocessor, objective, metrics, stored.grid)


def _is_padded(samples: Samples) -> bool:
    return isinstance(samples, PatchSamples) and samples.pads


def _built_in_loss(config: TrainConfig, task: Task, train: Samples) -> str:
    """Return the name of the loss that was asked for, or of the one that suits the targets."""
    if isinstance(config.loss, str):
        return config.loss
    if task.kind != "segment":
        return "cross-entropy" if task.labelled else "mse"
    if isinstance(train, PatchSamples):
        return "dice-ce"
    labels = train.peek(max(2, min(32, 2**22 // train.peek(1).targets.numel()))).targets
    counts = labels[labels != task.ignore_index].unique(return_counts=True)[1]
    return "dice-ce" if len(counts) and counts.max() >= MOSTLY * counts.sum() else "cross-entropy"


def _eval_output(model: nn.Module, batch: Batch) -> Any:
    with modes_preserved(model), torch.no_grad():
        model.eval()
        try:
            return batch.map_inputs(Tensor.contiguous).call(model)
        except Exception as error:
            raise rejection(batch, error) from error


def _mismatch(
    stored: Batch, output_shape: Sequence[int], task: Task, is_restoration: bool
) -> CoarsefineError:
    output, target = format_shape(output_shape), format_shape(stored.targets.shape[1:])
    if is_restoration:
        return CoarsefineError(
            f"The model turns an input of {format_shape(stored.inputs.shape[1:])} into {output}, "
            f"but its target is {target}. Pad its convolutions, give it the target's channels, "
            "and have it enlarge the grid by the task's scale."
        )
    return CoarsefineError(
        f"The model's output for a sample is {output}, which does not match a target of {target} "
        f"({stored.targets.dtype}, read as the task {task.kind!r}). "
        "Change the model's last layer, or set the task or the loss."
    )


def _check_options(config: TrainConfig, task: Task) -> None:
    """Refuse the options that would have no effect on this task."""
    if config.ignore_index is not None and not task.labelled:
        raise CoarsefineError(
            f"ignore_index is for labels, and the task is {task.kind!r}. "
            "Mask those targets in a loss of your own."
        )
    if config.label_smoothing and not task.labelled:
        raise CoarsefineError(
            f"label_smoothing (--label-smoothing) is for labels, and the task is {task.kind!r}. "
            "Leave it out."
        )
    if isinstance(name := config.loss, str):
        if (name in losses.FOR_LABELS) != task.labelled or (
            name in losses.FOR_MAPS_ONLY and not task.spatial
        ):
            names = losses.FOR_LABELS if task.labelled else losses.FOR_VALUES
            usable = [n for n in names if task.spatial or n not in losses.FOR_MAPS_ONLY]
            raise CoarsefineError(
                f"The loss {name} does not suit the task {task.kind!r}. Use {' or '.join(usable)}, "
                "or set the task."
            )
        if config.label_smoothing and name not in losses.SMOOTHED:
            raise CoarsefineError(f"The loss {name} takes no label_smoothing. Leave that out.")
    if config.label_smoothing and config.own_loss is not None:
        raise CoarsefineError(
            "label_smoothing is for the default loss. Leave it out and smooth in your own, as "
            f"CrossEntropyLoss(label_smoothing={config.label_smoothing}) does."
        )


def _check_finite_targets(samples: Samples, name: str) -> None:
    if isinstance(samples, PatchSamples):
        samples.check_finite("targets")
        return
    done = 0
    for chunk in samples.all_targets():
        check_finite(chunk.double().cpu().numpy(), f"{name} targets", done)
        done += len(chunk)


def _check_same_axes(train: Batch, val: Batch) -> None:
    """Validation samples may lie on another grid, but must be the same kind of thing."""
    for entry, ours, theirs in zip(train.entries, train.tensors, val.tensors, strict=True):
        if ours.ndim != theirs.ndim or (entry.role == "input" and ours.shape[1] != theirs.shape[1]):
            raise CoarsefineError(
                f"The {entry.role}s are {format_shape(ours.shape[1:])} in train but "
                f"{format_shape(theirs.shape[1:])} in val. Give both the same channels and axes."
            )
