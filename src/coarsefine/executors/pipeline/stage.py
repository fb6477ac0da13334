"""One pipeline stage at work: its forward passes, its late backward passes and its updates.

The gradient of batch t is applied after the forward pass of batch t + lag, whenever it arrived. So
the result does not depend on timing, nor on when a checkpoint drained the batches under way.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.executors.exchange import averaged
from coarsefine.executors.pipeline.auxiliary import AuxiliaryVariables
from coarsefine.executors.pipeline.channels import Link
from coarsefine.executors.pipeline.filters import prolonged, restricted
from coarsefine.executors.pipeline.messages import BufferFormat, Command, Message, Number, as_number
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.optim.schedule import using_scheduled_values
from coarsefine.plans import Pipeline
from coarsefine.runtime.clock import Stopwatch
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.process import peak_memory
from coarsefine.runtime.seeds import reseed
from coarsefine.runtime.torch_compat import parameter_dict, tensors_in
from coarsefine.surgery.state import State, saved_for_backward


class ForwardPass(NamedTuple):
    """What a batch's backward pass needs, kept until its gradient comes back."""

    message: Message
    output: Tensor
    weights: Sequence[Tensor]
    stored: tuple[Tensor, Tensor | None] | None = None
    """The auxiliary variables that were sent in place of `output`."""
    violation: Number = 0.0


class Update(NamedTuple):
    """A gradient that waits for its turn. Checkpoints store these fields in this order."""

    gradients: list[Tensor | None]
    scheduled_values: list[float]
    loss: Number
    violation: Number


@dataclass
class Usage:
    """A pipeline stage's time and bytes, for the report."""

    busy_seconds: float = 0.0
    waiting_seconds: float = 0.0
    sent_bytes: int = 0
    saved_bytes: int = 0
    """What the downsampling filter kept from being sent."""
    activation_bytes: int = 0


