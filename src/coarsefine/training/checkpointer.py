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


class CheckpointFile(Protocol):
    @property
    def path(self) -> Path: ...

    def save(self, state: State) -> None: ...


class Checkpointer:
    def __init__(self, state: TrainingState, monitor: Monitor, file: CheckpointFile | None) -> None:
        self._state, self._monitor, self._file = state, monitor, file
        self._due = math.inf

    @property
    def has_file(self) -> bool:
        return self._file is not None

    def is_due(self, now: float) -> bool:
        return now >= self._due or self._state.clock.stop_requested

    def save(self) -> None:
        """Write a checkpoint, unless the run has diverged."""
        self.check_finite()
        self.write()

    def check_finite(self) -> None:
        """Raise `DivergedError` if a recent loss or a weight is not finite."""
        self._monitor.read_losses()
        if not self._state.executor.weights_are_finite():
            raise self._monitor.diverged("A weight")

    def write(self) -> None:
        """Write a checkpoint, and stop if a signal asks for that. All ranks call it together."""
        if (file := self._file) is None:
            return
        state, group, clock = self._state, self._state.problem.group, self._state.clock
        start = clock.read()
        with clock.phase("checkpoints"):
            group.run_on_leader(lambda: file.save(state.state_dict()))
        wait = state.problem.config.checkpoint_seconds
        if wait > 0:
            wait = max(wait, (clock.read() - start) / MOST_WRITING)
        [self._due] = group.broadcast_numbers(start + wait)
        number = max(group.all_gather(interrupts.received()))
        if number and not state.controller.finished:
            raise interrupts.Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved in {file.path.parent}. "
                "To go on, run it again with resume=True, or --resume.",
                number,
            )
