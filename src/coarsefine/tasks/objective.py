"""The loss: the user's, or a built-in one."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.patches import PATCH_PADDING
from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Rule
from coarsefine.grids.resample import resample
from coarsefine.surgery.state import tensors
from coarsefine.tasks import losses
from coarsefine.tasks.outputs import align, deep_supervision_outputs
from coarsefine.tasks.own_loss import OwnLoss
from coarsefine.tasks.padding import loss_without_padding
from coarsefine.tasks.task import Task, is_soft


@dataclass(frozen=True)
class TaskSpec:
    """What the data and the model's output have shown. A rank that has no data is sent it."""

    task: Task
    is_restoration: bool
    loss_ignore_index: int
    """The label that the user's loss leaves out, which it is shown in place of the task's."""
    output_ndim: int
    """Of the prediction in eval mode."""
    single_output: bool
    """Whether the model returns just that tensor in eval mode."""
    loss: str | None
    """The name of the built-in loss, or None for the user's own."""
    padded_axes: int = 0
    """The number of spatial axes, if training samples may have padding."""
    class_weights: tuple[float, ...] | None = None
    has_gaps: bool = False
    """Whether a field's targets have missing cells, as NaN."""
    scales: tuple[float, ...] | None = None
    """What each channel of the predictions and targets is divided by, before the loss."""


class Objective:
    def __init__(self, recipe: Recipe, spec: TaskSpec, device: torch.device) -> None:
        self.spec, self.task = spec, spec.task
        self.own_loss = recipe.own_loss is not None
        self._smoothing, self._loss = recipe.label_smoothing or 0.0, recipe.own_loss
        self._options = losses.LabelOptions(self.task.ignore_index, background=self.task.background)
        self._scales = None if spec.scales is None else torch.tensor(spec.scales, device=device)
        if spec.class_weights is not None:
            weights = torch.tensor(spec.class_weights, device=device)
            self._options = self._options._replace(weights=weights)
        if isinstance(self._loss, nn.Module) and any(
            tensor.device != device for tensor in tensors(self._loss).values()
        ):
            self._loss = copy.deepcopy(self._loss).to(device)
        self._own = None if self._loss is None else OwnLoss(self._loss)
        self.takes_batch = self._own is not None and self._own.takes_batch

    @property
    def users_loss(self) -> Callable[..., Tensor] | None:
        return self._loss

    @property
    def is_plain_mean(self) -> bool:
        """Whether a batch's loss is known to be the mean of its samples' losses."""
        is_by_cell = self.spec.loss not in (None, *losses.FOR_MAPS_ONLY)
        is_even = self.task.ignored is None and self.spec.class_weights is None
        return is_by_cell and is_even and not (self.spec.padded_axes or self.spec.has_gaps)

    @property
    def takes_logits(self) -> bool:
        """Whether the loss is known to be a classification loss of logits."""
        known = self._loss is F.cross_entropy or isinstance(self._loss, nn.CrossEntropyLoss | None)
        return (self.task.labelled or self.task.multi_label) and known

    def weight(self, batch: Batch) -> Tensor | int:
        """Return what a batch's loss is a mean over: its samples, or its labels' weight."""
        if self.spec.has_gaps and not self.own_loss:
            return (~batch.targets.isnan()).sum()
        if not self.task.labelled:
            return len(batch.targets)
        labels = self._padding_ignored(batch).targets
        return self._options.total_weight(labels if is_soft(self.task, labels) else labels.long())

    def loss(self, output: Any, batch: Batch, training: bool = True) -> Tensor:
        """Return the mean loss. Label smoothing and deep supervision apply only in `training`."""
        dims = self.spec.padded_axes
        if self.spec.has_gaps and not self.own_loss:
            return self._loss_of(output, batch, training)
        if not dims or (self.task.labelled and not self.own_loss):
            return self._loss_of(output, self._padding_ignored(batch), training)
        targets = batch.targets
        real = targets != PATCH_PADDING if self.task.labelled else ~targets.isnan()
        return loss_without_padding(
            partial(self._loss_of, training=training),
            output,
            batch,
            real.reshape(len(real), -1, *real.shape[-dims:]).any(1),
        )

    def _padding_ignored(self, batch: Batch) -> Batch:
        """Return a batch of label maps with any padding marked as unlabelled."""
        if not self.spec.padded_axes:
            return batch
        labels = batch.targets
        return batch.with_targets(
            labels.masked_fill(labels == PATCH_PADDING, self.task.ignore_index)
        )

    def _loss_of(self, output: Any, batch: Batch, training: bool) -> Tensor:
        if self._own is not None:
            return self._users_loss(self._own, output, batch)
        if training and self.task.spatial:
            outputs = deep_supervision_outputs(
                output, self.spec.output_ndim, self.spec.single_output
            )
            if len(outputs) > 1:
                return self._deep_loss(outputs, batch)
        pair = align(self.task, output, batch.targets)
        if pair is None:
            raise ValueError("its output does not have the shape of the targets")
        assert self.spec.loss is not None
        if not self.task.labelled:
            table = losses.FOR_MULTI_LABEL if self.task.multi_label else losses.FOR_VALUES
            if self._scales is not None:
                scales = self._scales.view(-1, *[1] * (pair[1].ndim - 2))
                pair = pair[0] / scales, pair[1] / scales
            if self.spec.has_gaps:
                return losses.without_gaps(table[self.spec.loss], *pair)
            return table[self.spec.loss](*pair)
        options = self._options._replace(smoothing=self._smoothing if training else 0.0)
        if options.weights is not None:
            options = options._replace(weights=options.weights.to(pair[0].dtype))
        return losses.FOR_LABELS[self.spec.loss](*pair, options)

    def _users_loss(self, loss: OwnLoss, output: Any, batch: Batch) -> Tensor:
        ignored, shown = self.task.ignore_index, batch.targets
        if self.spec.loss_ignore_index != ignored:
            shown = shown.masked_fill(shown == ignored, self.spec.loss_ignore_index)
        value = loss(output, batch.with_targets(shown))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise CoarsefineError("loss must return a tensor of one number. Reduce it by mean.")
        if self.task.labelled:
            # A batch with no labelled cell gives 0 / 0, which is no divergence.
            value = torch.where((batch.targets != ignored).any(), value, 0)
        return value.reshape(())

    def _deep_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Score each output on its own grid, at half the weight of the one before."""
        rule: Rule = "decimate" if self.task.labelled else "mean"
        terms = []
        for number, output in enumerate(outputs):
            targets = resample(batch.targets, tuple(output.shape[2:]), rule)
            terms.append(self._loss_of(output, batch.with_targets(targets), True) / 2**number)
        return sum(terms[1:], terms[0]) / (2 - 2 ** (1 - len(outputs)))
