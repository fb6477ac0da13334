"""`stop_at`: the validation quality at which a run ends, and which way a metric improves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coarsefine.errors import CoarsefineError, check_choice

LOWER_IS_BETTER = {"loss", "error", "mse", "rmse", "mae"}
HIGHER_IS_BETTER = {
    *("accuracy", "acc", "iou", "miou", "dice", "f1", "psnr", "ssim", "auroc", "r2", "map", "mar"),
}


def more_is_better(metric: str) -> bool | None:
    """Return whether more is better, going by the metric's name. None if that does not tell."""
    spaced = re.sub("([a-z])([A-Z][a-z])", r"\1 \2", metric.partition("[")[0])
    words = set(re.findall("[a-z]+[12]?", spaced.lower()))
    lower, higher = bool(words & LOWER_IS_BETTER), bool(words & HIGHER_IS_BETTER)
    return None if lower == higher else higher


def direction(name: str, metrics: Mapping[str, Any]) -> bool:
    """Return whether more is better. `metrics` are the objects behind some names."""
    higher = getattr(metrics.get(name), "higher_is_better", None)
    if higher is None:
        higher = more_is_better(name)
    if higher is None:
        raise CoarsefineError(
            f"Is more of {name!r} better? Put a word such as 'accuracy' or 'error' in its name, or "
            "set its attribute higher_is_better."
        )
    return bool(higher)


@dataclass(frozen=True)
class Goal:
    """The validation metrics at which a run ends."""

    bounds: dict[str, tuple[float, bool]]
    """For each metric the value to reach, and whether more is better."""

    @classmethod
    def of(cls, stop_at: Any, names: list[str], metrics: Mapping[str, Any]) -> "Goal":
        """Return the goal that `stop_at` sets.

        `names` are all the metrics that an evaluation reports, and `metrics` the objects behind
        some.
        """
        wanted = stop_at if isinstance(stop_at, Mapping) else {names[0]: stop_at}
        bounds = {}
        for name, value in wanted.items():
            check_choice("A metric of stop_at", name, names)
            bounds[name] = float(value), direction(name, metrics)
        return cls(bounds)

    def is_met(self, metrics: Mapping[str, float]) -> bool:
        return all(
            metrics[name] >= value if higher else metrics[name] <= value
            for name, (value, higher) in self.bounds.items()
        )
