"""The metrics and the loss over one pass, added up across ranks."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from coarsefine.data.batch import Batch
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.class_scores import ClassScores, overall_scores
from coarsefine.tasks.dice import DiceScores
from coarsefine.tasks.metrics import MOST_CLASSES, Metrics, is_monai
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.outputs import align, decisions, probabilities


class MetricSums:
    def __init__(
        self, metrics: Metrics, objective: Objective, group: ProcessGroup, device: torch.device
    ) -> None:
        self._metrics, self._objective, self._group = metrics, objective, group
        self._running = {name: _fresh(one, group, device) for name, one in metrics.by_name.items()}
        self._sums: dict[str, Any] = dict.fromkeys([*self._running, "loss"], 0.0)
        self._errors = torch.zeros(2, len(metrics.columns), device=device)
        """Each column's sum of squared errors, and its number of known targets."""
        self._samples = 0
        self._weight: Any = 0
        task, classes = objective.task, len(metrics.class_names)
        self._classes = ClassScores(task, classes, device) if classes else None
        self.dice = DiceScores(task, classes) if classes and task.spatial else None
        self.by_class: dict[str, Any] | None = None
        """What `ClassScores` gives, once `result` has been called."""

    def add(self, output: Any, batch: Batch, continues: bool = False) -> None:
        """Add a batch, or a further piece of the very large sample that it `continues`."""
        task, weight = self._objective.task, self._objective.weight(batch)
        self._sums["loss"] += self._objective.loss(output, batch, training=False) * weight
        self._weight += weight
        self._samples += len(batch)
        pair = align(task, output, batch.targets) or (output, batch.targets)
        decided = pair
        if self._classes is not None:
            decided = decisions(task, *pair)
            self._classes.add(*decided)
        if self.dice is not None:
            self.dice.add(decided[0], decided[1], continues)
        if self._metrics.columns:
            shape = len(batch), len(self._metrics.columns), -1
            known = ~pair[1].isnan().reshape(shape)
            squares = (pair[0] - pair[1]).float().square().reshape(shape).masked_fill(~known, 0)
            self._errors += torch.stack([squares.sum((0, 2)), known.sum((0, 2))])
        for name, metric in self._running.items():
            if is_monai(metric):
                metric(*self._for_monai(metric, pair, decided))
                continue
            arguments = output, batch.given_targets
            if not self._metrics.are_users:
                arguments = pair
                if not self._objective.spec.is_restoration:
                    arguments = arguments[0].flatten(), arguments[1].flatten()
                if self._objective.spec.has_gaps:
                    known = ~arguments[1].isnan()
                    arguments = arguments[0][known], arguments[1][known]
            if isinstance(metric, Metric):
                metric.update(*arguments)
            else:
                self._sums[name] += float(metric(*arguments)) * len(batch)

    def result(self) -> dict[str, float]:
        """Return every value by name. All ranks of the group call it together."""
        own = [self._samples, self._weight, *self._sums.values()]
        numbers = torch.tensor(list(map(float, own)), dtype=torch.float64, device="cpu")
        samples, weight, *rest = self._group.all_reduce(numbers).tolist()
        sums = dict(zip(self._sums, rest, strict=True))
        values = {name: _value(one, sums[name] / samples) for name, one in self._running.items()}
        loss = {"loss": sums["loss"] / (weight or 1)}
        each = {}
        if columns := self._metrics.columns:
            squares, counts = self._group.all_reduce(self._errors.cpu().double())
            errors = (squares / counts).sqrt().tolist()
            each = {f"rmse[{name}]": error for name, error in zip(columns, errors, strict=True)}
        if self._classes is not None:
            self.by_class = self._classes.result(self._group)
            if not self._metrics.are_users:
                overall, each = self._class_metrics(self.by_class["f1"], each)
                values |= overall_scores(self._objective.task, self.by_class) | overall
        return (loss | values if self._loss_comes_first() else values | loss) | each

    def _class_metrics(
        self, f1: list[float], each: dict[str, float]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the mean Dice or F1 by its name, and `each` with those of single classes."""
        names = self._metrics.class_names
        overall, part, scores = "macro_f1", "f1", torch.tensor(f1, dtype=torch.float64)
        if self.dice is not None:
            overall, part, scores = "dice", "dice", self.dice.of_each_class(self._group)
            names = [names[label] for label in self.dice.foreground]
        if len(names) <= MOST_CLASSES:
            each = each | {f"{part}[{n}]": x for n, x in zip(names, scores.tolist(), strict=True)}
        return {overall: float(scores.nanmean())}, each

    def _loss_comes_first(self) -> bool:
        # Under the user's loss the outputs may be logits, and their error would mislead.
        spec = self._objective.spec
        are_errors = not (self._metrics.are_users or spec.task.labelled or spec.is_restoration)
        return are_errors and self._objective.own_loss

    def _for_monai(
        self, metric: Any, pair: tuple[Tensor, Tensor], decided: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return what MONAI's metrics take: a channel of ones and zeros for each class."""
        task = self._objective.task
        if self._classes is None:
            return pair
        predicted, truth = decided
        if task.labelled:
            counts = (truth != task.ignore_index)[:, None]
            predicted, truth = (
                F.one_hot(x.clamp(0, pair[0].shape[1] - 1), pair[0].shape[1]).movedim(-1, 1)
                * counts
                for x in decided
            )
        if "AUC" in type(metric).__name__ or "AveragePrecision" in type(metric).__name__:
            predicted = probabilities(task, pair[0])
        return predicted.float(), truth.float()


def _fresh(metric: Any, group: ProcessGroup, device: torch.device) -> Any:
    """Return a function as it is, and an empty copy of an object that adds up."""
    if is_monai(metric):
        metric = copy.deepcopy(metric)
        metric.reset()
    elif isinstance(metric, Metric):
        metric = metric.clone().to(device)
        metric.reset()
        for part in metric.modules():
            if isinstance(part, Metric):
                part.process_group = group.handle
                part.distributed_available_fn = lambda: group.size > 1
    return metric


def _value(metric: Any, mean: float) -> float:
    if isinstance(metric, Metric):
        return float(metric.compute())
    if not is_monai(metric):
        return mean
    found = metric.aggregate()
    while isinstance(found, list | tuple):  # Counts of defined values may follow it.
        found = found[0]
    return float(torch.as_tensor(found).float().nanmean())
