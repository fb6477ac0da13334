"""How much training there is to do, and how much is done."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coarsefine.errors import CoarsefineError, check_integer, check_positive
from coarsefine.runtime import interrupts
from coarsefine.runtime.distributed import ProcessGroup

OFF_THE_CLOCK = ("reading", "evaluation")


@dataclass(frozen=True)
class Budget:
    unit: str
    amount: float

    @classmethod
    def of(cls, epochs: float | None, steps: int | None, seconds: float | None) -> "Budget":
        options = {"epochs": epochs, "steps": steps, "seconds": seconds}
        given = {unit: amount for unit, amount in options.items() if amount is not None}
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise CoarsefineError(
                f"Give exactly one budget: epochs, steps or seconds. Got {found}."
            )
        [(unit, amount)] = given.items()
        if unit == "steps":
            check_integer(unit, amount)
            return cls(unit, int(amount))
        check_positive(unit, amount)
        return cls(unit, float(amount))

    @property
    def timed(self) -> bool:
        return self.unit == "seconds"

    def steps(self, epoch_size: int, batch_size: int) -> int | None:
        """The number of steps at one batch size, or None under a budget of time."""
        if self.unit == "epochs":
            return int(-(-self.amount * epoch_size // batch_size))
        return None if self.timed else int(self.amount)


class Clock:
    """Seconds since the start, less the phases that no method is charged for."""

    def __init__(self, synchronise: Callable[[], None]) -> None:
        self.phases: dict[str, float] = defaultdict(float)
        self.signalled = False
        """Whether the leader had been told to stop, at the last agreed reading."""
        self._synchronise = synchronise
        self._zero = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._zero

    def agreed(self, group: ProcessGroup) -> float:
        """The leader's reading, to which the other clocks are set. Ranks decide by this alone."""
        now, signalled = group.broadcast_numbers(self.now(), interrupts.received())
        self.signalled = bool(signalled)
        if not group.is_leader:
            self._zero = time.perf_counter() - now
        return now

    def restore(self, seconds: float, phases: dict[str, float]) -> None:
        self.phases = defaultdict(float, phases)
        self._zero = time.perf_counter() - seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Book a block under `name`. It waits for the device, so it is not for every step."""
        self._synchronise()
        start = time.perf_counter()
        yield
        self._synchronise()
        spent = time.perf_counter() - start
        self.phases[name] += spent
        if name in OFF_THE_CLOCK:
            self._zero += spent
