"""The loss and the metrics: the user's, or the usual ones for the task."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from coarsefine.data.tasks import Task
from coarsefine.engine.recipe import Recipe
from coarsefine.errors import CoarsefineError
from coarsefine.surgery.state import tensors


def main_output(output: Any) -> Tensor:
    """The prediction in a model's output: `logits`, `out`, or else the first tensor."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and output:
        key = next((key for key in ("logits", "out") if key in output), next(iter(output)))
        return main_output(output[key])
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    raise CoarsefineError(f"The model returned a {type(output).__name__}. It must return a tensor.")


def align(task: Task, output: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Predictions and targets in their usual shapes, or None if they do not correspond.

    Labels come with scores for at least two classes: a single logit is scored against zero.
    """
    scores = main_output(output)
    if not task.labelled:
        same = [n for n in scores.shape if n > 1] == [n for n in targets.shape if n > 1]
        return (scores.reshape(targets.shape), targets) if same else None
    if targets.ndim > 1 and targets.shape[1] == 1 and targets.ndim >= scores.ndim:
        targets = targets[:, 0]
    if scores.shape == targets.shape:
        scores = scores[:, None]
    if task.kind == "classify" and scores.ndim > 2:
        scores = scores.squeeze(tuple(range(2, scores.ndim)))
    if scores.ndim < 2 or (len(scores), *scores.shape[2:]) != targets.shape:
        return None
    return two_or_more_classes(scores), targets.long()


def two_or_more_classes(scores: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


class Objective:
    def __init__(
        self, task: Task, recipe: Recipe, device: torch.device, aligned: bool, stand_in: int
    ) -> None:
        """`aligned` says whether `align` understands this model's output. `stand_in` is what the
        user's loss is shown in place of the ignored label."""
        self.task, self.device, self._stand_in = task, device, stand_in
        self._smoothing = recipe.label_smoothing
        self._loss = recipe.loss
        self.own_loss = recipe.loss is not None
        if isinstance(self._loss, nn.Module) and any(
            tensor.device != device for tensor in tensors(self._loss).values()
        ):
            self._loss = copy.deepcopy(self._loss).to(device)
        self._theirs = None if recipe.metrics is None else _named(recipe.metrics)
        self._aligned = aligned and not (task.labelled and task.classes is None)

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

    def tally(self) -> "Tally":
        raw = self._theirs is not None
        return Tally(self, self._usual() if self._theirs is None else self._theirs, raw)

    def _usual(self) -> dict[str, Any]:
        if not self._aligned:
            return {}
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


class Tally:
    """The metrics and the loss over one pass. The first metric is the run's headline."""

    def __init__(self, objective: Objective, metrics: dict[str, Any], raw: bool) -> None:
        """`raw` metrics get what the loss gets. Others get flat predictions and targets."""
        self._objective, self._raw = objective, raw
        self._metrics = {
            name: metric.clone().to(objective.device) if isinstance(metric, Metric) else metric
            for name, metric in metrics.items()
        }
        for metric in self._metrics.values():
            if isinstance(metric, Metric):
                metric.reset()
        self._sums: dict[str, Any] = dict.fromkeys([*metrics, "loss"], 0.0)
        self._samples = 0
        self._weight: Any = 0

    def add(self, output: Any, targets: Tensor) -> None:
        task = self._objective.task
        # A mean over labelled cells is weighted by their number, or it would vary with the batch.
        weight = (targets != task.ignore_index).sum() if task.labelled else len(targets)
        loss = self._objective.loss(output, targets, training=False)
        self._sums["loss"] += loss * weight
        self._weight += weight
        self._samples += len(targets)
        given = output, targets
        if self._metrics and not self._raw:
            if task.classes == 2 and self._objective.own_loss:
                output = _centred(main_output(output))
            scores, truth = align(task, output, targets) or given
            given = (scores.argmax(1) if task.labelled else scores).flatten(), truth.flatten()
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric):
                metric.update(*given)
            else:
                self._sums[name] += float(metric(*given)) * len(targets)

    def result(self) -> dict[str, float]:
        values = {
            name: float(metric.compute())
            if isinstance(metric, Metric)
            else self._sums[name] / self._samples
            for name, metric in self._metrics.items()
        }
        loss = {"loss": float(self._sums["loss"]) / max(1, int(self._weight))}
        # Under the user's loss the outputs may be logits, and their error would mislead.
        leads = self._objective.own_loss and not self._raw and not self._objective.task.labelled
        return loss | values if leads else values | loss


def _centred(scores: Tensor) -> Tensor:
    """Scores that all lie between 0 and 1 came through a sigmoid, and divide at one half."""
    return scores - 0.5 * ((scores >= 0) & (scores <= 1)).all()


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
