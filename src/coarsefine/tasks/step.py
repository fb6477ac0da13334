"""A training step of the user's own, and the tasks that it can stand for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError
from coarsefine.surgery.modes import modes_preserved
from coarsefine.tasks.base import Pair, Task


@dataclass(frozen=True)
class StepTask(Task):
    """Only the step knows what the targets mean. The model gives a vector for each sample."""

    kind: str = "step"

    @property
    def name(self) -> str:
        return "step"

    def align(self, output: Any, batch: Batch) -> Pair | None:
        return None


@dataclass(frozen=True)
class MapStepTask(StepTask):
    """The model gives maps, as in diffusion and rollouts."""

    kind: str = "step on maps"

    @property
    def is_dense(self) -> bool:
        return True


@dataclass(frozen=True)
class DetectionTask(MapStepTask):
    """The samples have boxes."""

    kind: str = "step with boxes"


@dataclass(frozen=True)
class Step:
    """Calls `function(model, batch)`. It gives a dict of "loss" and the other numbers to log."""

    function: Callable[[nn.Module, Any], Any]
    needs_train_mode: bool = False
    """Whether the model gives losses only in train mode, as torchvision's detectors do."""
    needs_autograd: bool = False
    """Whether it takes derivatives itself, as for a gradient penalty."""

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        has_gradient = torch.is_grad_enabled()
        with ExitStack() as stack:
            if self.needs_train_mode and not model.training:
                stack.enter_context(_containers_in_train_mode(model))
            if self.needs_autograd:
                stack.enter_context(torch.enable_grad())
            values = _as_values(self.function(model, batch.given), batch.inputs.device)
        return {k: x if k == "loss" and has_gradient else x.detach() for k, x in values.items()}


@contextmanager
def _containers_in_train_mode(model: nn.Module) -> Iterator[None]:
    """Set the flag of the modules that have children. Batch norm and dropout keep theirs."""
    with modes_preserved(model):
        for module in model.modules():
            module.training |= next(module.children(), None) is not None
        yield


def _as_values(returned: Any, device: torch.device) -> dict[str, Tensor]:
    values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(values.get("loss"), Tensor):
        found = f"the keys {list(values)}" if "loss" not in values else repr(values["loss"])[:60]
        raise CoarsefineError(
            f"step must return the loss as a tensor, or a dict that has it under 'loss'; got "
            f"{found}. For several terms, return {{'loss': sum(terms.values()), **terms}}."
        )
    for name, value in values.items():
        if isinstance(value, Real):
            values[name] = torch.full((), float(value), device=device)
        elif not isinstance(value, Tensor) or value.numel() != 1:
            raise CoarsefineError(
                f"step must return single numbers, and its {name!r} is none. Take the mean."
            )
    return {
        str(name): x.reshape(()).to(torch.promote_types(x.dtype, torch.float32))
        for name, x in values.items()
    }
