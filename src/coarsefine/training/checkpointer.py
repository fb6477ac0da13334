"""When checkpoints are written, and stopping at one after a signal."""

import math
import signal
from pathlib import Path
from typing import Protocol

from coarsefine.runtime import interrupts
from coarsefine.surgery.state import State
from coarsefine.training.monitor import Monitor
from coarsefine.training.state import TrainingState

MOST_WRITING = 0.05
"""However large the model, checkpoints take at most this share of the time."""


class CheckpointStore(Protocol):
    @property
    def path(self) -> Path | None: ...

    def save(self, state: State) -> None: ...

    def load(self) -> State: ...


class Checkpointer:
    def __init__(
        self, state: TrainingState, monitor: Monitor, store: CheckpointStore | None
    ) -> None:
        self._state, self._monitor, self._store = state, monitor, store
        self._due = math.inf

    @property
    def has_file(self) -> bool:
        return self._store is not None and self._store.path is not None

    def is_due(self, now: float) -> bool:
        return now >= self._due or self._state.clock.stop_requested

    def wait_for_next(self) -> None:
        """Let the usual time pass before the next checkpoint. All ranks call it together."""
        state = self._state
        self._due = state.clock.broadcast(state.problem.group)
        self._due += state.problem.config.checkpoint_seconds

    def save(self) -> None:
        """Write a checkpoint, unless the run has diverged."""
        self.check_finite()
        self.write()

    def check_finite(self) -> None:
        """Raise `DivergedError` if a recent loss or a weight is not finite."""
        self._monitor.read_losses()
        if not self._state.learner.executor.weights_are_finite():
            raise self._monitor.diverged("A weight")

    def write(self) -> None:
        """Write a checkpoint, and stop if a signal asks for that. All ranks call it together."""
        if (store := self._store) is None:
            return
        state, group, clock = self._state, self._state.problem.group, self._state.clock
        start = clock.read()
        # Weights that are on their way to infinity must not replace the last good ones.
        is_good = not self._monitor.loss_has_exploded or clock.stop_requested
        with clock.phase("checkpoints"):
            group.run_on_leader(lambda: store.save(state.state_dict()) if is_good else None)
        wait = state.problem.config.checkpoint_seconds
        if wait > 0:
            wait = max(wait, (clock.read() - start) / MOST_WRITING)
        [self._due] = group.broadcast_numbers(start + wait)
        number = max(group.all_gather(interrupts.received()))
        if number and store.path is not None and not state.controller.finished:
            raise interrupts.Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved in {store.path.parent}. "
                "To go on, run it again with resume=True, or --resume.",
                number,
            )
