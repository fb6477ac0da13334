"""The restoration tasks and their options."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_positive

INTACT: dict[str, Any] = {"noise": 0.0, "blur": 0.0, "missing": 0.0, "hole": 4, "scale": 1}
"""The options of a corruption that changes nothing."""
RESTORATIONS: dict[str, dict[str, float]] = {
    "denoise": {"noise": 0.1},
    "deblur": {"blur": 2.0, "noise": 0.01},
    "inpaint": {"missing": 0.25},
    "super-resolve": {"scale": 2},
}


@dataclass(frozen=True)
class Restoration:
    """A `task` for `fit`: the model learns to undo a corruption of clean samples.

    Given pairs of measurements and their clean targets, nothing is corrupted.

    Args:
        kind: "denoise", "deblur", "inpaint" or "super-resolve". It sets the defaults.
        noise: The deviation of Gaussian noise, as a share of the value range. By default 0.1 to
            denoise and 0.01 to deblur.
        blur: The deviation of a Gaussian blur, in cells. By default 2 to deblur.
        missing: The share of cells that holes blacken. By default 0.25 to inpaint.
        hole: The edge of a hole, in cells. By default 4.
        scale: How many times coarser the inputs are. By default 2 to super-resolve.
        value_range: Black and white, for the noise, the holes, PSNR and SSIM. By default 0 and 255
            for 8 bits, 0 and 1 for floats that fill that range, and else the data's extremes.
    """

    kind: str
    _: KW_ONLY
    noise: float | None = None
    blur: float | None = None
    missing: float | None = None
    hole: int | None = None
    scale: int | None = None
    value_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_choice("A restoration task", self.kind, RESTORATIONS)
        for name, value in given_options(self).items():
            if name in ("hole", "scale"):
                check_integer(name, value)
            elif value != 0:
                check_positive(name, value)
        if self.noise is not None and self.noise > 2:
            raise CoarsefineError(
                f"noise is a share of the value range, and {self.noise:g} would leave no signal. "
                f"For {self.noise:g} of 255 levels, give {self.noise / 255:.3g}."
            )
        if self.missing is not None and self.missing >= 1:
            raise CoarsefineError(f"missing is a share, below 1; got {self.missing:g}.")
        ends: Any = self.value_range
        if ends is not None and not (
            isinstance(ends, Sequence)
            and len(ends) == 2
            and all(isinstance(end, Real) for end in ends)
            and -math.inf < ends[0] < ends[1] < math.inf
        ):
            raise CoarsefineError(f"value_range must be a low and a high number; got {ends!r}.")


def given_options(task: Restoration) -> dict[str, Any]:
    """Return the options of a corruption that the user has set."""
    return {name: getattr(task, name) for name in INTACT if getattr(task, name) is not None}


def as_restoration(task: object) -> Restoration | None:
    """Return the restoration that the option `task` asks for, if it asks for one."""
    if isinstance(task, str) and task in RESTORATIONS:
        return Restoration(task)
    return task if isinstance(task, Restoration) else None
