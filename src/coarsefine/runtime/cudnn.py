"""When cuDNN may search for its fastest algorithms: on the shapes that a long stage trains on.

A search takes seconds for one shape of input and saves at most a tenth of a step, and the probe
meets hundreds of shapes. Turning `benchmark` off for those is not enough. torch remembers the
algorithm that it then guesses, and would never search that shape later. It remembers separately for
each value of `deterministic`, so that flag is on outside training steps.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.backends import cudnn

_asked: bool | None = False


@contextmanager
def searches_held_back(asked: bool | None) -> Iterator[None]:
    """Let cuDNN search only within `searching`: always, never, or with None in long stages."""
    global _asked
    must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    before, _asked = _asked, False if must_repeat else asked
    try:
        with _flags(benchmark=False, deterministic=_asked is not False or cudnn.deterministic):
            yield
    finally:
        _asked = before


def searching(is_long: bool) -> AbstractContextManager[None]:
    """Surround passes on the shapes of a stage's steps. A stage is long if it is compiled."""
    if _asked is False:
        return nullcontext()
    return _flags(benchmark=_asked or is_long, deterministic=False)


@contextmanager
def _flags(benchmark: bool, deterministic: bool) -> Iterator[None]:
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = benchmark, deterministic
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before
