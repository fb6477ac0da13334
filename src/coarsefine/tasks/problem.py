"""Checks that a model and its data belong together, and works out the task."""

import math
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.config.training import TrainConfig
from coarsefine.data.batch import Batch
from coarsefine.data.samples import Samples
from coarsefine.data.standardise import Standardiser
from coarsefine.data.structure import check_same_entries
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.grids.level import Grid, Level
from coarsefine.runtime.devices import spare_memory
from coarsefine.runtime.distributed import SINGLE_PROCESS, Mesh, ProcessGroup
from coarsefine.surgery.modes import modes_preserved
from coarsefine.surgery.rescaling import why_outputs_cannot_scale
from coarsefine.tasks.base import KnownTargets, Task
from coarsefine.tasks.choice import check_options, inferred_task, task_of
from coarsefine.tasks.class_weights import class_weights
from coarsefine.tasks.entries import entries_of
from coarsefine.tasks.ignored_labels import find_ignored_label
from coarsefine.tasks.label_values import check_labels, label_values
from coarsefine.tasks.loss_trials import fitted_to_loss
from coarsefine.tasks.losses import SCALED
from coarsefine.tasks.metrics import Metrics, user_metrics
from coarsefine.tasks.objective import Objective, TaskSpec
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.probabilities import gives_probabilities
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.task import RestorationTask
from coarsefine.tasks.tables import TARGET_COLUMNS, may_be_table
from coarsefine.tasks.user_loss import UserLoss

