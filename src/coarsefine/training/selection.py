"""The options `keep` and `patience`: which evaluation was the best, and how long ago."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from coarsefine.config.training import TrainConfig
from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.surgery.state import State
from coarsefine.surgery.state_dicts import copy_of_state
from coarsefine.tasks.goal import direction


@dataclass(frozen=True)
class Criterion:
    metric: str
    higher_is_better: bool

    @classmethod
    def of(
        cls, config: TrainConfig, names: list[str], metrics: Mapping[str, Any], has_val: bool
    ) -> "Criterion | None":
        """Return what `keep` and `patience` go by, or None if neither is set."""
        if config.keep != "best" and config.patience is None:
            if config.metric is not None:
                raise CoarsefineError("metric is for keep='best' and patience. Set one of them.")
            return None
        if not has_val:
            raise CoarsefineError("keep='best' and patience need val, to judge on held-out data.")
        if config.evaluations == 1:
            raise CoarsefineError("keep='best' and patience need more than one of evaluations.")
        name = config.metric or names[0]
        check_choice("metric", name, names)
        return cls(name, direction(name, metrics))

    def merit(self, metrics: Mapping[str, float]) -> float:
        """Return the metric, signed so that more is better."""
        value = metrics[self.metric]
        if math.isnan(value):
            return -math.inf
        return value if self.higher_is_better else -value


@dataclass
class Selection:
    """The field names are stored in checkpoints."""

    best_merit: float = -math.inf
    best_step: int | None = None
    best_weights: State = field(default_factory=dict)
    """The model as it was evaluated: at full resolution, averaged and calibrated."""
    best_outside: list[Tensor] = field(default_factory=list)
    """Likewise the tensors of the loss or the step."""
    final_merit: float = -math.inf
    """The best at the plan's last level."""
    stale: int = 0
    """The evaluations at that level since then."""

    def offer(self, merit: float, step: int, model: nn.Module, outside: list[Tensor]) -> None:
        if merit > self.best_merit:
            self.best_merit, self.best_step, self.best_weights = merit, step, copy_of_state(model)
            self.best_outside = [tensor.detach().to("cpu", copy=True) for tensor in outside]

    def count_final(self, merit: float) -> None:
        self.stale = 0 if merit > self.final_merit else self.stale + 1
        self.final_merit = max(merit, self.final_merit)
