"""How a model and a batch give a loss: by a built-in loss, the user's, or the user's step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.patches import PATCH_PADDING
from coarsefine.errors import CoarsefineError, warn
from coarsefine.grids.level import Rule
from coarsefine.grids.resample import resample
from coarsefine.surgery.calls import tensors_outside
from coarsefine.surgery.state import state_preserved, values_preserved
from coarsefine.tasks import losses
from coarsefine.tasks.base import Task
from coarsefine.tasks.outputs import deep_supervision_outputs, main_output
from coarsefine.tasks.padding import loss_without_padding
from coarsefine.tasks.step import Step
from coarsefine.tasks.user_loss import UserLoss


@dataclass(frozen=True)
class TaskSpec:
    """What the data and the model's output have shown. A rank that has no data is sent it."""

    task: Task
    loss_ignore_index: int
    """The label that the user's loss leaves out, which it is shown in place of the task's."""
    output_ndim: int
    """Of the prediction in eval mode."""
    single_output: bool
    """Whether the model returns just that tensor in eval mode."""
    loss: str | None
    """The name of the built-in loss, or None for a user-supplied one."""
    padded_axes: int = 0
    """The number of spatial axes, if training samples may have padding."""
    class_weights: tuple[float, ...] | None = None
    has_gaps: bool = False
    """Whether a field's targets have missing cells, as NaN."""
    scales: tuple[float, ...] | None = None
    """What each channel of the predictions and targets is divided by, before the loss."""
    supervision: Literal["all", "each", "list", "stack"] = "all"
    """What a user's loss gets of a deeply supervised network: all its outputs, each in turn, or all
    and in eval mode too as a list or a stack."""

    @property
    def is_restoration(self) -> bool:
        return self.task.tied_to_cells


