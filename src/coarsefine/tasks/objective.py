"""The loss and the metrics: the user's, or the usual ones for the task."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torchmetrics import MetricCollection

from coarsefine.config.training import Recipe
from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Rule
from coarsefine.grids.resample import resample
from coarsefine.surgery.state import tensors
from coarsefine.tasks.outputs import align, supervised
from coarsefine.tasks.restoration.metrics import fidelity_metrics
from coarsefine.tasks.task import Task

MOST_COLUMNS = 64
Terms = tuple[Task, bool, int, int, tuple[int, bool]]
"""What the data settles of an objective, so that a rank without the data can make the same."""


class Objective:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        task: Task,
        aligned: bool,
        stand_in: int,
        width: int,
        shown: tuple[int, bool],
    ) -> None:
        """`aligned` says whether `align` understands this model's output. `stand_in` is what the
        user's loss is shown in place of the ignored label. `width` is a target vector's length,
        and `shown` has the axes of the output in eval mode, and whether that is one tensor."""
        self.task, self.device, self._stand_in = task, device, stand_in
        self.terms: Terms = task, aligned, stand_in, width, shown
        self._shown = shown
        self._smoothing = recipe.label_smoothing
        self._loss, self.corruption = recipe.loss, recipe.corruption
        self.own_loss = recipe.loss is not None
        if isinstance(self._loss, nn.Module) and any(
            tensor.device != device for tensor in tensors(self._loss).values()
        ):
            self._loss = copy.deepcopy(self._loss).to(device)
        self._theirs = None if recipe.metrics is None else _named(recipe.metrics)
        self._aligned = aligned and not (task.labelled and task.classes is None)
        self.columns: Sequence[object] = []
        """The names of a vector's entries, if each is to have its own error."""
        if aligned and self._theirs is None and 1 < width <= MOST_COLUMNS:
            self.columns = recipe.target_names or range(width)

    @property
    def is_plain_mean(self) -> bool:
        """Whether a batch's loss is known to be the mean of its samples' losses."""
        return not self.own_loss and self.task.ignored is None

    def weight(self, targets: Tensor) -> Tensor | int:
        """What a batch's loss is a mean over: its labelled cells, or else its samples."""
        return (targets != self.task.ignore_index).sum() if self.task.labelled else len(targets)

    def loss(self, output: Any, targets: Tensor, training: bool = True) -> Tensor:
        ignored = self.task.ignore_index
        if self._loss is not None:
            shown = targets
            if self._stand_in != ignored:
                shown = targets.masked_fill(targets == ignored, self._stand_in)
            value = self._loss(output, shown)
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise CoarsefineError("loss must return a tensor of one number. Reduce it by mean.")
            if self.task.labelled:
                # A batch with no labelled cell gives 0 / 0, which is no divergence.
                value = torch.where((targets != ignored).any(), value, 0)
            return value.reshape(())
        if training and self.task.spatial and len(outputs := supervised(output, *self._shown)) > 1:
            return self._deep_loss(outputs, targets)
        pair = align(self.task, output, targets)
        if pair is None:
            raise ValueError("its output does not have the shape of the targets")
        if not self.task.labelled:
            return F.mse_loss(*pair)
        smoothing = self._smoothing if training else 0.0
        total = F.cross_entropy(
            *pair, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
        )
        return total / (pair[1] != ignored).sum().clamp(min=1)

    def _deep_loss(self, outputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Each output counts half as much as the one before, against the targets on its grid."""
        rule: Rule = "decimate" if self.task.labelled else "mean"
        losses = [
            self.loss(output, resample(targets, tuple(output.shape[2:]), rule)) / 2**number
            for number, output in enumerate(outputs)
        ]
        return sum(losses[1:], losses[0]) / (2 - 2 ** (1 - len(outputs)))

    @property
    def raw_metrics(self) -> bool:
        """The user's metrics get what the loss gets. Ours get predictions and targets alike."""
        return self._theirs is not None

    def metrics(self) -> dict[str, Any]:
        return self._usual() if self._theirs is None else self._theirs

    def _usual(self) -> dict[str, Any]:
        if not self._aligned:
            return {}
        if self.corruption is not None:
            return fidelity_metrics(self.corruption)
        if not self.task.labelled:
            return {"mse": torchmetrics.MeanSquaredError(), "mae": torchmetrics.MeanAbsoluteError()}
        options: dict[str, Any] = {
            "task": "multiclass",
            "num_classes": self.task.classes,
            "ignore_index": self.task.ignore_index,
            "validate_args": False,
        }
        accuracy = {"accuracy": torchmetrics.Accuracy(average="micro", **options)}
        if self.task.kind == "classify":
            return accuracy
        return {"mean_iou": torchmetrics.JaccardIndex(average="macro", **options), **accuracy}


def _named(metrics: Any) -> dict[str, Callable[..., Any]]:
    if isinstance(metrics, Mapping | MetricCollection):
        named = {str(name): metric for name, metric in metrics.items()}
    else:
        listed = metrics if isinstance(metrics, tuple | list) else [metrics]
        named = {getattr(m, "__name__", type(m).__name__).strip("<>"): m for m in listed}
        if len(named) < len(listed):
            raise CoarsefineError("Two metrics have the same name. Pass a dict to name them.")
    if "loss" in named or not all(callable(metric) for metric in named.values()):
        raise CoarsefineError(
            "metrics must be callables of (outputs, targets), in a list or a dict, "
            "and none may be named 'loss'."
        )
    return named
