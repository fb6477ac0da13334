"""Room for cached arrays: memory while the budget lasts, then the disk."""

import math
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import psutil
from numpy.typing import DTypeLike, NDArray

from coarsefine.errors import CoarsefineError

Array = NDArray[Any]


class Store:
    """Hands out arrays. Those on disk are nameless files that vanish with the process."""

    def __init__(self, memory_gb: float | None = None, folder: str | None = None) -> None:
        self.room = _usable_memory() // 2 if memory_gb is None else int(memory_gb * 1e9)
        self.folder = Path(
            folder
            or os.environ.get("COARSEFINE_CACHE")
            or platformdirs.user_cache_dir("coarsefine")
        )

    def allocate(
        self, shape: tuple[int, ...], dtype: DTypeLike, channels_last: bool = False
    ) -> Array:
        """An unfilled array of `shape`. With `channels_last`, axis 1 varies fastest in memory."""
        if channels_last:
            return np.moveaxis(self.allocate((shape[0], *shape[2:], shape[1]), dtype), -1, 1)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self.room:
            return self._on_disk(shape, dtype, size)
        array = np.empty(shape, dtype)
        self.room -= size
        weakref.finalize(array, self._give_back, size)
        return array

    def _give_back(self, size: int) -> None:
        self.room += size

    def _on_disk(self, shape: tuple[int, ...], dtype: DTypeLike, size: int) -> Array:
        remedy = "Point COARSEFINE_CACHE at a disk with room, or turn the cache off."
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if size > shutil.disk_usage(self.folder).free:
                raise CoarsefineError(
                    f"The cache needs {size / 1e9:.1f} GB, which fits neither in memory nor in "
                    f"{self.folder}. {remedy}"
                )
            with tempfile.TemporaryFile(dir=self.folder) as file:
                if hasattr(os, "posix_fallocate"):
                    # A mapped file that meets a full disk later would kill the process.
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, dtype, "w+", shape=shape)
        except OSError as error:
            raise CoarsefineError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. {remedy}"
            ) from error


def is_channels_last(array: Array) -> bool:
    return array.ndim > 2 and array.shape[1] > 1 and array.strides[1] == array.itemsize


def take(array: Array, rows: Array) -> Array:
    """A copy of some samples, laid out in memory as `array` is."""
    if is_channels_last(array):
        return np.moveaxis(np.moveaxis(array, 1, -1)[rows], -1, 1)
    return np.asarray(array[rows])


def _usable_memory() -> int:
    """Free memory, or less where a container or a batch scheduler has set a limit."""
    usable = int(psutil.virtual_memory().available)
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                usable = min(usable, int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return usable
