"""The optimizer step. Every executor changes the weights through this class alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from coarsefine.config.training import Recipe
from coarsefine.errors import CoarsefineError
from coarsefine.optim.average import restart_average, update_average
from coarsefine.optim.muon import Muon
from coarsefine.runtime.serialization import filled
from coarsefine.runtime.torch_compat import forget_parameter_count, has_step_hooks


class Updater:
    """An optimizer, with gradient clipping, weight averaging and the scaling that float16 needs."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, float16: bool) -> None:
        if needs_closure(optimizer) and recipe.clip is not None:
            raise CoarsefineError("LBFGS needs the true gradient. Leave clip out.")
        self.optimizer, self._clip, self._averages = optimizer, recipe.clip, recipe.average
        self.graphed: Callable[[], None] | None = None
        """What is called in place of `eager_update`."""
        self.peak_lr = max(float(group["lr"]) for group in optimizer.param_groups)
        self.scales_loss = float16
        self._scaler = torch.amp.GradScaler("cuda", enabled=float16)

    def backward(self, loss: Tensor, only: Sequence[Tensor] | None = None) -> None:
        """Add the gradient of `loss` to the parameters, or `only` to some."""
        self._scaler.scale(loss).backward(inputs=only)

    def step(self, compute_gradient: Callable[[], Tensor]) -> Tensor:
        """Call `compute_gradient`, update the weights, and return the loss that it gave."""
        if isinstance(self.optimizer, LBFGS):
            loss: Tensor = self.optimizer.step(compute_gradient)
            self._average()
            return loss
        loss = compute_gradient()
        # Looking costs nothing on the CPU, and spares the weights a step that would ruin them.
        if not loss.is_cpu or loss.isfinite():
            self.apply_gradients()
        return loss

    def apply_gradients(self, parts: int = 1) -> None:
        """Update the weights from the gradients that the parameters hold.

        Each of a pipeline's `parts` knows only its own gradients, and gets an equal part of `clip`.
        """
        if self.graphed is None:
            self.eager_update(parts)
        else:
            self.graphed()
        self._average()

    def eager_update(self, parts: int = 1) -> None:
        """Clip the gradients and take the optimizer's step."""
        if self._clip is not None:
            self._scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            clip_grad_norm_(parameters, self._clip / math.sqrt(parts))
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def _average(self) -> None:
        if self._averages:
            update_average(self.optimizer)

    def before_resize(self) -> None:
        """Forget the average and LBFGS's history. They are of another loss, and other sizes."""
        restart_average(self.optimizer)
        if isinstance(self.optimizer, LBFGS):
            self.optimizer.state.clear()
            forget_parameter_count(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(filled(state["optimizer"], self.optimizer.state_dict()))
        if isinstance(self.optimizer, LBFGS):
            forget_parameter_count(self.optimizer)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def can_be_recorded(optimizer: Optimizer) -> bool:
    """Return whether a step is known to change only tensors, and to take its rate from one."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    is_known = type(optimizer) is Muon or (type(optimizer) in (Adam, AdamW) and is_fused)
    return is_known and not has_step_hooks(optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether an optimizer computes the whole gradient itself, several times a step."""
    return isinstance(optimizer, LBFGS)
