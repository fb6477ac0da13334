"""The optimizer step. Every executor changes the weights through this class alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from coarsefine.runtime.torch_compat import forget_parameter_count


class Updater:
    """An optimizer, with the gradient scaling that float16 needs."""

    def __init__(self, optimizer: Optimizer, float16: bool) -> None:
        self.optimizer = optimizer
        self.peak_lr = max(float(group["lr"]) for group in optimizer.param_groups)
        self._scaler = torch.amp.GradScaler("cuda", enabled=float16)

    def backward(self, loss: Tensor, only: Sequence[Tensor] | None = None) -> None:
        """Add the gradient of `loss` to the parameters, or `only` to some."""
        self._scaler.scale(loss).backward(inputs=only)

    def step(self, compute_gradient: Callable[[], Tensor]) -> Tensor:
        """Call `compute_gradient`, update the weights, and return the loss that it gave."""
        if isinstance(self.optimizer, LBFGS):
            return self.optimizer.step(compute_gradient)
        loss = compute_gradient()
        # Looking costs nothing on the CPU, and spares the weights a step that would ruin them.
        if not loss.is_cpu or loss.isfinite():
            self.apply_gradients()
        return loss

    def apply_gradients(self) -> None:
        """Update the weights from the gradients that the parameters hold."""
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def before_resize(self) -> None:
        """Forget LBFGS's history. It is of another loss, flattened over weights of other sizes."""
        if isinstance(self.optimizer, LBFGS):
            self.optimizer.state.clear()
            forget_parameter_count(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if isinstance(self.optimizer, LBFGS):
            forget_parameter_count(self.optimizer)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether an optimizer computes the whole gradient itself, several times a step."""
    return isinstance(optimizer, LBFGS)
