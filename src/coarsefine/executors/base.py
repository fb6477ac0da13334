"""What the trainer asks of an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from coarsefine.executors.replica import Replica, Term
from coarsefine.plans import Stage
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.state import State

Emit = Callable[..., None]
"""Takes an event's kind, and its fields as keywords."""


class Executor(Protocol):
    """Takes optimizer steps. The default methods suit ranks that each have the whole model."""

    replica: Replica
    exchange_seconds: float = 0.0
    """The time spent so far on messages between ranks, and waiting for them."""

    def step(self, terms: Sequence[Term]) -> Tensor | None:
        """Take one step. Return its loss, or a pipeline's latest if one has come back."""

    @contextmanager
    def running(self, stage: Stage, group: ProcessGroup, emit: Emit) -> Iterator[None]:
        """Surround the steps that the ranks of `group` take in a stage."""
        yield

    def time_exchange(self) -> float:
        """Return the seconds that a step will spend on messages. All ranks call it together."""
        return 0.0

    def gather_weights(self) -> None:
        """Bring all of the model's weights up to date on this rank."""
        return

    def pop_statistics(self) -> dict[str, float]:
        """Return what is to be logged beside the loss, averaged since the last call."""
        return {}

    def weights_are_finite(self) -> bool:
        return self.replica.weights_are_finite()

    def state_dict(self) -> State:
        return self.replica.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.replica.load_state_dict(state)
