"""A plan's levels and handovers, for a model that someone else's loop trains."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coarsefine import methods
from coarsefine.config.budget import Budget
from coarsefine.config.training import Recipe
from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError, check_choice, warn
from coarsefine.grids.level import Grid, Level
from coarsefine.grids.spacing import at_level
from coarsefine.runs.run import prepared, training_of
from coarsefine.runtime.devices import device_and_dtype
from coarsefine.runtime.seeds import generators_preserved
from coarsefine.surgery.norms import recalibrate, tracking_norms
from coarsefine.surgery.state import set_data, tensors
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.task import KINDS, VOID
from coarsefine.training.events import Log

HOSTED = {name: methods.METHODS[name] for name in ("progressive", "windows", "plain")}
SETTLING_STEPS = 50
"""After this many steps at full resolution, the loop's own running statistics are right."""


def hosted(method: Any) -> methods.Method:
    chosen = methods.resolve(method)
    if type(chosen) not in HOSTED.values():
        raise CoarsefineError(
            f"The method {methods.settings(chosen)['name']} needs the loop of coarsefine.fit. "
            f"In another loop use one of {', '.join(HOSTED)}."
        )
    return chosen


def _any_loss(output: Any, targets: Tensor) -> Tensor:
    """Gives the probe a backward pass. The real loss is the loop's own affair."""
    return main_output(output).float().mean() * (targets != VOID).any()  # It must ignore those.


class Climb:
    """Whenever the loop may look at the model, `surface` gives it its full size."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        data: Any,
        method: methods.Method,
        steps: int,
        task: str | None,
        preprocess: Callable[[Tensor], Tensor] | None,
        cache: bool = True,
    ) -> None:
        """The budget of steps makes the plan the same on every rank."""
        if task is not None:
            check_choice("task", task, KINDS)
        self._model, self._optimizers, self._steps = model, optimizers, steps
        tuning = Tuning(
            layout="channels-first", keep_memory=False, cache=cache, data_parallel=False
        )
        recipe = Recipe(loss=_any_loss, task=task, device=device_and_dtype(model)[0], tuning=tuning)
        with prepared(model, data, None, recipe) as problem:
            training = training_of(model, problem, method, Budget("steps", steps), Log([]))
            try:
                self.plan, probe = training.try_plan(method.plan)
            finally:
                training.executor.release()
            self._modules = list(model.modules())
            self._training = [module.training for module in self._modules]
        self._modes, self._preprocess = self._training, preprocess or (lambda inputs: inputs)
        self._watching, self._sees_ours, self._full_steps = True, True, 0
        self.problem, self._head = problem, training.executor.head
        self._left: tuple[Grid, dict[str, Tensor], list[Any]] | None = None
        for note in probe.notes:
            warn(note)

    def refuse_resizing(self) -> None:
        if names := self._head.resized:
            raise CoarsefineError(
                f"The shape of {names[0]} depends on the grid, and DistributedDataParallel fixes "
                "all shapes. Pool before the flatten, or use coarsefine.fit with no wrapper."
            )

    def enter(self, step: int) -> Level:
        """Size the model and the optimizers' state for the step of this number."""
        ends = list(accumulate(stage.share for stage in self.plan[:-1]))
        last = step + 1 >= self._steps
        level = self.plan[-1 if last else bisect_right(ends, (step + 0.5) / self._steps)].level
        self._full_steps = (
            self._full_steps + 1 if level == Level(self._head.full, level.target_grid) else 0
        )
        if self._left is not None or level.shape != self._head.grid:
            with self._in_modes(self._training):
                self._dive()
                self._head.resize(level.shape, *self._optimizers)
        return level

    @contextmanager
    def computing(self, level: Level, inputs: Tensor) -> Iterator[None]:
        """Surrounds the loop's own forward and backward passes on `inputs`."""
        with ExitStack() as stack:
            if self._watching:
                with torch.no_grad(), generators_preserved():
                    due = torch.std_mean(self._preprocess(inputs.clone()).float())
                hook = self._model.register_forward_pre_hook(lambda _, seen: self._note(seen, *due))
                stack.callback(hook.remove)
            stack.enter_context(at_level(self._head.full, level))
            stack.enter_context(self._head.flattening(level.shape))
            yield

    def _note(self, seen: tuple[Any, ...], spread: Tensor, mean: Tensor) -> None:
        """At an epoch's first step: which layers are frozen, and what the model is really given."""
        if not (self._watching and torch.is_grad_enabled()):
            return
        self._watching, self._modes = False, [module.training for module in self._modules]
        if self._sees_ours and seen and isinstance(seen[0], Tensor) and tracking_norms(self._model):
            found, centre = torch.std_mean(seen[0].detach().float())
            self._sees_ours = bool(
                spread / 2 <= found <= 2 * spread and abs(centre - mean) <= spread
            )
            if not self._sees_ours:
                warn(
                    "The loop rescales the inputs before the model, so batch norm cannot be "
                    "calibrated for full resolution. Pass that function as preprocess."
                )

    def surface(self, batches: Iterable[Tensor]) -> None:
        """Give the model its full size, and the running statistics of full-size `batches`."""
        head, named = self._head, tensors(self._model)
        self._watching = True
        with self._in_modes(self._training):
            if head.grid != head.full:
                grid, coarse = head.grid, [self._state(named[name]) for name in head.resized]
                head.resize(head.full, *self._optimizers)
                trained = [name for name in head.resized if named[name].requires_grad]
                self._left = grid, {name: named[name].detach().clone() for name in trained}, coarse
        if self._sees_ours and self._full_steps < SETTLING_STEPS:
            with self._in_modes(self._modes):
                recalibrate(self._model, self._model, map(self._preprocess, batches))

    def _dive(self) -> None:
        """Restricting a prolonged head would blur it, so take up the one that was left, unless
        the loop has loaded other weights since."""
        left, self._left, named = self._left, None, tensors(self._model)
        if left is None or not all(torch.equal(named[name], x) for name, x in left[1].items()):
            return
        self._head.resize(left[0])
        for name, (values, moments) in zip(self._head.resized, left[2], strict=True):
            set_data(named[name], values)
            for optimizer, state in moments:
                optimizer.state[named[name]] = state

    def _state(self, tensor: Tensor) -> tuple[Tensor, list[tuple[Optimizer, dict[str, Any]]]]:
        owners = [optimizer for optimizer in self._optimizers if tensor in optimizer.state]
        return tensor.data, [(optimizer, dict(optimizer.state[tensor])) for optimizer in owners]

    @contextmanager
    def _in_modes(self, modes: Sequence[bool]) -> Iterator[None]:
        now = [module.training for module in self._modules]
        self._set_modes(modes)
        try:
            yield
        finally:
            self._set_modes(now)

    def _set_modes(self, modes: Sequence[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            module.training = mode
