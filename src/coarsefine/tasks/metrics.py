"""The metrics and the loss over one pass, added up across ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.outputs import align, main_output


class Tally:
    """The first metric is the run's headline."""

    def __init__(self, objective: Objective, group: ProcessGroup) -> None:
        self._objective, self._group = objective, group
        self._metrics = {
            name: metric.clone().to(objective.device) if isinstance(metric, Metric) else metric
            for name, metric in objective.metrics().items()
        }
        for metric in self._metrics.values():
            if isinstance(metric, Metric):
                metric.reset()
                for part in (part for part in metric.modules() if isinstance(part, Metric)):
                    part.process_group = group.handle
                    part.distributed_available_fn = lambda: group.size > 1
        self._sums: dict[str, Any] = dict.fromkeys([*self._metrics, "loss"], 0.0)
        self._squares = torch.zeros(len(objective.columns), device=objective.device)
        self._samples = 0
        self._weight: Any = 0

    def add(self, output: Any, targets: Tensor) -> None:
        objective, task = self._objective, self._objective.task
        weight = objective.weight(targets)
        self._sums["loss"] += objective.loss(output, targets, training=False) * weight
        self._weight += weight
        self._samples += len(targets)
        given = output, targets
        if self._metrics and not objective.raw_metrics:
            if task.classes == 2 and objective.own_loss:
                output = _centred(main_output(output))
            scores, truth = align(task, output, targets) or given
            given = scores.argmax(1) if task.labelled else scores, truth
            if objective.corruption is None:
                given = given[0].flatten(), truth.flatten()
            if objective.columns:
                self._squares += (scores - truth).float().flatten(1).square().sum(0)
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric):
                metric.update(*given)
            else:
                self._sums[name] += float(metric(*given)) * len(targets)

    def result(self) -> dict[str, float]:
        objective = self._objective
        ours = [self._samples, self._weight, *self._sums.values(), *self._squares.tolist()]
        numbers = torch.tensor(list(map(float, ours)), dtype=torch.float64, device="cpu")
        samples, weight, *rest = self._group.all_reduce(numbers).tolist()
        sums = dict(zip(self._sums, rest, strict=False))
        values = {
            name: float(metric.compute()) if isinstance(metric, Metric) else sums[name] / samples
            for name, metric in self._metrics.items()
        }
        loss = {"loss": sums["loss"] / max(1, weight)}
        each = {
            f"rmse[{column}]": math.sqrt(total / samples)
            for column, total in zip(objective.columns, rest[len(sums) :], strict=True)
        }
        # Under the user's loss the outputs may be logits, and their error would mislead.
        leads = objective.own_loss and not objective.raw_metrics and not objective.task.labelled
        leads = leads and objective.corruption is None
        return (loss | values if leads else values | loss) | each


def _centred(scores: Tensor) -> Tensor:
    """Scores that all lie between 0 and 1 came through a sigmoid, and divide at one half."""
    return scores - 0.5 * ((scores >= 0) & (scores <= 1)).all()
