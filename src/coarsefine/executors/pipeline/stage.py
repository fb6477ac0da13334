"""One part of the model at work: its forward passes, its late backward passes and its updates.

The gradient of batch t is applied after the forward pass of batch t + lag, whenever it arrived. So
the result does not depend on timing, nor on when a checkpoint drained the batches under way.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from coarsefine.executors.pipeline.auxiliary import Auxiliary
from coarsefine.executors.pipeline.filters import prolonged, restricted
from coarsefine.executors.pipeline.messages import Command, Form, Line, Parcel
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Level
from coarsefine.optim.schedule import scheduled_settings
from coarsefine.runtime.process import peak_memory
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.cuts import Cut
from coarsefine.surgery.state import saved_for_backward


class Border(NamedTuple):
    """A cut, as one of the two parts beside it sees it."""

    cut: Cut
    shape: tuple[int, ...]
    """Of a sample as it travels."""
    line: Line
    down: Form
    up: Form


class Flight(NamedTuple):
    """A batch that has been sent on, and whose gradient has not come back."""

    parcel: Parcel
    output: Tensor
    weights: Sequence[Tensor]
    stored: tuple[Tensor, Tensor | None] | None = None
    violation: float = 0.0


class Update(NamedTuple):
    gradients: list[Tensor | None]
    settings: list[float]
    loss: float
    violation: float


@dataclass
class Meter:
    busy_seconds: float = 0.0
    waiting_seconds: float = 0.0
    sent_bytes: int = 0
    saved_bytes: int = 0
    """What the downsampling filter kept from being sent."""
    activation_bytes: int = 0


class Part:
    def __init__(
        self,
        executor: SingleDevice,
        level: Level,
        index: int,
        piece: nn.Module,
        borders: tuple[Border | None, Border | None],
        lag: int,
        auxiliary: Auxiliary | None,
    ) -> None:
        self._executor, self._level, self._piece = executor, level, piece
        self.index, self.lag, self.auxiliary, self.meter = index, lag, auxiliary, Meter()
        self.above, self.below = borders
        self._parameters = [p for p in piece.parameters() if p.requires_grad]
        numbers = {id(parameter): n for n, parameter in enumerate(self._parameters)}
        self._slots: list[tuple[dict[str, Any], str, int]] = [
            (module._parameters, name, numbers[id(parameter)])
            for module in piece.modules()
            for name, parameter in module._parameters.items()
            if id(parameter) in numbers
        ]
        self._is_stale = lag > 0 and auxiliary is None
        self._previous = [p.detach().clone() for p in self._parameters] if self._is_stale else []
        self._widens = self.below is None or auxiliary is not None
        self.flights: deque[Flight] = deque()
        self._pending: deque[Update] = deque()

    def listen(self, counted: bool = True) -> Parcel | Command:
        """What the part above sends next. The wait is not `counted` while the run is paused."""
        above = self.above
        assert above is not None
        with self._waiting() if counted else nullcontext():
            buffer = above.line.receive()
        command, (seed, *settings), (values, targets, rows) = above.down.unpack(buffer)
        if command != Command.END:
            above.line.expect(above.down)
        if command != Command.TRAIN:
            return command
        values, targets = values.to(self._executor.device), targets.to(self._executor.device)
        return Parcel(values.requires_grad_(), targets, rows, int(seed), settings)

    def pass_on(self, command: Command) -> None:
        if self.below is not None:
            self.below.line.send(self.below.down.pack(command))

    def advance(self, parcel: Parcel) -> None:
        """The forward pass of a new batch, and whatever needs no reply."""
        with self._working():
            reseed(parcel.seed, self.index)
            weights = self._foreseen() if self._is_stale else self._parameters
            with nullcontext() if self.meter.activation_bytes else self._weighing(weights):
                output = self._forward(parcel.values, weights)
            if self.below is None:
                loss = self._executor.objective.loss(output, parcel.targets)
                gradients = self._backward(Flight(parcel, loss, weights), None)
                self._conclude(parcel, gradients, loss.item(), 0.0)
            elif self.auxiliary is None:
                self._send(self.below, parcel, output)
                self.flights.append(Flight(parcel, output, weights))
            else:
                self._advance_alone(self.below, self.auxiliary, Flight(parcel, output, weights))

    def catch_up(self, lag: int | None = None) -> Update | None:
        """Apply the gradients that are due. Returns the last."""
        update = None
        with self._working():
            while len(self.flights) + len(self._pending) > (self.lag if lag is None else lag):
                if not self._pending:
                    self._land()
                update = self._pending.popleft()
                if math.isfinite(update.loss):
                    self._apply(update.gradients, update.settings)
        return update

    def drain(self) -> None:
        with self._working():
            while self.flights:
                self._land()
        for border in filter(None, (self.above, self.below)):
            border.line.flush()

    def is_finite(self) -> bool:
        gradients = [g for update in self._pending for g in update.gradients if g is not None]
        return all(math.isfinite(update.loss) for update in self._pending) and all(
            bool(gradient.isfinite().all()) for gradient in gradients
        )

    def figures(self) -> dict[str, Any]:
        """For the report."""
        state = self._executor.optimizer.state
        moments = tree_leaves([state[p] for p in self._parameters if p in state])
        size = sum(parameter.nbytes for parameter in self._parameters)
        return {
            **asdict(self.meter),
            "parameters": sum(parameter.numel() for parameter in self._piece.parameters()),
            "optimizer_bytes": sum(x.nbytes for x in moments if isinstance(x, Tensor)),
            "stashed_bytes": (self.lag + 2) * size * self._is_stale,
            "auxiliary_bytes": self.auxiliary.cells.nbytes if self.auxiliary else 0,
            "peak_bytes": peak_memory(self._executor.device),
        }

    def state_dict(self) -> dict[str, Any]:
        """After `drain`. The auxiliary variables are large, and travel by themselves."""
        return {
            "meter": asdict(self.meter),
            "previous": self._previous,
            "pending": [list(update) for update in self._pending],
            "known": torch.from_numpy(self.auxiliary.known) if self.auxiliary else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def like_weights(values: Sequence[Tensor | None]) -> list[Any]:
            pairs = zip(values, self._parameters, strict=False)
            return [x if x is None else torch.empty_like(p).copy_(x) for x, p in pairs]

        self.meter, self._previous = Meter(**state["meter"]), like_weights(state["previous"])
        self._pending = deque(Update(like_weights(g), *rest) for g, *rest in state["pending"])
        if self.auxiliary is not None:
            self.auxiliary.known[:] = state["known"].numpy()

    def _foreseen(self) -> list[Tensor]:
        """The weights when this batch's gradient is applied, if their last update repeats.

        They are copies, so the backward pass finds them unchanged by the updates in between.
        """
        pairs = zip(self._previous, self._parameters, strict=True)
        return [torch.lerp(old, new.detach(), 1 + self.lag).requires_grad_() for old, new in pairs]

    def _forward(self, inputs: Tensor, weights: Sequence[Tensor]) -> Any:
        if self.above is not None:
            inputs = prolonged(inputs, self.above.cut.shape).to(self.above.cut.dtype)
        with self._using(weights):
            output = self._executor.mixed(lambda: self._piece(inputs), widened=self._widens)
        return output if self.below is None else restricted(output, self.below.shape)

    def _backward(self, flight: Flight, gradient: Tensor | None) -> list[Tensor | None]:
        """The weights' gradients. That of the input is left in it."""
        if flight.output.requires_grad:
            with self._using(flight.weights):  # A checkpointed layer runs again.
                flight.output.backward(gradient)
        gradients = [weight.grad for weight in flight.weights]
        for weight in flight.weights:
            weight.grad = None
        return gradients

    def _advance_alone(self, below: Border, auxiliary: Auxiliary, flight: Flight) -> None:
        """With stored variables a part has its own loss, and updates at once."""
        rows, y = flight.parcel.rows, flight.output.detach()
        stored = auxiliary.read(rows, y)
        self._send(below, flight.parcel, stored[0])
        if (pull := auxiliary.pull(rows, y, *stored)) is not None:
            self._apply(self._backward(flight, pull), flight.parcel.settings)
        violation = float((stored[0] - y).norm() / y.norm().clamp(min=1e-30))
        self.flights.append(Flight(flight.parcel, y, [], stored, violation))

    def _send(self, below: Border, parcel: Parcel, values: Tensor) -> None:
        numbers, tensors = [parcel.seed, *parcel.settings], (values, parcel.targets, parcel.rows)
        below.line.expect(below.up)
        self._post(below, below.down.pack(Command.TRAIN, numbers, tensors), len(values))

    def _post(self, border: Border, buffer: Tensor, count: int) -> None:
        border.line.send(buffer)
        cells = math.prod(border.cut.shape) - math.prod(border.shape)
        self.meter.sent_bytes += len(buffer)
        self.meter.saved_bytes += count * cells * border.cut.dtype.itemsize

    def _land(self) -> None:
        """Take the reply for the oldest batch under way."""
        assert self.below is not None
        flight = self.flights.popleft()
        with self._waiting(within_work=True):
            buffer = self.below.line.receive()
        _, (loss, violation), (gradient,) = self.below.up.unpack(buffer)
        gradient, gradients = gradient.to(flight.output), []
        if self.auxiliary is None or flight.stored is None:
            gradients = self._backward(flight, gradient)
        else:
            self.auxiliary.update(flight.parcel.rows, flight.output, *flight.stored, gradient)
        self._conclude(flight.parcel, gradients, loss, violation + flight.violation)

    def _conclude(
        self, parcel: Parcel, gradients: list[Tensor | None], loss: float, violation: float
    ) -> None:
        self._pending.append(Update(gradients, parcel.settings, loss, violation))
        if self.above is not None:
            gradient = parcel.values.grad
            gradient = torch.zeros_like(parcel.values) if gradient is None else gradient
            buffer = self.above.up.pack(Command.TRAIN, (loss, violation), [gradient])
            self._post(self.above, buffer, len(gradient))

    def _apply(self, gradients: list[Tensor | None], settings: list[float]) -> None:
        if not gradients:
            return
        optimizer = self._executor.optimizer
        for previous, parameter in zip(self._previous, self._parameters, strict=False):
            previous.copy_(parameter.detach())
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        with scheduled_settings(optimizer, settings):
            optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    @contextmanager
    def _using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        try:
            for holder, name, number in self._slots:
                holder[name] = weights[number]
            with self._executor.computing(self._level):
                yield
        finally:
            for holder, name, number in self._slots:
                holder[name] = self._parameters[number]

    @contextmanager
    def _weighing(self, weights: Sequence[Tensor]) -> Iterator[None]:
        with saved_for_backward(weights) as kept:
            yield
        self.meter.activation_bytes = sum(kept.values()) * (1 + self.lag * self._is_stale)

    @contextmanager
    def _working(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.meter.busy_seconds += time.perf_counter() - start

    @contextmanager
    def _waiting(self, within_work: bool = False) -> Iterator[None]:
        start = time.perf_counter()
        yield
        waited = time.perf_counter() - start
        self.meter.waiting_seconds += waited
        self.meter.busy_seconds -= waited * within_work
