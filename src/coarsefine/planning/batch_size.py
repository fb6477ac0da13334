"""The batch size, which counts the samples of all ranks together."""

import math
from typing import NamedTuple

from coarsefine.errors import CoarsefineError
from coarsefine.tasks.problem import Problem

WINDOWS = 8


class BatchSizes(NamedTuple):
    step: int
    """The samples of one optimizer step, with all that is accumulated."""
    whole: int
    """How many whole samples one pass takes, as in probing and evaluation."""
    counts_windows: bool = False
    """Whether `step` is a number of windows."""


def choose_batch_sizes(problem: Problem, counts_windows: bool) -> BatchSizes:
    """Return the sizes that were asked for, or else the default ones."""
    train, usual = problem.train, max(_usual_size(problem), 2 * problem.group.size)
    size = given_batch_size(problem) or (
        max(WINDOWS, 2 * problem.group.size) if counts_windows else usual
    )
    if train.makes_own_batches:
        whole = size
    elif counts_windows:  # One sample has room for many windows.
        whole = min(size, train.count, usual)
    else:
        whole = size = min(size, train.count)
    step = size * problem.config.accumulate
    check_batch_size(problem, step)
    return BatchSizes(step, max(whole, problem.group.size), counts_windows)


def resumed_batch_sizes(problem: Problem, stored: BatchSizes) -> BatchSizes:
    """Return a run's stored sizes, or another that the user gives, which the run will refuse."""
    given, passes = given_batch_size(problem), problem.config.accumulate
    if given and stored.step not in (given * passes, min(given, problem.train.count) * passes):
        return choose_batch_sizes(problem, counts_windows=False)
    return stored._replace(whole=max(stored.whole, problem.group.size))


def given_batch_size(problem: Problem) -> int | None:
    """Return the option `batch_size`, or else that of the user's loader."""
    return problem.config.batch_size or problem.train.loader_batch_size


def check_batch_size(problem: Problem, size: int) -> None:
    """Refuse a step of `size` samples that cannot be divided among passes and ranks."""
    train, ranks, passes = problem.train, problem.group.size, problem.config.accumulate
    if size % passes:
        raise CoarsefineError(
            f"A batch of {size} cannot be made of accumulate={passes} equal ones."
        )
    size //= passes
    if train.makes_own_batches and size != train.loader_batch_size:
        raise CoarsefineError(
            f"batch_size is {size}, but train is a DataLoader that makes its own batches of "
            f"{train.loader_batch_size}. Leave batch_size out, or pass the loader's dataset."
        )
    if size < ranks:
        raise CoarsefineError(
            f"A batch of {size} cannot be divided among {ranks} ranks. batch_size counts the "
            "samples of all ranks together: raise it, or use fewer ranks."
        )


def _usual_size(problem: Problem) -> int:
    """Return up to 32, and fewer where samples are large or every cell is a target."""
    cells = math.prod(problem.grid)
    if problem.objective.spec.is_restoration:
        return min(32, max(2, 2**15 // cells))
    if problem.task.spatial:
        return min(32, max(2, 2**17 // cells))
    return min(32, max(4, 2**19 // cells))