class Objective:
    """The default step: `forward` runs the model, and `loss` scores its output.

    The loss leaves out padding and unlabelled cells.
    """

    step: Step | None = None

    def __init__(self, recipe: Recipe, spec: TaskSpec, device: torch.device) -> None:
        self.spec, self.task = spec, spec.task
        loss = recipe.user_loss
        self.users_loss: Callable[..., Any] | None = loss
        self.parameters: list[Tensor] = []
        """Those outside the model that the loss depends on. They learn too."""
        self._unmoved: list[Tensor] = []
        """What no optimizer changes, but a step may, such as a teacher's weights."""
        self._stored: list[Tensor] = []
        self._user_loss = None if loss is None else UserLoss(loss)
        self.takes_batch = self._user_loss is not None and self._user_loss.takes_batch
        weights, scales = (
            None if values is None else torch.tensor(values, device=device)
            for values in (spec.class_weights, spec.scales)
        )
        self._options = losses.LossOptions(
            self.task.ignore_index,
            weights=weights,
            background=self.task.background,
            scales=scales,
            has_gaps=spec.has_gaps and loss is None,
        )
        self._training_options = self._options._replace(smoothing=recipe.label_smoothing or 0.0)

    @property
    def is_plain_mean(self) -> bool:
        """Whether a batch's loss is known to be the mean of its samples' losses."""
        is_by_cell = self.spec.loss not in (None, *losses.FOR_MAPS_ONLY)
        is_even = self.task.ignored is None and self.spec.class_weights is None
        return is_by_cell and is_even and not (self.spec.padded_axes or self.spec.has_gaps)

    @property
    def takes_logits(self) -> bool:
        """Whether the loss is known to be a classification loss of logits."""
        loss = self.users_loss
        known = loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss | None)
        return self.task.categorical and known

    def find_parameters(self, model: nn.Module, compute_loss: Callable[[], Tensor]) -> None:
        found = tensors_outside(model, compute_loss, self.users_loss)
        self.parameters, inside = found.learning, set(model.parameters())
        # A loss is not given the model, and a network of its own is taken to stay as it is.
        self._unmoved = [x for x in found.others if self.step or not isinstance(x, nn.Parameter)]
        shapes = {parameter.shape for parameter in inside}
        is_module = isinstance(self.users_loss, nn.Module)
        self._stored = [
            x
            for x in (self._unmoved if self.step else ())
            if x not in inside
            and (is_module or x.shape in shapes or not isinstance(x, nn.Parameter))
        ]
        if found.has_pretrained_module:
            warn(
                "The loss has a pretrained network, which will learn along with the model. To keep "
                "it fixed, call eval() or requires_grad_(False) on it."
            )

    @property
    def stored_tensors(self) -> list[Tensor]:
        """What a checkpoint needs beside the model: `parameters`, and what a step may change."""
        return [*self.parameters, *self._stored]

    @contextmanager
    def state_preserved(self) -> Iterator[None]:
        """On exit, undo what a loss or step has changed by itself, and drop its gradients."""
        with ExitStack() as stack:
            stack.enter_context(values_preserved(self._unmoved))
            if isinstance(self.users_loss, nn.Module):  # It may replace its buffers.
                stack.enter_context(state_preserved(self.users_loss))
            for parameter in self.parameters:
                stack.callback(setattr, parameter, "grad", None)
            yield

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Return what `loss` takes."""
        return batch.call(model)

    def logged(self, output: Any) -> dict[str, Tensor]:
        """Return the numbers in the result of `forward` that are logged beside the loss."""
        return {}

    def weight(self, batch: Batch) -> Tensor | int:
        """Return what a batch's loss is a mean over: its samples, or its labels' weight."""
        return self.task.loss_weight(self._padding_ignored(batch).targets, self._options)

    def loss(self, output: Any, batch: Batch, training: bool = True) -> Tensor:
        """Return the mean loss. Label smoothing and deep supervision apply only in `training`."""
        dims = self.spec.padded_axes
        if not dims or self.users_loss is None:  # Every built-in loss can leave cells out.
            return self._loss_of(output, self._padding_ignored(batch), training)
        real = batch.targets != PATCH_PADDING if self.task.labelled else ~batch.targets.isnan()
        return loss_without_padding(
            partial(self._loss_of, training=training),
            output,
            batch,
            real.reshape(len(real), -1, *real.shape[-dims:]).any(1),
        )

    def _padding_ignored(self, batch: Batch) -> Batch:
        """Return the batch with any padding of its label maps marked as unlabelled."""
        if not (self.spec.padded_axes and self.task.labelled):
            return batch
        labels = batch.targets
        return batch.with_targets(
            labels.masked_fill(labels == PATCH_PADDING, self.task.ignore_index)
        )

    def _loss_of(self, output: Any, batch: Batch, training: bool) -> Tensor:
        spec = self.spec
        if self._user_loss is not None and spec.supervision != "each":
            if spec.supervision != "all" and getattr(output, "ndim", 0) == spec.output_ndim:
                output = [output] if spec.supervision == "list" else output[:, None]
            return self._call_user_loss(self._user_loss, output, batch)
        if training and self.task.spatial:
            outputs = deep_supervision_outputs(output, spec.output_ndim, spec.single_output)
            if len(outputs) > 1:
                return self._deep_loss(outputs, batch)
        if self._user_loss is not None:
            return self._call_user_loss(self._user_loss, main_output(output), batch)
        pair = self.task.align(output, batch)
        if pair is None:
            raise ValueError("its output does not have the shape of the targets")
        assert self.spec.loss is not None
        options = self._training_options if training else self._options
        if spec.padded_axes:  # A field's padding is NaN, as its gaps are.
            options = options._replace(has_gaps=True)
        return self.task.loss(self.spec.loss, pair, options)

    def _call_user_loss(self, loss: UserLoss, output: Any, batch: Batch) -> Tensor:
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


class StepObjective(Objective):
    """A user's step runs the model and scores it in one call, so `loss` only picks the result."""

    step: Step

    def __init__(self, recipe: Recipe, task: Task, step: Step) -> None:
        spec = TaskSpec(task, task.ignore_index, output_ndim=0, single_output=False, loss=None)
        super().__init__(recipe, spec, torch.device("cpu"))
        self.step, self.users_loss = step, recipe.step or recipe.user_loss

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return self.step(model, batch)

    def logged(self, output: Any) -> dict[str, Tensor]:
        return {name: value for name, value in output.items() if name != "loss"}

    def weight(self, batch: Batch) -> int:
        return len(batch)

    def loss(self, output: Any, batch: Batch, training: bool = True) -> Tensor:
        return output["loss"]
