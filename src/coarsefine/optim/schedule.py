"""The optimizer and its learning rate, which run through all stages as one schedule."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from coarsefine.config.training import Recipe
from coarsefine.errors import CoarsefineError, describe

DEFAULT_LR = 1e-3
BETAS = (0.8, 0.999)
"""Less momentum than torch's 0.9, which learned faster in runs of a few thousand steps."""
RESTORATION_BETAS = (0.8, 0.95)
"""With a long memory, one rough sample in a small batch takes a step that ruins the model."""
WARM_UP, DECAY_FROM = 0.1, 0.7
TIMED_TICKS = 1000
"""The length that a scheduler is given under a budget of time, where steps are not known."""


def default_rate(progress: float) -> float:
    """The share of the peak rate: a linear rise, a plateau, and a linear fall to zero."""
    return max(0.0, min(0.01 + progress / WARM_UP, 1.0, (1 - progress) / (1 - DECAY_FROM)))


def make_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise CoarsefineError("The model has nothing to train. Unfreeze some of its parameters.")
    lr = recipe.lr or DEFAULT_LR
    if recipe.optimizer is None:
        fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters)
        betas = BETAS if recipe.corruption is None else RESTORATION_BETAS
        return torch.optim.AdamW(
            parameters, lr, betas, weight_decay=recipe.weight_decay, fused=fused
        )
    wants_lr = "lr" in _required(recipe.optimizer)
    try:
        optimizer = recipe.optimizer(parameters, **({"lr": lr} if wants_lr else {}))
    except Exception as error:
        raise CoarsefineError(
            f"The optimizer factory failed: {describe(error)}. "
            "It must take the parameters and return an optimizer."
        ) from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise CoarsefineError(f"The optimizer factory must return an optimizer; got {optimizer!r}.")
    if recipe.lr is not None and not wants_lr:
        # Groups that the factory gave different rates keep their ratios.
        top = max(group["lr"] for group in optimizer.param_groups)
        for group in optimizer.param_groups:
            group["lr"] = recipe.lr * (group["lr"] / top if top else 1)
    return optimizer


def settings_of(optimizer: torch.optim.Optimizer) -> list[float]:
    """What torch's schedulers change: each group's rate and momentum."""
    return [
        float(value)
        for group in optimizer.param_groups
        for value in (group["lr"], group.get("betas", [group.get("momentum", 0)])[0])
    ]


@contextmanager
def scheduled_settings(optimizer: torch.optim.Optimizer, settings: list[float]) -> Iterator[None]:
    """Puts the result of an earlier `settings_of` in force for a while."""
    groups = optimizer.param_groups
    before = [dict(group) for group in groups]
    for group, lr, momentum in zip(groups, settings[::2], settings[1::2], strict=True):
        group["lr"] = lr
        if "betas" in group:
            group["betas"] = momentum, *group["betas"][1:]
        elif "momentum" in group:
            group["momentum"] = momentum
    try:
        yield
    finally:
        for group, old in zip(groups, before, strict=True):
            group.update({key: old[key] for key in ("lr", "betas", "momentum") if key in old})


class Schedule:
    """Sets the learning rate before each step, from the position in the whole budget."""

    def __init__(self, optimizer: torch.optim.Optimizer, recipe: Recipe, steps: int | None) -> None:
        self._groups = lambda: optimizer.param_groups
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self._scheduler: Any = None
        self._length: int | None = None
        self._ticks = 0
        self._rates = self._peaks
        """The scheduled rates, before a stage's own factor."""
        self.epoch_losses: list[float] = []
        if recipe.scheduler is None:
            return
        required = _required(recipe.scheduler)
        is_class = isinstance(getattr(recipe.scheduler, "func", recipe.scheduler), type)
        if is_class and required[1:] not in ([], ["T_max"]):
            raise CoarsefineError(
                f"The scheduler needs {required[1]}. Pass a function that supplies it: "
                f"lambda optimizer, steps: Scheduler(optimizer, {required[1]}=...)."
            )
        if len(required) > 1:
            self._length = steps or TIMED_TICKS
        try:
            arguments = [optimizer] if self._length is None else [optimizer, self._length]
            self._scheduler = recipe.scheduler(*arguments)
            self._scheduler.state_dict()
            self._rates = [float(group["lr"]) for group in optimizer.param_groups]
        except Exception as error:
            raise CoarsefineError(
                f"The scheduler factory failed: {describe(error)}. "
                "It must take (optimizer) or (optimizer, steps) and return a scheduler."
            ) from error
        if self.watches_loss and self._scheduler.mode != "min":
            raise CoarsefineError("ReduceLROnPlateau is given the training loss. Use mode='min'.")

    @property
    def lr(self) -> float:
        return max(float(group["lr"]) for group in self._groups())

    @property
    def watches_loss(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def before_step(self, steps: int, progress: float, factor: float) -> None:
        """`progress` is the share of the budget used at the middle of the coming step."""
        if self._scheduler is None:
            self._rates = [peak * default_rate(progress) for peak in self._peaks]
        elif steps and not self.watches_loss:
            due = steps if self._length is None else int(progress * self._length)
            while self._ticks < min(due, (self._length or due + 1) - 1):
                self._tick()
                self._ticks += 1
        self._set(factor)

    def after_epoch(self) -> None:
        if self.epoch_losses:  # A pipeline's losses come some steps late.
            self._tick(math.fsum(self.epoch_losses) / len(self.epoch_losses))
        self.epoch_losses = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "ticks": self._ticks,
            "rates": self._rates,
            "epoch_losses": self.epoch_losses,
            "scheduler": self._scheduler and self._scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ticks, self._rates = state["ticks"], state["rates"]
        self.epoch_losses = state["epoch_losses"]
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def _set(self, factor: float) -> None:
        for group, rate in zip(self._groups(), self._rates, strict=True):
            group["lr"] = rate * factor

    def _tick(self, *loss: float) -> None:
        self._set(1.0)  # Most schedulers go on from the rate that they find.
        with warnings.catch_warnings():
            # After a resume torch cannot know that the optimizer has stepped.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._scheduler.step(*loss)
        self._rates = [float(group["lr"]) for group in self._groups()]


def _required(factory: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, p in inspect.signature(factory).parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
