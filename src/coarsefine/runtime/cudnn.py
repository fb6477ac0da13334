"""When cuDNN may search for its fastest algorithms: only on the shapes that a stage trains on.

A search times every algorithm on one shape, and the probe meets hundreds of shapes. Turning
`benchmark` off for those is not enough. torch remembers the algorithm that it then guesses, and
would never search that shape later. It remembers separately for each value of `deterministic`, so
all that is not to be searched runs with that flag on.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.backends import cudnn

_is_held_back = False


@contextmanager
def searches_held_back(allowed: bool) -> Iterator[None]:
    """Let cuDNN search only within `searching`, and only if that is `allowed`."""
    global _is_held_back
    must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    before, _is_held_back = _is_held_back, allowed and not must_repeat
    try:
        with _flags(benchmark=False, deterministic=_is_held_back or cudnn.deterministic):
            yield
    finally:
        _is_held_back = before


def searching() -> AbstractContextManager[None]:
    """Surround passes on the shapes of a stage's steps."""
    return _flags(benchmark=True, deterministic=False) if _is_held_back else nullcontext()


@contextmanager
def _flags(benchmark: bool, deterministic: bool) -> Iterator[None]:
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = benchmark, deterministic
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before
