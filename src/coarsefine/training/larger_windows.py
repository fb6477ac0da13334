"""Finds out whether a model that was trained on patches does as well on far larger windows.

Small windows compute most cells two or three times. But a model with instance norm, or one that has
learned to rely on the padding of its patches, needs them. So both ways are scored.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from coarsefine.data.samples import Samples
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level, scaled
from coarsefine.grids.sliding import Growth
from coarsefine.tasks.problem import Problem
from coarsefine.training.resolution import required_multiple

COMPUTED_VALUES, OUTPUT_VALUES = 2**30, 2**24
"""A window's pass computes up to the first, a tenth of which is held at once, and returns up to the
second."""
LEAST_CELLS, LEAST_SAVING = 2**16, 1.2
"""Samples with fewer cells, or with about those of one window, would save nothing."""
COMPARED_CASES, COMPARED_CELLS, COMPARED_WINDOWS = 8, 2**22, 3
"""Up to so many regions are scored, with about so many cells in all and windows along an axis."""
OVER_ALL_CELLS = re.compile(
    "(instance|group|layer|rms)_norm|adaptive|attention|fft|mm|matmul|linspace|arange|"
    "^(mean|sum|std|var|a?max|a?min)(_mean)?$"
)
TOLERANCE = 0.1
"""The loss may rise by this share. Training samples favour the windows that they were learned in:
on the atrium by 5%, where the held-out Dice was the same."""


def larger_windows(
    replica: Replica,
    problem: Problem,
    level: Level,
    is_coarse: bool,
    loss: Callable[[Samples, Growth | None], float],
) -> Growth | None:
    """Return how far the windows may grow, or None if they are to stay as they are.

    The model has trained at `level`. Only training samples are given to `loss`.
    """
    train, full = problem.train, problem.grid
    window = scaled(level.shape, level.grid, full) if is_coarse else full
    cells = math.prod(map(max, train.typical_grid, window))
    if train.patch is None or cells < max(LEAST_CELLS, LEAST_SAVING * math.prod(window)):
        return None
    factors = [round(a / b) if is_coarse else 1 for a, b in zip(full, level.grid, strict=True)]
    multiple = 1 if is_coarse else required_multiple(replica, problem, Level(full))
    work = replica.head.work / math.prod(full) / math.prod(factors)
    outputs = problem.task.classes or train.peek(1).targets.numel() / math.prod(full)
    most = int(min(COMPUTED_VALUES / work, OUTPUT_VALUES / max(2, outputs)))
    if most < LEAST_SAVING * math.prod(window):
        return None
    region = tuple(COMPARED_WINDOWS * edge for edge in window)
    count = COMPARED_CELLS // math.prod(map(min, region, train.typical_grid))
    some = train.regions(min(COMPARED_CASES, max(2, count)), region)
    if not _is_local(replica, problem, level):  # What is scored then says nothing of larger ones.
        most = min(most, min(math.prod(case.grid) for case in some.cases))
    growth = Growth(most, [multiple * factor for factor in factors])
    try:
        grown = loss(some, growth)
    except Exception:  # The model takes only the size of its patches.
        return None
    usual = loss(some, None)
    return growth if grown <= usual + TOLERANCE * abs(usual) else None


def _is_local(replica: Replica, problem: Problem, level: Level) -> bool:
    """Return whether the model uses no operation that may depend on all of its input."""
    batch = problem.prepare_at(problem.train.peek(1), level)
    with replica.trial_step(no_grad=True), _Names() as used:
        replica.model.eval()
        replica.forward(batch, level)
    return not any(map(OVER_ALL_CELLS.search, used.names))


class _Names(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))
