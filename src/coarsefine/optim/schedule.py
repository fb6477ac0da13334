"""The learning rate, which runs through all stages as one schedule."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from coarsefine.errors import CoarsefineError, describe
from coarsefine.optim.optimizers import required_arguments
from coarsefine.runtime.serialization import filled

LATE_DECAY, LONG_DECAY = (0.1, 0.7), (0.05, 0.3)
"""The default schedules, as the shares of the budget at which their plateau starts and ends."""
TIMED_LENGTH = 1000
"""The length that a scheduler is given under a budget of time, where steps are not known."""


def lr_share(progress: float, warm_up: float, decay_from: float) -> float:
    """Return the share of the peak learning rate: a linear rise, a plateau and a linear fall."""
    return max(0.0, min(0.01 + progress / warm_up, 1.0, (1 - progress) / (1 - decay_from)))


class LRSchedule:
    """Sets the learning rate before each step, from the position in the whole budget."""

    def __init__(
        self,
        optimizer: Optimizer,
        factory: Callable[..., Any] | None,
        steps: int | None,
        plateau: tuple[float, float] = LATE_DECAY,
    ) -> None:
        """`factory` makes the user's scheduler. `steps` is None under a budget of time."""
        self._optimizer = optimizer
        self._peaks = self._current_lrs()
        self._plateau = plateau
        self._scheduler: Any = None
        self._length: int | None = None
        self._scheduler_steps = 0
        self.epoch_losses: list[float] = []
        if factory is not None:
            self._make_scheduler(factory, steps or TIMED_LENGTH)
        self._lrs = self._current_lrs()
        """Each group's scheduled learning rate, before a stage's own factor."""

    @property
    def lr(self) -> float:
        return max(self._current_lrs())

    @property
    def watches_loss(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def before_step(self, steps: int, progress: float, factor: float, epochs: int = 0) -> None:
        """Set the learning rate for the step that follows `steps` others.

        `progress` is the share of the budget used at its middle, and `factor` is the stage's.
        `epochs` are those that have ended.
        """
        if self._scheduler is None:
            self._lrs = [peak * lr_share(progress, *self._plateau) for peak in self._peaks]
        elif steps > 0 and not self.watches_loss:
            due = steps
            if self._length is not None:
                due = min(int(progress * self._length), self._length - 1)
            elif getattr(self._scheduler, "t_in_epochs", False):  # timm's say what they count.
                due = epochs
            while self._scheduler_steps < due:
                self._scheduler_steps += 1
                self._step_scheduler()
        self._set_lrs(factor)

    def after_epoch(self) -> None:
        """Give the epoch's mean loss to a scheduler that watches it."""
        if self.epoch_losses:  # A pipeline's losses come some steps late.
            self._step_scheduler(math.fsum(self.epoch_losses) / len(self.epoch_losses))
        self.epoch_losses = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "ticks": self._scheduler_steps,
            "rates": self._lrs,
            "plateau": self._plateau,
            "epoch_losses": self.epoch_losses,
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler_steps, self._lrs = state["ticks"], state["rates"]
        self._plateau, self.epoch_losses = state["plateau"], state["epoch_losses"]
        if self._scheduler is not None:
            fresh = self._scheduler.state_dict()
            self._scheduler.load_state_dict(filled(state["scheduler"], fresh))

    def _make_scheduler(self, factory: Callable[..., Any], length: int) -> None:
        required = required_arguments(factory)
        is_class = isinstance(getattr(factory, "func", factory), type)
        if is_class and required[1:] not in ([], ["T_max"]):
            raise CoarsefineError(
                f"The scheduler needs {required[1]}. Pass a function that supplies it: "
                f"lambda optimizer, steps: Scheduler(optimizer, {required[1]}=...)."
            )
        try:
            if len(required) > 1:
                self._scheduler, self._length = factory(self._optimizer, length), length
            else:
                self._scheduler = factory(self._optimizer)
            self._scheduler.state_dict()
        except Exception as error:
            raise CoarsefineError(
                f"The scheduler factory failed: {describe(error)}. "
                "It must take (optimizer) or (optimizer, steps) and return a scheduler."
            ) from error
        if isinstance(getattr(self._scheduler, "lr_scheduler", None), ReduceLROnPlateau):
            raise CoarsefineError("In place of timm's PlateauLRScheduler, use ReduceLROnPlateau.")
        if self.watches_loss and self._scheduler.mode != "min":
            raise CoarsefineError("ReduceLROnPlateau is given the training loss. Use mode='min'.")

    def _current_lrs(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _set_lrs(self, factor: float) -> None:
        for group, lr in zip(self._optimizer.param_groups, self._lrs, strict=True):
            group["lr"] = lr * factor

    def _step_scheduler(self, *loss: float) -> None:
        self._set_lrs(1.0)  # Most schedulers go on from the learning rate that they find.
        with warnings.catch_warnings():
            # After a resume torch cannot know that the optimizer has stepped.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            if hasattr(self._scheduler, "step_update"):  # timm's heed one of these two calls.
                self._scheduler.step(self._scheduler_steps)
                self._scheduler.step_update(self._scheduler_steps)
            else:
                self._scheduler.step(*loss)
        self._lrs = self._current_lrs()


def scheduled_values(optimizer: Optimizer) -> list[float]:
    """Return what torch's schedulers change: each group's learning rate and momentum."""
    return [
        float(value)
        for group in optimizer.param_groups
        for value in (group["lr"], group.get("betas", [group.get("momentum", 0)])[0])
    ]


@contextmanager
def using_scheduled_values(optimizer: Optimizer, values: list[float]) -> Iterator[None]:
    """Put the result of an earlier `scheduled_values` in force for a while."""
    groups = optimizer.param_groups
    before = [dict(group) for group in groups]
    for group, lr, momentum in zip(groups, values[::2], values[1::2], strict=True):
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
