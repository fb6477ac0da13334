"""The cache's keys for what is made from files. They change whenever one of those does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from coarsefine.data.disk_cache import FileState, Key
from coarsefine.io import formats

_states: ContextVar[dict[str, list[FileState]] | None] = ContextVar("states", default=None)


@contextmanager
def one_look_at_each_file() -> Iterator[None]:
    """Take each file's state only once, however many keys it is part of."""
    token = _states.set({})
    try:
        yield
    finally:
        _states.reset(token)


def key_of(samples: Sequence[Path], what: str, settings: object = "") -> Key:
    """Return the key of something that is made from these files, or folders that count as one."""
    if (known := _states.get()) is None:
        known = {}
    resolved, states = cache(os.path.realpath), []

    def state_of(file: str) -> FileState:
        # With very many files, pathlib would take longer than the file system.
        folder, separator, name = file.rpartition(os.sep)
        stat = os.stat(file)  # noqa: PTH116
        # A copy may keep a file's size and its time of modification, but not its time of change.
        state = f"{stat.st_size},{stat.st_mtime_ns},{stat.st_ctime_ns}"
        return f"{resolved(folder + separator)}{os.sep}{name}", state

    for sample in samples:
        if (found := known.get(path := str(sample))) is None:
            inner = (
                sorted(sample.rglob("*")) if ".zarr" in path.lower() else formats.data_files(sample)
            )
            found = known[path] = [state_of(path), *(state_of(str(file)) for file in inner)]
        states += found
    return Key.of_files(states, what, settings)
