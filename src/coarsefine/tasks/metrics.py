"""The metrics: the user's, or the usual ones for the task, and their sums over a pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import MulticlassStatScores

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.dice import DiceScores
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.outputs import align, main_output
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.metrics import fidelity_metrics
from coarsefine.tasks.task import Task

MOST_COLUMNS = 64


@dataclass(frozen=True)
class Metrics:
    """What an evaluation reports beside the loss. The first metric is the run's headline."""

    by_name: dict[str, Callable[..., Any]]
    are_users: bool = False
    """The user's metrics get what the loss gets. Ours get predictions and targets of one shape."""
    columns: Sequence[object] = ()
    """The names of a vector's entries, if each is to have its own error."""
    class_names: Sequence[object] = ()
    """Of a label map, which then gets Dice scores."""


class BalancedAccuracy(MulticlassStatScores):
    """The mean recall of the classes that the targets have.

    torchmetrics' macro accuracy also counts, as zero, a class that is only predicted.
    """

    higher_is_better = True

    def compute(self) -> Tensor:
        hits = torch.as_tensor(self.tp)
        return (hits / (hits + torch.as_tensor(self.fn))).nanmean()


def users_metrics(given: Any) -> Metrics:
    """Return the option `metrics`, checked and named."""
    if isinstance(given, Mapping | MetricCollection):
        named = {str(name): metric for name, metric in given.items()}
    else:
        listed = given if isinstance(given, tuple | list) else [given]
        named = {getattr(m, "__name__", type(m).__name__).strip("<>"): m for m in listed}
        if len(named) < len(listed):
            raise CoarsefineError("Two metrics have the same name. Pass a dict to name them.")
    if "loss" in named or not all(callable(metric) for metric in named.values()):
        raise CoarsefineError(
            "metrics must be callables of (outputs, targets), in a list or a dict, "
            "and none may be named 'loss'."
        )
    return Metrics(named, are_users=True)


def default_metrics(
    task: Task, corruption: Corruption | None, target_size: int, names: Sequence[str] | None
) -> Metrics:
    """Return a task's usual metrics. One target has `target_size` values, perhaps with `names`.

    For a label map those are its classes'.
    """
    if corruption is not None:
        return Metrics(fidelity_metrics(corruption))
    if not task.labelled:
        errors: dict[str, Any] = {
            "mse": torchmetrics.MeanSquaredError(),
            "mae": torchmetrics.MeanAbsoluteError(),
        }
        if task.kind == "regress" and 1 < target_size <= MOST_COLUMNS:
            return Metrics(errors, columns=names or range(target_size))
        return Metrics(errors)
    if task.classes is None:
        return Metrics({})
    options: dict[str, Any] = {
        "task": "multiclass",
        "num_classes": task.classes,
        "ignore_index": task.ignore_index,
        "validate_args": False,
    }
    named: dict[str, Any] = {}
    if task.kind == "segment":
        named["mean_iou"] = torchmetrics.JaccardIndex(average="macro", **options)
    named["accuracy"] = torchmetrics.Accuracy(average="micro", **options)
    if task.kind == "classify":
        named["balanced_accuracy"] = BalancedAccuracy(
            task.classes, ignore_index=task.ignore_index, validate_args=False
        )
        return Metrics(named)
    return Metrics(named, class_names=names or range(task.classes))


class MetricSums:
    """The metrics and the loss over one pass, added up across ranks."""

    def __init__(
        self, metrics: Metrics, objective: Objective, group: ProcessGroup, device: torch.device
    ) -> None:
        self._metrics, self._objective, self._group = metrics, objective, group
        self._running = {
            name: _fresh(metric, group, device) if isinstance(metric, Metric) else metric
            for name, metric in metrics.by_name.items()
        }
        self._sums: dict[str, Any] = dict.fromkeys([*self._running, "loss"], 0.0)
        self._squares = torch.zeros(len(metrics.columns), device=device)
        self._samples = 0
        self._weight: Any = 0
        self.dice: DiceScores | None = None
        if metrics.class_names:
            self.dice = DiceScores(len(metrics.class_names), objective.task.ignore_index)

    def add(self, output: Any, batch: Batch, continues: bool = False) -> None:
        """Add a batch, or a further piece of the very large sample that it `continues`."""
        weight = self._objective.weight(batch)
        self._sums["loss"] += self._objective.loss(output, batch, training=False) * weight
        self._weight += weight
        self._samples += len(batch)
        arguments = output, batch.targets
        if self._running and not self._metrics.are_users:
            arguments = self._predictions(*arguments)
        if self.dice is not None:
            predicted, labels = (x.view(len(batch), -1) for x in arguments)
            self.dice.add(predicted, labels, continues)
        if self._metrics.columns:
            errors = (arguments[0] - arguments[1]).float().view(len(batch), -1)
            self._squares += errors.square().sum(0)
        for name, metric in self._running.items():
            if isinstance(metric, Metric):
                metric.update(*arguments)
            else:
                self._sums[name] += float(metric(*arguments)) * len(batch)

    def result(self) -> dict[str, float]:
        """Return every value by name. All ranks of the group call it together."""
        own = [self._samples, self._weight, *self._sums.values(), *self._squares.tolist()]
        numbers = torch.tensor(list(map(float, own)), dtype=torch.float64, device="cpu")
        samples, weight, *rest = self._group.all_reduce(numbers).tolist()
        sums = dict(zip(self._sums, rest, strict=False))
        values = {
            name: float(metric.compute()) if isinstance(metric, Metric) else sums[name] / samples
            for name, metric in self._running.items()
        }
        loss = {"loss": sums["loss"] / max(1, weight)}
        each = {
            f"rmse[{column}]": math.sqrt(total / samples)
            for column, total in zip(self._metrics.columns, rest[len(sums) :], strict=True)
        }
        if self.dice is not None:
            scores, names = self.dice.of_each_class(self._group), self._metrics.class_names
            values["dice"] = float(scores.nanmean())
            if len(scores) <= MOST_COLUMNS:
                labels = self.dice.foreground
                each = {
                    f"dice[{names[n]}]": x for n, x in zip(labels, scores.tolist(), strict=True)
                }
        return (loss | values if self._loss_comes_first() else values | loss) | each

    def _loss_comes_first(self) -> bool:
        # Under the user's loss the outputs may be logits, and their error would mislead.
        spec = self._objective.spec
        are_errors = not (self._metrics.are_users or spec.task.labelled or spec.is_restoration)
        return are_errors and self._objective.own_loss

    def _predictions(self, output: Any, targets: Tensor) -> tuple[Any, Tensor]:
        """Return what the default metrics take: classes or values, and targets of that shape."""
        task = self._objective.task
        if task.classes == 2 and self._objective.own_loss:
            output = _centred(main_output(output))
        scores, truth = align(task, output, targets) or (output, targets)
        predicted = scores.argmax(1) if task.labelled else scores
        if self._objective.spec.is_restoration:
            return predicted, truth
        return predicted.flatten(), truth.flatten()


def _fresh(metric: Metric, group: ProcessGroup, device: torch.device) -> Metric:
    """Return an empty copy of a torchmetrics object, which adds up over `group`."""
    metric = metric.clone().to(device)
    metric.reset()
    for part in metric.modules():
        if isinstance(part, Metric):
            part.process_group = group.handle
            part.distributed_available_fn = lambda: group.size > 1
    return metric


def _centred(scores: Tensor) -> Tensor:
    """Return scores that divide at zero. Those that all lie in [0, 1] came through a sigmoid."""
    return torch.where(((scores >= 0) & (scores <= 1)).all(), scores - 0.5, scores)
