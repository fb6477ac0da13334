"""The arithmetic of time to quality. Quality here is signed so that more is better."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

Point = tuple[float, float]
"""The seconds and the quality of one complete run."""
PLATEAU = 0.1
"""A baseline is on a plateau if doubling its time closes less than this share of its gap."""


@dataclass(frozen=True)
class Bounds:
    """The lower and upper bound of a value. They are equal if it was measured."""

    low: float
    high: float

    def over(self, divisor: float) -> "Bounds":
        """Return the bounds divided by `divisor`."""
        return Bounds(self.low / divisor, self.high / divisor)

    def figure(self) -> tuple[float, str]:
        """Return one number, and whether it is "measured", "at least" or "at most"."""
        if self.low == self.high:
            return self.low, "measured"
        return (self.high, "at most") if self.low == 0 else (self.low, "at least")


def time_to_reach(curve: Sequence[Point], quality: float) -> Bounds:
    """Return when `curve` first reaches `quality`, interpolated in log time, not extrapolated."""
    before: Point | None = None
    for seconds, reached in sorted(curve):
        if reached >= quality:
            if before is None:
                return Bounds(0.0, seconds)
            if before[1] == -math.inf:  # A diverged run gives nothing to interpolate from.
                return Bounds(before[0], seconds)
            share = (quality - before[1]) / (reached - before[1])
            time = before[0] * (seconds / before[0]) ** share
            return Bounds(time, time)
        before = seconds, reached
    return Bounds(before[0] if before else 0.0, math.inf)


def is_plateau(curve: Sequence[Point], quality: float) -> bool:
    """Return whether `curve` closes its gap only very slowly while it is short of `quality`."""
    if not (short := list(takewhile(lambda point: point[1] < quality, sorted(curve)))):
        return False
    (first_time, first), (last_time, last) = short[0], short[-1]
    if last_time < 2 * first_time or first == -math.inf:
        return False
    return (last - first) / (quality - first) < PLATEAU * math.log2(last_time / first_time)


def median(values: Sequence[Bounds]) -> Bounds:
    return Bounds(
        statistics.median(value.low for value in values),
        statistics.median(value.high for value in values),
    )


def multiples_to_try(
    ladder: Sequence[float], done: dict[float, float], quality: float
) -> list[float]:
    """Return the budget multiples between those known to miss `quality` and to reach it.

    `done` has the quality at each multiple that was run. The most informative one comes first.
    """
    above = min((m for m, reached in done.items() if reached >= quality), default=math.inf)
    below = max((m for m in done if m < above), default=0.0)
    between = sorted(m for m in ladder if below < m < above)
    middle = (len(between) - 1) // 2 if above == math.inf else len(between) - 1
    return between[middle:] + between[:middle][::-1]
