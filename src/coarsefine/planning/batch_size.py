"""The batch size, which counts the samples of all ranks together."""

import math

from coarsefine.errors import CoarsefineError
from coarsefine.tasks.problem import Problem

WINDOWS = 8


def choose_batch_sizes(problem: Problem, windowed: bool) -> tuple[int, int]:
    """The samples of an optimizer step, and how many whole samples one pass takes.

    As asked. Otherwise up to 32, and fewer where samples are large or every cell is a target.
    """
    train, cells, least = problem.train, math.prod(problem.grid), 2 * problem.group.size
    usual = min(32, max(2, 2**17 // cells) if problem.task.spatial else max(4, 2**19 // cells))
    if problem.feed.recipe.corruption is not None:
        usual = min(32, max(2, 2**15 // cells))
    size = problem.feed.recipe.batch_size or train.loader_batch_size
    size = size or max(WINDOWS if windowed else usual, least)
    if train.makes_own_batches:
        whole = size
    else:
        whole = min(size, train.count, max(usual, least) if windowed else size)
        size = size if windowed else whole  # One sample has room for many windows.
    size *= problem.feed.recipe.accumulate
    check_batch_size(problem, size)
    return size, max(whole, problem.group.size)


def check_batch_size(problem: Problem, size: int) -> None:
    train, ranks = problem.train, problem.group.size
    if size % (passes := problem.feed.recipe.accumulate):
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
