"""The executor: where a step runs. The loop reaches the model through it alone."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from coarsefine.estimators.one_level import Term
from coarsefine.grids.level import Grid, Level
from coarsefine.grids.spacing import at_level
from coarsefine.optim.schedule import make_optimizer
from coarsefine.plan import Plan, Stage
from coarsefine.runtime.devices import has_bfloat16, synchronise
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.head import Head
from coarsefine.surgery.state import has_channels_last, set_layout, with_layout
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.preprocessing import Feed
from coarsefine.tasks.problem import rejection

Emit = Callable[..., None]
UPDATE_COPIES = 4
"""Updating a weight takes about as long as this many copies of it."""


class Manner(NamedTuple):
    """How a step is computed. One rank finds the fastest way by timing, and the others adopt it."""

    channels_last: bool
    bfloat16: bool


class SingleDevice:
    """Runs every step in this process, on one device."""

    def __init__(self, model: nn.Module, objective: Objective, feed: Feed, stored: Tensor) -> None:
        """`stored` is a batch of inputs at full resolution."""
        self.model, self.objective, self.device = model, objective, feed.device
        self._owners_layout = has_channels_last(model)
        self.channels_last = False
        set_layout(model, False)
        example = feed.inputs(stored).contiguous()
        try:
            self.head = Head(model, example)
        except Exception as error:
            raise rejection(example, error) from error
        self.recipe = recipe = feed.recipe
        self.optimizer = make_optimizer(model, recipe)
        needs_closure = isinstance(self.optimizer, torch.optim.LBFGS)
        mixed = recipe.tuning.mixed_precision is not False
        mixed = mixed and feed.dtype == torch.float32 and not needs_closure
        self.takes_bfloat16 = mixed and has_bfloat16(self.device)
        self.half: torch.dtype | None = None
        if mixed and self.device.type == "cuda":
            self.half = torch.bfloat16 if self.takes_bfloat16 else torch.float16
        self._scaler = torch.amp.GradScaler("cuda", enabled=self.half == torch.float16)
        self.exchange_seconds = 0.0
        self.compiled: Callable[[Tensor], Any] | None = None
        """What training passes call in place of the model."""
        self.pass_size: int | None = None
        """With accumulated gradients, the most samples in one pass."""
        self.assign(SINGLE_PROCESS, None)

    def drop_float16(self) -> None:
        """It needs one scale for all gradients, which the parts of a pipeline cannot agree on."""
        if self.half == torch.float16:
            self.half, self._scaler = None, torch.amp.GradScaler("cuda", enabled=False)

    def accept(self, plan: Plan) -> None:
        """Refuse a plan that these ranks cannot carry out."""

    @contextmanager
    def running(self, stage: Stage, emit: Emit) -> Iterator[None]:
        """Surrounds the steps of a stage."""
        yield

    def join(self) -> None:
        """Bring all of the model's weights up to date on this rank."""

    def readings(self) -> dict[str, float]:
        """What is to be logged beside the loss, averaged since the last call."""
        return {}

    def assign(self, group: ProcessGroup, only: Collection[str] | None) -> None:
        """Set the ranks that take the coming steps, and the tensors that those train."""
        self.group, self._partial = group, only is not None
        self.trained = [
            parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and (only is None or name in only)
        ]

    def expect(self, batch_size: int) -> None:
        """The coming steps have this many samples, on all ranks and in all passes together."""
        passes = self.recipe.accumulate
        self.pass_size = -(-batch_size // passes // self.group.size) if passes > 1 else None

    def set_layout(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        set_layout(self.model, channels_last)

    def set_bfloat16(self, wanted: bool) -> None:
        if self.takes_bfloat16:
            self.half = torch.bfloat16 if wanted else None

    @property
    def half_name(self) -> str | None:
        return None if self.half is None else str(self.half).removeprefix("torch.")

    @property
    def manner(self) -> Manner:
        return Manner(self.channels_last, self.half == torch.bfloat16)

    def adopt(self, manner: Manner) -> None:
        self.set_layout(manner.channels_last)
        self.set_bfloat16(manner.bfloat16)

    def enter(self, grid: Grid) -> None:
        """Hand the weights and the optimizer's state over to another grid."""
        if isinstance(self.optimizer, torch.optim.LBFGS) and grid != self.head.grid:
            # Its history is of another loss, and is flattened over weights that may change size.
            self.optimizer.state.clear()
            self.optimizer._numel_cache = None
        self.head.resize(grid, self.optimizer)

    def release(self) -> None:
        """Give the model back in the shapes and layout that its owner knows."""
        self.head.resize(self.head.full)
        self.set_layout(self._owners_layout)

    def forward(self, inputs: Tensor, level: Level | None = None, mixed: bool = False) -> Any:
        """The model's output, by default at full resolution.

        Only training is `mixed`: quality is that of the model as it is.
        """
        inputs = with_layout(inputs, self.channels_last)
        call = partial(
            self.head.call, inputs, level.shape if level else None, self.compiled if mixed else None
        )
        with at_level(self.head.full, level or Level(self.head.full)):
            return self.mixed(call) if mixed else call()

    def mixed(self, call: Callable[[], Any], widened: bool = True) -> Any:
        """The result of `call` in the precision of training, by default given back as float32."""
        if (half := self.half) is None:
            return call()
        # A weight that was cached under no_grad would get no gradient later in the pass.
        with torch.autocast(self.device.type, half, cache_enabled=False):
            output = call()
        if not widened:
            return output
        return tree_map_only(Tensor, lambda x: x.float() if x.dtype == half else x, output)

    @contextmanager
    def computing(self, level: Level) -> Iterator[None]:
        """What `forward` sets up, for code that calls pieces of the model itself."""
        with at_level(self.head.full, level), self.head.flattening(level.shape):
            yield

    def gradient(self, terms: Sequence[Term]) -> Tensor:
        """Leaves the gradient in the parameters and returns the loss. One graph lives at a time."""
        self.optimizer.zero_grad()
        losses = []
        passes = (one for term in terms for one in self._passes(term))
        for inputs, targets, level, weight, seed, _ in passes:
            if seed is not None:
                reseed(seed)
            loss = self.objective.loss(self.forward(inputs, level, mixed=True), targets) * weight
            with at_level(self.head.full, level):  # A checkpointed layer runs again.
                self._scaler.scale(loss).backward(inputs=self.trained if self._partial else None)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _passes(self, term: Term) -> Iterator[Term]:
        """A term in parts that fit a pass, weighted so that their sum is the whole batch's mean."""
        count = -(-len(term.inputs) // (self.pass_size or len(term.inputs)))
        if count == 1:
            yield term
            return
        total = torch.as_tensor(self.objective.weight(term.targets)).clamp(min=1).double()
        parts = zip(term.inputs.tensor_split(count), term.targets.tensor_split(count), strict=True)
        for number, (inputs, targets) in enumerate(parts):
            weight = term.weight * self.objective.weight(targets) / total
            seed = None if term.seed is None else derive_seed(term.seed, number)
            yield Term(inputs, targets, term.level, weight, seed)

    def time_gradient(self, terms: Sequence[Term]) -> float:
        start = time.perf_counter()
        self.gradient(terms)
        synchronise(self.device)
        return time.perf_counter() - start

    def time_update(self) -> float:
        """About the seconds of an optimizer's step, without taking one."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            for parameter in self.trained:
                parameter.detach().clone()
            synchronise(self.device)
            times.append(time.perf_counter() - start)
        return UPDATE_COPIES * min(times)

    def time_exchange(self) -> float:
        """The seconds that a step spends on messages. All ranks call it together."""
        return 0.0

    def step(self, terms: Sequence[Term]) -> Tensor | None:
        if isinstance(self.optimizer, torch.optim.LBFGS):
            return self.optimizer.step(lambda: self._whole_gradient(terms))
        loss = self._whole_gradient(terms)
        # Looking costs nothing on the CPU, and spares the weights a step that would ruin them.
        if self.device.type != "cpu" or loss.isfinite():
            self._scaler.step(self.optimizer)
            self._scaler.update()
        return loss

    def _whole_gradient(self, terms: Sequence[Term]) -> Tensor:
        return self.gradient(terms)

    def weights_are_finite(self) -> bool:
        return all(bool(p.isfinite().all()) for p in self.model.parameters())

    def state_dict(self) -> dict[str, Any]:
        return {
            "grid": self.head.grid,
            "frozen_head": self.head.frozen,
            **self.manner._asdict(),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.resize(tuple(state["grid"]))
        self.head.frozen = {name: x.to(self.device) for name, x in state["frozen_head"].items()}
        self.set_layout(state["channels_last"])
        self.set_bfloat16(
            self.recipe.tuning.mixed_precision or state.get("bfloat16", self.manner.bfloat16)
        )
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if isinstance(self.optimizer, torch.optim.LBFGS):
            self.optimizer._numel_cache = None
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
