"""Time. Nothing else in the package reads a clock."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from coarsefine.runtime import interrupts
from coarsefine.runtime.devices import synchronise
from coarsefine.runtime.distributed import ProcessGroup

OFF_THE_CLOCK = ("reading", "evaluation")
"""The phases that do not count as training time."""


def now() -> float:
    """Return seconds since an arbitrary moment."""
    return time.perf_counter()


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the shortest time of `repeats` calls of `work`, each until the device is done."""
    times = []
    for _ in range(repeats):
        start = now()
        work()
        synchronise(device)
        times.append(now() - start)
    return min(times)


class Stopwatch:
    """Adds up the seconds that its own thread spends in its `with` blocks.

    It does not wait for a device.
    """

    def __init__(self) -> None:
        self.seconds, self._thread = 0.0, threading.get_ident()

    def __enter__(self) -> "Stopwatch":
        if threading.get_ident() == self._thread:
            self._start = now()
        return self

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == self._thread:
            self.seconds += now() - self._start


class Clock:
    """A run's training time, in total and by phase. It stands still in `OFF_THE_CLOCK` phases."""

    def __init__(self, device: torch.device) -> None:
        self.phases: dict[str, float] = defaultdict(float)
        self.stop_requested = False
        """Whether the leader had received a signal, as of the last `broadcast`."""
        self.ends_early = False
        """Whether the leader has said so in a `broadcast`."""
        self._device = device
        self._zero = now()

    def read(self) -> float:
        """Return the training time so far, by this rank's clock."""
        return now() - self._zero

    def broadcast(self, group: ProcessGroup, ends_early: bool = False) -> float:
        """Return the leader's time, and set this clock to it. Ranks decide by this time alone."""
        seconds, signal, ends = group.broadcast_numbers(
            self.read(), interrupts.received(), ends_early
        )
        self.ends_early |= bool(ends)
        self.stop_requested = signal != 0
        if not group.is_leader:
            self._zero = now() - seconds
        return seconds

    def restore(self, seconds: float, phases: dict[str, float]) -> None:
        self.phases = defaultdict(float, phases)
        self._zero = now() - seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count a block under `name`. It waits for the device, so it is not for every step."""
        synchronise(self._device)
        with Stopwatch() as spent:
            yield
            synchronise(self._device)
        self.phases[name] += spent.seconds
        if name in OFF_THE_CLOCK:
            self._zero += spent.seconds
