"""Work on other threads, for reading and decoding, which release the interpreter."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 16
BYTES_AT_ONCE = 2**29


def threads_for(item_bytes: int) -> int:
    """Return how many items of this size to work on at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, MOST_THREADS, BYTES_AT_ONCE // max(1, item_bytes)))


def map_ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int, pool: Executor | None = None
) -> Generator[R, None, None]:
    """Yield each item's result in order, while `threads`, or a `pool`, work on the next few."""
    pending: deque[Future[R]] = deque()
    pool = pool or ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()
