"""The metrics and the loss over one pass, added up across ranks."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.base import Pair
from coarsefine.tasks.categorical import CategoricalTask
from coarsefine.tasks.class_scores import ClassScores
from coarsefine.tasks.metrics import Metrics, RunningMetric, is_monai, is_torchmetrics, takes_model
from coarsefine.tasks.objective import Objective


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
        self._logged: dict[str, tuple[float, int]] = {}
        """The sum and the count of each further number that a step returns."""
        self._weight: Any = 0
        self.classes: ClassScores | None = None
        if metrics.class_names and isinstance(objective.task, CategoricalTask):
            self.classes = ClassScores(objective.task, metrics.class_names, device)
        self.by_class: dict[str, Any] | None = None
        """What `ClassScores` gives, once `result` has been called."""

    def add(self, output: Any, batch: Batch, continues: bool = False) -> None:
        """Add a batch, or a further piece of the very large sample that it `continues`."""
        task, weight = self._objective.task, self._objective.weight(batch)
        self._add_loss(output, batch, weight)
        decided = pair = task.align(output, batch) or (output, batch.targets)
        if self.classes is not None:
            decided = task.decisions(pair)
            self.classes.add(*decided, continues)
        if self._metrics.columns:
            shape = len(batch), len(self._metrics.columns), -1
            known = ~pair[1].isnan().reshape(shape)
            squares = (pair[0] - pair[1]).float().square().reshape(shape).masked_fill(~known, 0)
            self._errors += torch.stack([squares.sum((0, 2)), known.sum((0, 2))])
        for name, metric in self._running.items():
            if is_monai(metric):
                metric(*self._for_monai(metric, pair, decided))
                continue
            arguments = (output, batch.given_targets) if self._metrics.are_user_supplied else pair
            if self._metrics.are_errors:
                arguments = pair[0].flatten(), pair[1].flatten()
                if self._objective.spec.has_gaps:
                    known = ~arguments[1].isnan()
                    arguments = arguments[0][known], arguments[1][known]
            self._update(name, arguments, len(batch))

    def add_step(self, output: Any, batch: Batch, model: nn.Module) -> None:
        """Add what a user's step has returned, and run the model for the metrics that need it."""
        self._add_loss(output, batch, len(batch))
        for name, value in self._objective.logged(output).items():
            total, count = self._logged.get(name, (0.0, 0))
            self._logged[name] = total + float(value) * len(batch), count + len(batch)
        predictions = cache(lambda: batch.call(model))
        for name, metric in self._running.items():
            if takes_model(metric):
                self._update(name, (model, batch.given), len(batch))
            else:
                truth = batch.given_targets if self._metrics.are_user_supplied else batch
                self._update(name, (predictions(), truth), len(batch))

    def _add_loss(self, output: Any, batch: Batch, weight: Tensor | int) -> None:
        self._sums["loss"] += self._objective.loss(output, batch, training=False) * weight
        self._weight += weight
        self._samples += len(batch)

    def _update(self, name: str, arguments: tuple[Any, Any], samples: int) -> None:
        metric = self._running[name]
        if isinstance(metric, RunningMetric) or is_torchmetrics(metric):
            metric.update(*arguments)
        elif is_monai(metric):
            metric(*arguments)
        else:
            self._sums[name] += float(metric(*arguments)) * samples

    def result(self) -> dict[str, float]:
        """Return every value by name. All ranks of the group call it together."""
        local = [self._samples, self._weight, *self._sums.values()]
        numbers = torch.tensor(list(map(float, local)), dtype=torch.float64, device="cpu")
        samples, weight, *rest = self._group.all_reduce(numbers).tolist()
        sums = dict(zip(self._sums, rest, strict=True))
        values: dict[str, float] = {}
        for name, metric in self._running.items():
            if isinstance(metric, RunningMetric):
                values |= metric.compute(self._group)
            else:
                values |= _values(name, metric, sums[name] / samples)
        loss = {"loss": sums["loss"] / (weight or 1)}
        each = {}
        if self._objective.step is not None:
            logged = pooled_means(self._group.all_gather(self._logged))
            each = {name: value for name, value in logged.items() if name not in values}
        if columns := self._metrics.columns:
            squares, counts = self._group.all_reduce(self._errors.cpu().double())
            errors = (squares / counts).sqrt().tolist()
            each = {f"rmse[{name}]": error for name, error in zip(columns, errors, strict=True)}
        if self.classes is not None:
            self.by_class = self.classes.by_class(self._group)
            if not self._metrics.are_user_supplied:
                overall, of_classes = self.classes.metrics(self.by_class, self._group)
                values, each = values | overall, each | of_classes
        # Under a user-supplied loss the outputs may be logits, and their error would mislead.
        if self._metrics.are_errors and self._objective.users_loss is not None:
            return loss | values | each
        return values | loss | each

    def _for_monai(self, metric: Any, pair: Pair, decided: Pair) -> Pair:
        """Return what MONAI's metrics take: a channel of ones and zeros for each class."""
        if self.classes is None:
            return pair
        predicted, truth = self.classes.task.indicators(decided, pair[0].shape[1])
        if "AUC" in type(metric).__name__ or "AveragePrecision" in type(metric).__name__:
            predicted = self.classes.task.class_probabilities(pair[0])
        return predicted.float(), truth.float()


def _fresh(metric: Any, group: ProcessGroup, device: torch.device) -> Any:
    """Return a function as it is, and an empty copy of an object that adds up."""
    if isinstance(metric, RunningMetric):
        metric = copy.deepcopy(metric)
    elif is_monai(metric):
        metric = copy.deepcopy(metric)
        metric.reset()
    elif is_torchmetrics(metric):
        metric = metric.clone().to(device)
        metric.reset()
        for part in metric.modules():
            if is_torchmetrics(part):
                part.process_group = group.handle
                part.distributed_available_fn = lambda: group.size > 1
    return metric


def pooled_means(of_ranks: Sequence[Mapping[str, tuple[float, int]]]) -> dict[str, float]:
    """Return the mean of each name, from each rank's sums and counts."""
    names = dict.fromkeys(name for rank in of_ranks for name in rank)
    found = {name: [rank[name] for rank in of_ranks if name in rank] for name in names}
    return {
        name: sum(x for x, _ in parts) / sum(n for _, n in parts) for name, parts in found.items()
    }


def _values(name: str, metric: Any, mean: float) -> dict[str, float]:
    """Return a metric's value by its name, or all single numbers of one that gives a dict."""
    if is_torchmetrics(metric):
        if not isinstance(computed := metric.compute(), Mapping):
            return {name: float(computed)}
        is_single = (key for key, x in computed.items() if torch.as_tensor(x).ndim == 0)
        return {key: float(computed[key]) for key in is_single}
    if not is_monai(metric):
        return {name: mean}
    found = metric.aggregate()
    while isinstance(found, list | tuple):  # Counts of defined values may follow it.
        found = found[0]
    return {name: float(torch.as_tensor(found).float().nanmean())}
