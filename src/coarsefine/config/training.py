"""Everything about a run apart from its model, data, method and budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from coarsefine.config.tuning import Tuning
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, check_integer, check_positive
from coarsefine.runtime import distributed
from coarsefine.tasks.goal import check_form
from coarsefine.tasks.restoration.corruption import Corruption


@dataclass(frozen=True)
class Recipe:
    """`fit` documents these fields. The last four are set by the command alone."""

    loss: Callable[..., Tensor] | None = None
    metrics: Any = None
    batch_size: int | None = None
    accumulate: int = 1
    lr: float | None = None
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    scheduler: Callable[..., Any] | None = None
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    task: str | None = None
    ignore_index: int | None = None
    seed: int = 0
    device: str | torch.device | None = None
    tuning: Tuning = field(default_factory=Tuning)
    evaluations: int | None = None
    stop_at: float | Mapping[str, float] | None = None
    checkpoint_seconds: float = 30.0
    corruption: Corruption | None = None
    """What a restoration task settles on. `task` is then "field"."""
    standardiser: Standardiser | None = None
    label_smoothing: float = 0.0
    weight_decay: float = 0.05
    target_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        floors = {"batch_size": 1, "evaluations": 1, "seed": 0, "ignore_index": -(2**31)}
        for name, least in floors.items():
            if (value := getattr(self, name)) is not None or name == "seed":
                check_integer(name, value, least)
                object.__setattr__(self, name, int(value))
        check_integer("accumulate", self.accumulate)
        object.__setattr__(self, "accumulate", int(self.accumulate))
        if self.stop_at is not None:
            check_form(self.stop_at)
        if self.lr is not None:
            check_positive("lr", self.lr)
            object.__setattr__(self, "lr", float(self.lr))
        for name in ("checkpoint_seconds", "weight_decay"):
            if getattr(self, name) != 0:
                check_positive(name, getattr(self, name))
        if not 0 <= self.label_smoothing < 1:
            raise CoarsefineError(f"label_smoothing must be in [0, 1); got {self.label_smoothing}.")
        examples = {
            "loss": "torch.nn.functional.cross_entropy",
            "optimizer": "lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
            "scheduler": "lambda optimizer, steps: CosineAnnealingLR(optimizer, steps)",
            "augment": "coarsefine.Augment()",
        }
        for name, example in examples.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                raise CoarsefineError(
                    f"{name} must be a callable, such as {example}; got a {type(value).__name__}."
                )
        for name in ("loss", "augment"):
            if isinstance(value := getattr(self, name), type):
                raise CoarsefineError(f"{name} is a class. Pass an instance: {value.__name__}().")
        if not isinstance(self.tuning, Tuning):
            raise CoarsefineError(f"tuning must be a coarsefine.Tuning; got {self.tuning!r}.")

    def store(self) -> Store | None:
        return open_store(self.tuning) if self.tuning.cache else None


def process_group(tuning: Tuning) -> distributed.ProcessGroup:
    return distributed.world() if tuning.data_parallel else distributed.SINGLE_PROCESS


def open_store(tuning: Tuning) -> Store:
    return Store(tuning.cache_gb, tuning.cache_dir, distributed.machine(process_group(tuning)))