MEASURED_SAMPLES, MEASURED_VALUES = 256, 2**23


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
    labels: Set[int] = frozenset()
    """Those that were found in the targets."""
    group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide each batch among them."""
    pipeline_group: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide the model among them. Only the first has the data."""
    spacing: Sequence[float] | None = None
    """A cell's edges in space, if they are known."""
    continues_a_run: bool = False
    """Whether the model comes from a finished run on the same data."""
    learned_factors: Sequence[float] | None = None
    """How many times coarser an earlier run's grid was, if the model has that run's weights."""
    must_stay_full: str | None = None
    """Why the model's outputs on a coarse grid could not be brought back to the full one."""
    kept_axes: tuple[int, ...] = ()
    """The spatial axes that are never coarsened or cropped."""
    val_names: Sequence[str] | None = None
    """The files of the samples on which the run is scored, if each has its own."""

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
    def corruption(self) -> Corruption | None:
        """That of a restoration, which a run stores beside its task."""
        return self.task.corruption if isinstance(self.task, RestorationTask) else None

    @property
    def ranks(self) -> int:
        return self.group.size * self.pipeline_group.size

    def on_mesh(self, mesh: Mesh) -> "Problem":
        """Return the problem for the first rank of a pipeline, if the ranks form any."""
        if mesh.stages.size == 1:
            return self
        return replace(self, group=mesh.copies, pipeline_group=mesh.stages)

    def with_config(self, config: TrainConfig) -> "Problem":
        return replace(self, preprocessor=replace(self.preprocessor, config=config))

    def move_data(self, samples: Samples) -> None:
        """Hand the training samples, or some of them, to an accelerator to restrict.

        They are kept there if all would fit in a quarter of the memory that no step has needed.
        """
        # Only the host leaves missing cells out of resampling.
        has_gaps = self.preprocessor.fills_missing or self.objective.spec.has_gaps
        if self.device.type != "cpu" and not has_gaps:
            may_stay = self.config.tuning_or_default.resident and self.group.size == 1
            room = spare_memory(self.device) // 4 if may_stay else 0
            samples.move_to(self.device, room * samples.count // self.train.count)

    def prepare(
        self,
        stored: Batch,
        level: Level | None,
        training: bool = False,
        draws: Tensor | None = None,
    ) -> Batch:
        """Return a batch as the model and the loss receive it. This may change `stored`.

        The batch is already at `level`, where None is full resolution.
        """
        if level is not None and level.grid != self.grid:
            stored = self.task.coarse_batch(stored)
        return self.preprocessor.batch(stored, self.task, training, draws)

    def prepare_at(self, stored: Batch, level: Level, training: bool = False) -> Batch:
        """Bring a copy of a full-resolution batch to `level`, and prepare that."""
        return self.prepare(stored.clone().at(level), level, training)

    def example(self) -> Batch:
        """Return two samples at full resolution, to show the model."""
        return self.preprocessor.inputs(self.train.peek(2))


def rejection(batch: Batch, error: Exception) -> CoarsefineError:
    """Return the error to raise when the model fails on a batch."""
    check = "its input channels, its number of axes and the size it expects"
    if batch.input_count > 1:
        titles = (entry.title for entry in batch.entries if entry.role == "input")
        check = f"that its forward takes the {', '.join(titles)}"
    return CoarsefineError(
        f"The model rejects a batch of shape {tuple(batch.inputs.shape)} (samples, channels, "
        f"grid): {describe(error)}. Check {check}."
    )


def check_problem(
    model: nn.Module,
    train: Samples,
    val: Samples | None,
    preprocessor: Preprocessor,
    known: KnownTargets,
    corruption: Corruption | None = None,
    train_name: str = "train",
) -> Problem:
    """Run the model on two samples, work out the task from its output, and check the targets."""
    config = preprocessor.config
    splits = {train_name: train} if val is None else {train_name: train, "val": val}
    stored = train.peek(2)
    output = _eval_output(model, preprocessor.inputs(stored))
    shape = tuple(main_output(output).shape[1:])

    if corruption is None:
        is_narrow = may_be_table(shape, TARGET_COLUMNS)
        follows = is_narrow and _follows_grid(model, preprocessor.inputs(stored), shape)
        task = inferred_task(config, train, val, shape, follows)
    else:
        task = task_of(train, corruption=corruption)
    if val is not None:
        _check_same_axes(stored, val.peek(2), task)
    entries = entries_of(stored, task, config)
    for samples in splits.values():
        samples.set_entries(entries)
    example = preprocessor.batch(Batch(stored.tensors, entries), task)
    targets = example.targets
    if len(entries) - example.input_count > 1 and config.user_loss is None:
        raise CoarsefineError("With several targets, give a loss of your own, which gets them all.")
    aligned = task.align(output, example)
    if aligned is None and config.user_loss is None:
        raise CoarsefineError(
            f"The model turns an input of {format_shape(stored.inputs.shape[1:])} into "
            f"{format_shape(shape)}, which does not match a target of "
            f"{format_shape(stored.targets.shape[1:])} ({stored.targets.dtype}, read as the task "
            f"{task.name!r}). {task.mismatch_remedy}"
        )
    check_options(config, task)
    if targets.is_complex() and config.user_loss is None:
        raise CoarsefineError(
            "The targets are complex, and the built-in losses are for real numbers. Give a loss "
            "of your own, or make the real and imaginary parts two channels."
        )

    has_gaps = task.allows_gaps and _has_gaps(train, preprocessor)
    loss_ignore_index, every_label = task.ignore_index, set()
    if task.labelled:
        labels = {name: _labels_in(samples, name, task) for name, samples in splits.items()}
        classes = None if aligned is None else aligned[0].shape[1]
        task = replace(task, classes=classes, background=known.background)
        every_label = set().union(*labels.values())
        task, loss_ignore_index = find_ignored_label(task, every_label, config, output, example)
        for name, values in labels.items():
            check_labels(task, values, name)
            splits[name].expect_labels(task.classes, task.ignore_index)
    elif config.user_loss is None and not has_gaps:  # A user-supplied loss may expect NaN.
        for name, samples in splits.items():
            samples.check_finite_targets(name, thorough=name == "val")

    if task.has_classes and aligned is not None and (loss := config.user_loss):
        trial = UserLoss(loss).on_cpu(example)
        task = replace(task, probabilities=gives_probabilities(model, example, trial))

    metrics = Metrics({})
    if config.metrics is not None:
        metrics = user_metrics(config.metrics)
    elif aligned is not None and not targets.is_complex():
        channels = _channels(example, task)
        columns = (known.names or range(channels))[:channels]
        metrics = task.default_metrics(columns, config.user_loss is not None)
    if task.has_classes and aligned is not None:
        metrics = replace(metrics, class_names=known.names or range(aligned[0].shape[1]))
    loss_name = config.loss if isinstance(config.loss, str) else None
    scales = None
    if config.loss == SCALED:
        scales = tuple(known.scales or target_deviations(train, task))
    spec = TaskSpec(
        task,
        loss_ignore_index=loss_ignore_index,
        output_ndim=len(shape) + 1,
        single_output=isinstance(output, Tensor),
        loss=None if config.user_loss else loss_name or task.default_loss(train),
        padded_axes=len(stored.grid) if any(one.pads for one in splits.values()) else 0,
        class_weights=class_weights(config, task, train),
        has_gaps=has_gaps,
        scales=scales,
    )
    objective = Objective(config, spec, preprocessor.device)
    if config.user_loss is not None:
        objective = fitted_to_loss(objective, config, model, output, example)
    parts = train, val, preprocessor, objective, metrics, stored.grid, every_label
    return Problem(*parts, must_stay_full=why_outputs_cannot_scale(output, example))


def _channels(batch: Batch, task: Task) -> int:
    """Return how many entries a vector has, or how many channels a field."""
    shape = batch.targets.shape[1:]
    return math.prod(shape[: -len(batch.grid)] if task.spatial else shape)


def target_deviations(train: Samples, task: Task) -> tuple[float, ...]:
    """Return the deviation of each channel of the targets, from a spread of the samples."""
    first = train.peek(1)
    count = max(2, min(MEASURED_SAMPLES, MEASURED_VALUES // first.targets.numel()))
    targets = train.peek(count).targets.cpu()
    has_channels = targets.ndim > (len(first.grid) + 1 if task.spatial else 1)
    channels = targets.shape[1] if has_channels else 1
    return Standardiser.measure(targets.double().reshape(count, channels, -1).numpy()).std


def _labels_in(samples: Samples, name: str, task: Task) -> set[int]:
    def scan() -> list[int]:
        chunks = samples.all_targets() if name == "val" else samples.targets_to_check()
        return sorted(label_values(task.hard_labels(chunk) for chunk in chunks))

    return set(samples.remembered("labels", scan, task))


def _has_gaps(train: Samples, preprocessor: Preprocessor) -> bool:
    """Return whether NaN in a field's targets means a missing cell, as it does if it recurs."""
    if preprocessor.fills_missing or train.pads:  # Padding is NaN too.
        return preprocessor.fills_missing
    shares = train.peek(min(4, train.count)).targets.flatten(1).isnan().float().mean(1)
    return int(((shares > 0) & (shares < 1)).sum()) > 1


def _eval_output(model: nn.Module, batch: Batch) -> Any:
    with modes_preserved(model), torch.no_grad():
        model.eval()
        try:
            return batch.map_inputs(Tensor.contiguous).call(model)
        except Exception as error:
            raise rejection(batch, error) from error


def _follows_grid(model: nn.Module, batch: Batch, shape: tuple[int, ...]) -> bool:
    """Return whether the model's output has another shape than `shape` for larger inputs."""
    with suppress(CoarsefineError):
        larger = batch[:1].at(Level(tuple(2 * edge for edge in batch.grid)))
        return main_output(_eval_output(model, larger)).shape[1:] != shape
    return False


def _check_same_axes(train: Batch, val: Batch, task: Task) -> None:
    """Validation samples may lie on another grid, but must be the same kind of thing."""
    check_same_entries(val.entries, train.entries, ("val", "train"))
    for entry, ours, theirs in zip(train.entries, train.tensors, val.tensors, strict=True):
        if entry == train.entries[train.input_count]:
            ours, theirs = task.hard_labels(ours), task.hard_labels(theirs)
        if ours.ndim != theirs.ndim or (
            entry.role == "input"
            and ours.shape[1:2] != theirs.shape[1:2]
            and ours.ndim >= train.inputs.ndim
        ):
            raise CoarsefineError(
                f"The {entry.role}s are {format_shape(ours.shape[1:])} in train but "
                f"{format_shape(theirs.shape[1:])} in val. Give both the same channels and axes."
            )