class PipelineStage:
    def __init__(
        self,
        replica: Replica,
        level: Level,
        pipeline: Pipeline,
        index: int,
        layers: nn.Module,
        links: tuple[Link | None, Link | None],
        auxiliary: AuxiliaryVariables | None,
        copies: ProcessGroup,
    ) -> None:
        """`links` lead to the previous and the next pipeline stage. `copies` have the same one."""
        self._copies = copies
        self._replica, self._level, self._index, self._layers = replica, level, index, layers
        self._previous, self._next = links
        self._lag, self._stage_count = pipeline.lag(index), pipeline.size
        self.auxiliary, self.usage = auxiliary, Usage()
        self._parameters = [p for p in layers.parameters() if p.requires_grad]
        numbers = {id(parameter): n for n, parameter in enumerate(self._parameters)}
        self._slots = [
            (parameter_dict(module), name, numbers[id(parameter)])
            for module in layers.modules()
            for name, parameter in parameter_dict(module).items()
            if id(parameter) in numbers
        ]
        self._predicts_weights = self._lag > 0 and auxiliary is None
        self._old_weights: list[Tensor] = []
        if self._predicts_weights:
            self._old_weights = [parameter.detach().clone() for parameter in self._parameters]
        self.unanswered: deque[ForwardPass] = deque()
        self._updates: deque[Update] = deque()

    def receive(self, count_wait: bool = True) -> Message | Command:
        """Return what the previous pipeline stage sends next."""
        link = self._previous
        assert link is not None
        with Stopwatch() as wait:
            command, numbers, tensors = link.channel.receive()
        if count_wait:
            self.usage.waiting_seconds += wait.seconds
        if command != Command.END:
            link.channel.expect(link.forward)
        if command != Command.TRAIN:
            return command
        (seed, *scheduled), rows = map(float, numbers), tensors.pop()
        batch = Batch(tuple(to_device(x, self._replica.device) for x in tensors), link.entries)
        batch.inputs.requires_grad_()
        return Message(batch, rows, int(seed), scheduled)

    def relay(self, command: Command) -> None:
        """Pass a command on to the next pipeline stage, if there is one."""
        if self._next is not None:
            self._next.channel.send(self._next.forward, command)

    def forward(self, message: Message) -> None:
        """Do the forward pass of a new batch, and whatever else needs no reply."""
        with self._busy():
            reseed(message.seed, self._index)
            weights = self._predicted_weights() if self._predicts_weights else self._parameters
            with nullcontext() if self.usage.activation_bytes else self._counting_bytes(weights):
                output = self._run_layers(message.batch, weights)
            if self._next is None:
                loss = self._replica.loss(output, message.batch, self._level)
                gradients = self._backward(ForwardPass(message, loss, weights), None)
                self._finish_batch(message, gradients, as_number(loss), 0.0)
            elif self.auxiliary is None:
                self._send_forward(self._next, message, output)
                self.unanswered.append(ForwardPass(message, output, weights))
            else:
                done = ForwardPass(message, output, weights)
                self._step_on_penalty(self._next, self.auxiliary, done)

    def apply_updates(self, lag: int | None = None) -> Update | None:
        """Apply the gradients that are due. Return the last."""
        update, lag = None, self._lag if lag is None else lag
        with self._busy():
            while len(self.unanswered) + len(self._updates) > lag:
                if not self._updates:
                    self._receive_gradient()
                update = self._updates.popleft()
                if isinstance(update.loss, Tensor) or math.isfinite(update.loss):
                    self._apply(update.gradients, update.scheduled_values)
        return update

    def drain(self) -> None:
        """Finish the backward passes of all batches under way."""
        with self._busy():
            while self.unanswered:
                self._receive_gradient()
        for link in filter(None, (self._previous, self._next)):
            link.channel.flush()
        if self.auxiliary is not None:
            self.auxiliary.finish_writing()

    def updates_are_finite(self) -> bool:
        gradients = tensors_in([update.gradients for update in self._updates])
        return all(math.isfinite(update.loss) for update in self._updates) and all(
            bool(gradient.isfinite().all()) for gradient in gradients
        )

    def statistics(self) -> dict[str, Any]:
        """Return its entry in the event `layers`."""
        state = self._replica.optimizer.state
        moments = tensors_in([state[p] for p in self._parameters if p in state])
        return {
            **asdict(self.usage),
            "parameters": sum(parameter.numel() for parameter in self._layers.parameters()),
            "optimizer_bytes": sum(moment.nbytes for moment in moments),
            "stashed_bytes": (self._lag + 2) * sum(weight.nbytes for weight in self._old_weights),
            "auxiliary_bytes": self.auxiliary.cells.nbytes if self.auxiliary else 0,
            "peak_bytes": peak_memory(self._replica.device),
        }

    def state_dict(self) -> State:
        """Call it after `drain`. The auxiliary variables are large, and are sent by themselves."""
        return {
            "meter": asdict(self.usage),
            "previous": self._old_weights,
            "pending": [[g, values, float(loss), float(v)] for g, values, loss, v in self._updates],
            "known": torch.from_numpy(self.auxiliary.known) if self.auxiliary else None,
        }

    def load_state_dict(self, state: State) -> None:
        def like_weights(values: Sequence[Tensor | None]) -> list[Any]:
            pairs = zip(values, self._parameters, strict=False)
            return [x if x is None else torch.empty_like(p).copy_(x) for x, p in pairs]

        self.usage, self._old_weights = Usage(**state["meter"]), like_weights(state["previous"])
        self._updates = deque(Update(like_weights(g), *rest) for g, *rest in state["pending"])
        if self.auxiliary is not None:
            self.auxiliary.known[:] = state["known"].numpy()

    def _predicted_weights(self) -> list[Tensor]:
        """Return the weights when this batch's gradient is applied, if their last update repeats.

        They are copies, so the backward pass finds them unchanged by the updates in between.
        """
        pairs = zip(self._old_weights, self._parameters, strict=True)
        return [torch.lerp(old, new.detach(), 1 + self._lag).requires_grad_() for old, new in pairs]

    def _run_layers(self, batch: Batch, weights: Sequence[Tensor]) -> Any:
        inputs = batch.inputs
        if self._previous is not None:
            inputs = prolonged(inputs, self._previous.cut.shape).to(self._previous.cut.dtype)
        to_float32 = self._next is None or self.auxiliary is not None
        with self._using(weights):
            output = self._replica.precision.autocast(
                lambda: self._layers(inputs, *batch.further_inputs), to_float32
            )
        return output if self._next is None else restricted(output, self._next.shape)

    def _backward(self, done: ForwardPass, gradient: Tensor | None) -> list[Tensor | None]:
        """Return the weights' gradients. That of the input is left in its `grad`."""
        if done.output.requires_grad:
            # A checkpointed layer runs again.
            with self._using(done.weights), self._replica.precision.tf32_mode():
                done.output.backward(gradient)
        gradients = [weight.grad for weight in done.weights]
        for weight in done.weights:
            weight.grad = None
        return gradients

    def _step_on_penalty(
        self, link: Link, auxiliary: AuxiliaryVariables, done: ForwardPass
    ) -> None:
        """With stored variables a pipeline stage has a loss of its own, and updates at once."""
        rows, y = done.message.rows, done.output.detach()
        stored = auxiliary.read(rows, y)
        self._send_forward(link, done.message, stored[0])
        gradients: list[Tensor | None] = [None] * len(self._parameters)
        if (gradient := auxiliary.penalty_gradient(rows, y, *stored)) is not None:
            gradients = self._backward(done, gradient)
        gradients, _ = self._over_copies(done.message, gradients, 0.0)
        if any(gradient is not None for gradient in gradients):
            self._apply(gradients, done.message.scheduled_values)
        violation = as_number((stored[0] - y).norm() / y.norm().clamp(min=1e-30))
        self.unanswered.append(ForwardPass(done.message, y, [], stored, violation))

    def _send_forward(self, link: Link, message: Message, activations: Tensor) -> None:
        numbers = [message.seed, *message.scheduled_values]
        tensors = [*message.batch.with_inputs(activations).tensors, message.rows]
        link.channel.expect(link.backward)
        self._send(link, link.forward, numbers, tensors)

    def _send(
        self, link: Link, form: BufferFormat, numbers: Sequence[Number], tensors: list[Tensor]
    ) -> None:
        link.channel.send(form, Command.TRAIN, numbers, tensors)
        filtered_out = math.prod(link.cut.shape) - math.prod(link.shape)
        self.usage.sent_bytes += form.size
        self.usage.saved_bytes += len(tensors[0]) * filtered_out * link.cut.dtype.itemsize

    def _receive_gradient(self) -> None:
        """Take the reply to the oldest batch under way."""
        assert self._next is not None
        done = self.unanswered.popleft()
        with Stopwatch() as wait:
            _, (loss, violation), (gradient,) = self._next.channel.receive()
        self.usage.waiting_seconds += wait.seconds
        self.usage.busy_seconds -= wait.seconds
        gradient, gradients = to_device(gradient, done.output.device).to(done.output.dtype), []
        if self.auxiliary is None or done.stored is None:
            gradients = self._backward(done, gradient)
        else:
            self.auxiliary.update(done.message.rows, done.output, *done.stored, gradient)
        self._finish_batch(done.message, gradients, loss, violation + done.violation)

    def _finish_batch(
        self, message: Message, gradients: list[Tensor | None], loss: Number, violation: Number
    ) -> None:
        """Send the input's gradient back, and queue the weights'."""
        if self._previous is not None:
            inputs = message.batch.inputs
            gradient = torch.zeros_like(inputs) if inputs.grad is None else inputs.grad
            self._send(self._previous, self._previous.backward, (loss, violation), [gradient])
        gradients, loss = self._over_copies(message, gradients, loss)
        self._updates.append(Update(gradients, message.scheduled_values, loss, violation))

    def _over_copies(
        self, message: Message, gradients: list[Tensor | None], loss: Number
    ) -> tuple[list[Tensor | None], Number]:
        """Return the means over the copies of this stage, so that all queue the same update."""
        if self._copies.size == 1:
            return gradients, loss
        weight = self._replica.objective.weight(message.batch)
        if not gradients:  # The loss is averaged all the same.
            spare = torch.zeros(1, device=self._replica.device)
            return [], as_number(averaged(self._copies, [spare], [spare], loss, weight)[1])
        gradients, mean = averaged(self._copies, self._parameters, gradients, loss, weight)
        return gradients, as_number(mean)

    def _apply(self, gradients: list[Tensor | None], scheduled_values: list[float]) -> None:
        if not gradients:
            return
        for old, parameter in zip(self._old_weights, self._parameters, strict=False):
            old.copy_(parameter.detach())
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        with using_scheduled_values(self._replica.optimizer, scheduled_values):
            self._replica.updater.apply_gradients(self._stage_count)
        for parameter in self._parameters:
            parameter.grad = None

    @contextmanager
    def _using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Have the layers compute with `weights` in place of their parameters."""
        try:
            for holder, name, number in self._slots:
                holder[name] = weights[number]
            with self._replica.computing_at(self._level):
                yield
        finally:
            for holder, name, number in self._slots:
                holder[name] = self._parameters[number]

    @contextmanager
    def _counting_bytes(self, weights: Sequence[Tensor]) -> Iterator[None]:
        with saved_for_backward(weights) as saved:
            yield
        graphs_alive = 1 + self._lag if self._predicts_weights else 1
        self.usage.activation_bytes = graphs_alive * sum(saved.values())

    @contextmanager
    def _busy(self) -> Iterator[None]:
        with Stopwatch() as work:
            yield
        self.usage.busy_seconds += work.seconds
