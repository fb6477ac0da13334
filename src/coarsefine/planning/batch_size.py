"""The batch size, which counts the samples of all ranks together."""

import math
from typing import NamedTuple

from coarsefine.errors import CoarsefineError
from coarsefine.executors.replica import Replica
from coarsefine.planning.pretraining import is_pretrained
from coarsefine.tasks.problem import Problem

WINDOWS, LARGEST = 8, 32
BATCH_VALUES = 2**28
"""A default batch is enlarged only as long as its forward pass computes no more values."""
FEWEST_STEPS = 50
"""And only as long as the budget buys this many steps at full resolution."""


class BatchSizes(NamedTuple):
    step: int
    """The samples of one optimizer step, with all that is accumulated."""
    whole: int
    """How many whole samples one pass takes, as in probing and evaluation."""
    counts_windows: bool = False
    """Whether `step` is a number of windows."""


def choose_batch_sizes(
    problem: Problem, counts_windows: bool, usual: int | None = None
) -> BatchSizes:
    """Return the sizes that were asked for, or else the `usual` number of whole samples."""
    train, usual = problem.train, max(usual or _size_by_cells(problem), 2 * problem.group.size)
    size = given_batch_size(problem) or (
        max(WINDOWS, 2 * problem.group.size) if counts_windows else usual
    )
    if train.makes_own_batches:
        whole = size
    elif counts_windows:  # One sample has room for many windows.
        whole = min(size, train.largest_batch, usual)
    else:
        whole = size = min(size, train.largest_batch)
    step = size * problem.config.accumulate
    check_batch_size(problem, step)
    return BatchSizes(step, max(whole, problem.group.size), counts_windows)


def resumed_batch_sizes(problem: Problem, stored: BatchSizes) -> BatchSizes:
    """Return a run's stored sizes, or another that the user gives, which the run will refuse."""
    given, passes = given_batch_size(problem), problem.config.accumulate
    most = problem.train.largest_batch
    if given and stored.step not in (given * passes, min(given, most) * passes):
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


def usual_batch_size(problem: Problem, replica: Replica) -> tuple[int, str]:
    """Return the default number of whole samples in a batch, and the reason for it."""
    size, budget = _size_by_cells(problem), problem.config.budget
    if problem.task.is_dense:
        return size, "every cell is a target, so few samples are enough"
    if size == LARGEST:
        return size, "the usual size, or all samples if there are fewer"
    if not (problem.config.optimizer_info.wants_large_batches or is_pretrained(problem)):
        return size, "the samples are large"
    samples = math.inf
    if budget.timed and problem.device.type == "cpu":  # Elsewhere that time is of a cold pass.
        samples = budget.amount / replica.sample_seconds * problem.group.size
    elif budget.unit == "epochs":
        samples = budget.amount * problem.train.epoch_size
    by_memory, by_budget = BATCH_VALUES / max(1, replica.head.work), samples / FEWEST_STEPS
    most = min(LARGEST, by_memory, by_budget / problem.config.accumulate)
    size = max(size, 2 ** int(math.log2(max(1, most))))
    if size == LARGEST:
        return size, "with one target a sample, a smaller batch would be too noisy"
    if by_budget < by_memory:
        return size, "larger ones would leave the budget too few steps"
    return size, "larger ones would take much memory"


def _size_by_cells(problem: Problem) -> int:
    """Return up to 32, and fewer where samples are large or every cell is a target."""
    cells = math.prod(problem.grid)
    if problem.task.tied_to_cells:
        return min(LARGEST, max(2, 2**15 // cells))
    if problem.task.is_dense:
        return min(LARGEST, max(2, 2**17 // cells))
    return min(LARGEST, max(4, 2**19 // cells))
