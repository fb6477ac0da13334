"""The one way to try a fast path: prepare it, compare it, time it, and otherwise fall back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.runtime.clock import Stopwatch
from coarsefine.runtime.seeds import generators_preserved, reseed

FALLBACK = "Training goes on without it."
"""The last words of every outcome that is a fallback."""
TIMINGS = 3
TOLERANCE = 0.1
"""A tensor's gradient may differ from the eager one by this share of its norm."""
NORM_FLOOR = 0.1
"""This share of the whole gradient's norm is added to each tensor's, which may be near zero."""


class DeviceLostError(CoarsefineError):
    """A fast path has left the device unusable, so there is nothing to fall back on."""


class Outcome(NamedTuple):
    """Whether to take a fast path, and the reason as a sentence."""

    is_accepted: bool
    reason: str


class FastPath(ABC):
    """A way to compute a replica's steps at one level that may be faster, or may fail."""

    name: str
    min_speedup = 1.0
    remedy: str | None = None
    """If there is one, it is an error for the path to fail when it is required."""

    def __init__(self, replica: Replica, level: Level) -> None:
        self.replica, self.level = replica, level

    @abstractmethod
    def switch(self, on: bool) -> None:
        """Make the replica's training passes take this path, or the plain one."""

    def prepare(self) -> bool:
        """Build what the path needs, and return whether its gradients are right."""
        return True

    @contextmanager
    def enabled(self) -> Iterator[None]:
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)

    def attempt(
        self, time_step: Callable[[], float], required: bool, baseline: float | None = None
    ) -> Outcome:
        """Try the path, and leave it switched off.

        Args:
            time_step: Returns the seconds of a step as the replica then computes it.
            required: Accept the path if it works, however slow it is.
            baseline: The seconds of a plain step. Without it, both ways are timed in turns.
        """
        what = f"{self.name} at {format_shape(self.level.shape)}"
        try:
            with generators_preserved(), Stopwatch() as preparing:
                if not self.prepare():
                    return Outcome(False, f"{what} gave other gradients. {FALLBACK}")
            before, after = self._timings(time_step, baseline)
        except DeviceLostError:
            raise
        except Exception as error:
            failure = f"{what} failed with {describe(error)}."
            if required and self.remedy:
                raise CoarsefineError(f"{failure} {self.remedy}") from error
            return Outcome(False, f"{failure} {FALLBACK}")
        reason = f"{what} takes a step from {1000 * before:.1f} to {1000 * after:.1f} ms."
        if preparing.seconds >= 1:
            reason += f" Preparing it took {preparing.seconds:.0f} s."
        if required or before > self.min_speedup * after:
            return Outcome(True, reason)
        return Outcome(False, f"{reason} {FALLBACK}")

    def matches_eager(self, term: Term, tolerance: float = TOLERANCE) -> bool:
        """Return whether the path gives the eager gradient, apart from rounding and dropout."""
        eager = self._gradients(term, nullcontext(), seed=0)
        redrawn = self._gradients(term, nullcontext(), seed=1)
        fast = self._gradients(term, self.enabled(), seed=0)
        whole = torch.stack([gradient.norm().cpu() for gradient in eager]).norm()
        # float16 may overflow in either, until its scale has been found.
        return not whole.isfinite() or all(
            (c - a).norm() <= 3 * (b - a).norm() + tolerance * (a.norm() + NORM_FLOOR * whole)
            for a, b, c in zip(eager, redrawn, fast, strict=True)
        )

    def _gradients(self, term: Term, way: AbstractContextManager[None], seed: int) -> list[Tensor]:
        replica = self.replica
        with replica.trial_step(), way:
            reseed(seed)
            replica.gradient([term._replace(batch=term.batch.clone())])
            return [torch.zeros(()) if p.grad is None else p.grad.clone() for p in replica.trained]

    def _timings(
        self, time_step: Callable[[], float], baseline: float | None
    ) -> tuple[float, float]:
        """Return the seconds of a plain step and of a fast one."""

        def time_fast_step() -> float:
            with self.enabled():
                return time_step()

        if baseline is not None:
            return baseline, time_fast_step()
        plain, fast = zip(*[(time_step(), time_fast_step()) for _ in range(TIMINGS)], strict=True)
        return min(plain), min(fast)
