"""The metrics: the user's, or the usual ones for the task."""

import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.runtime.distributed import ProcessGroup, world

MOST_CHANNELS = 256
"""Up to this many channels each have a metric."""


@dataclass(frozen=True)
class Metrics:
    """What an evaluation reports beside the loss. The first metric is the run's headline."""

    by_name: dict[str, Any]
    are_user_supplied: bool = False
    """The user's metrics get what the loss gets. Ours get predictions and targets of one shape."""
    are_errors: bool = False
    """Whether they are errors of single values, and so take the known cells as flat vectors."""
    columns: Sequence[object] = ()
    """The names of a vector's entries or a field's channels, if each is to have its own error."""
    class_names: Sequence[object] = ()
    """Where there are classes, each of which then gets its F1, or in a map its Dice."""


class RunningMetric(ABC):
    """A built-in metric that is no mean over samples. Each pass takes a copy of an empty one."""

    @abstractmethod
    def update(self, predictions: Any, truth: Any) -> None:
        """Add a batch."""

    @abstractmethod
    def compute(self, group: ProcessGroup) -> dict[str, float]:
        """Return its values by name. All ranks call it together."""


class MeanError(RunningMetric):
    """The mean of a power of the absolute error, over all values."""

    def __init__(self, name: str, power: int) -> None:
        self._name, self._power, self._count = name, power, 0
        self._total: Any = 0.0

    def update(self, predictions: Tensor, truth: Tensor) -> None:
        self._total += (predictions - truth).abs().pow(self._power).sum()
        self._count += truth.numel()

    def compute(self, group: ProcessGroup) -> dict[str, float]:
        totals, counts = zip(*group.all_gather((float(self._total), self._count)), strict=True)
        return {self._name: sum(totals) / sum(counts) if any(counts) else math.nan}


def user_metrics(given: Any) -> Metrics:
    """Return the option `metrics`, checked and named."""
    if isinstance(given, Mapping) or is_torchmetrics(given, "MetricCollection"):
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
    if any(map(is_monai, named.values())) and world().size > 1:
        raise CoarsefineError(
            "MONAI's metrics add up over ranks in their own way, which would hang here. With "
            "several ranks use the default metrics, which have dice, or those of torchmetrics."
        )
    return Metrics(named, are_user_supplied=True)


def is_torchmetrics(metric: object, kind: str = "Metric") -> bool:
    """torchmetrics takes seconds to import, and whoever has one of its objects has done that."""
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(metric, getattr(package, kind))


def takes_model(metric: object) -> bool:
    """Return whether a metric is a function of `(model, batch)`, as a step is."""
    return inspect.isroutine(metric) and [*inspect.signature(metric).parameters][:1] == ["model"]


def is_monai(metric: object) -> bool:
    """Return whether a metric adds up as MONAI's do."""
    return hasattr(metric, "aggregate") and hasattr(metric, "reset")


def error_metrics(columns: Sequence[object]) -> Metrics:
    """Return the mean squared and absolute errors, and the RMSE of each of several `columns`."""
    errors = {"mse": MeanError("mse", power=2), "mae": MeanError("mae", power=1)}
    columns = columns if 1 < len(columns) <= MOST_CHANNELS else ()
    return Metrics(errors, are_errors=True, columns=columns)
