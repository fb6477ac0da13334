"""The cache: memory while its budget lasts, then disk. With a `Key`, an entry outlives the run.

All that a run caches is taken from this one budget. The ranks of a machine share one copy of the
arrays.
"""

import json
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import psutil
from numpy.typing import DTypeLike

from coarsefine.config.tuning import Tuning
from coarsefine.data.allocator import Allocator
from coarsefine.data.disk_cache import SPARE_DISK, DiskCache, Key, Make
from coarsefine.data.rows import Array, is_channels_last
from coarsefine.errors import CoarsefineError, warn
from coarsefine.runtime.distributed import (
    SINGLE_PROCESS,
    machine_group,
    process_group,
)

REMEDY = "Point COARSEFINE_CACHE at a disk with room, or turn the cache off."
LARGE = 10**9
T = TypeVar("T")


class Store(Allocator):
    """Arrays on disk or shared are nameless files, gone with the job, unless they have a `Key`."""

    def __init__(
        self,
        memory_gb: float | None = None,
        folder: str | None = None,
        disk_gb: float = 0,
    ) -> None:
        self.free_bytes = usable_memory() // 2 if memory_gb is None else int(memory_gb * 1e9)
        """The bytes that are left of the memory budget."""
        self.folder = Path(
            folder
            or os.environ.get("COARSEFINE_CACHE")
            or platformdirs.user_cache_dir("coarsefine")
        )
        self.disk = DiskCache(self.folder, int(disk_gb * 1e9)) if disk_gb else None
        self.machine = SINGLE_PROCESS
        """The ranks that share its arrays."""
        self._values: dict[Hashable, Any] = {}
        self._writers: list[threading.Thread] = []
        self._descriptors: dict[int, int] = {}
        """The open file behind each mapped array, by the array's address."""

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        size = max(1, math.prod(shape) * dtype.itemsize)
        if size > self.free_bytes:
            return self._mapped(self._on_disk(size), shape, dtype)
        if self.machine.size == 1:
            array = np.empty(shape, dtype)
        else:
            # Unlike a file in /dev/shm, this needs no room set aside for a container.
            descriptor = os.memfd_create("coarsefine")
            os.ftruncate(descriptor, size)
            array = self._mapped(descriptor, shape, dtype)
        self.free_bytes -= size
        weakref.finalize(array, self._release, size)
        return array

    def cached(self, name: Hashable, make: Callable[[], T], required: bool = False) -> T:
        """Return what `make` returns, and hold it in this process's memory if the budget allows.

        The value has `nbytes`, or is a list of such. A `required` one is held in any case.
        """
        if name in self._values:
            value: T = self._values[name]
            return value
        value = make()
        parts: list[Any] = value if isinstance(value, list) else [value]
        size = self.machine.size * sum(part.nbytes for part in parts)
        if required or size <= self.free_bytes:
            self._values[name] = value
            self.free_bytes -= size
        return value

    def has_room(self, size: int) -> bool:
        """Return whether an array of `size` bytes fits in memory or on the disk."""
        return size <= self.free_bytes or size <= (1 - SPARE_DISK) * self.free_on_disk()

    def cached_arrays(self, key: Key, size: int, make: Make) -> list[Array]:
        """Return the arrays from `make`, which take about `size` bytes, or those that it once made.

        The ranks of a machine call it together.
        """
        if self.disk is not None:
            is_cached = self.machine.run_on_leader(lambda: self.save(key, size, make))
            if arrays := self.open_cached(key) if is_cached else None:
                return arrays
            if size > LARGE and self.machine.is_leader:
                warn(
                    f"The {key.what} of {key.source} take {size / 1e9:.1f} GB, and are not cached "
                    "for the next run. Raise cache_limit_gb, or point COARSEFINE_CACHE at a disk "
                    "with room."
                )
        return self.share_arrays(lambda: make(self))

    def open_cached(self, key: Key) -> list[Array] | None:
        """Return an entry of the disk cache, if all ranks of the machine can open it."""
        arrays = None if self.disk is None else self.disk.open(key)
        return arrays if all(self.machine.all_gather(arrays is not None)) else None

    def remembered(self, key: Key, find: Callable[[], Any]) -> Any:
        """Return what `find` returns or once returned, as it comes back from JSON."""
        [text] = self.cached_arrays(
            key, 0, lambda _: [np.frombuffer(json.dumps(find()).encode(), np.uint8)]
        )
        return json.loads(text.tobytes())

    def save(self, key: Key, size: int, make: Make) -> bool:
        """Write the arrays from `make` for later runs. Return whether the disk had room."""
        return self.disk is not None and self.disk.build(key, size, make)

    def save_later(self, key: Key, array: Array) -> None:
        """Write a finished array to the disk cache, while training goes on."""
        if self.disk is not None and self.machine.is_leader:
            arguments = key, array.nbytes, lambda _: [array]
            self._writers.append(threading.Thread(target=self.save, args=arguments))
            self._writers[-1].start()

    def finish_writing(self) -> None:
        while self._writers:
            self._writers.pop().join()

    def share_arrays(self, make: Callable[[], Sequence[Array]]) -> list[Array]:
        """Return the arrays from `make`. One rank of a machine makes them, and all map them."""
        if self.machine.size == 1:
            return list(make())
        arrays: list[Array] = []

        def publish() -> list[tuple[Any, ...]]:
            arrays.extend(map(self._shareable, make()))
            files = [f"/proc/{os.getpid()}/fd/{self._descriptors[a.ctypes.data]}" for a in arrays]
            return [(f, a.shape, a.dtype, a.strides) for f, a in zip(files, arrays, strict=True)]

        handles = self.machine.run_on_leader(publish)
        if not self.machine.is_leader:
            for path, shape, dtype, strides in handles:
                with Path(path).open("r+b") as file:
                    arrays.append(np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0), 0, strides))
        self.machine.all_gather(None)  # The files must stay open until every rank has them.
        return arrays

    def free_on_disk(self) -> int:
        """Return the free bytes on the disk of the cache folder, which need not exist yet."""
        folder = self.folder.absolute()
        return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free

    def _shareable(self, array: Array) -> Array:
        if array.ctypes.data in self._descriptors:
            return array
        copy = self.allocate(array.shape, array.dtype, is_channels_last(array))
        copy[...] = array
        return copy

    def _release(self, size: int) -> None:
        self.free_bytes += size

    def _mapped(self, descriptor: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array: Array = np.ndarray(shape, dtype, mmap.mmap(descriptor, 0))
        self._descriptors[array.ctypes.data] = descriptor
        weakref.finalize(array, self._close, array.ctypes.data)
        return array

    def _close(self, address: int) -> None:
        os.close(self._descriptors.pop(address))

    def _on_disk(self, size: int) -> int:
        """Return the descriptor of a new nameless file of `size` bytes."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if size > self.free_on_disk():
                raise CoarsefineError(
                    f"The cache needs {size / 1e9:.1f} GB, which fits neither in memory nor in "
                    f"{self.folder}. {REMEDY}"
                )
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):
                    # A mapped file that meets a full disk later would kill the process.
                    os.posix_fallocate(file.fileno(), 0, size)
                return os.dup(file.fileno())
        except OSError as error:
            raise CoarsefineError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. {REMEDY}"
            ) from error


_stores_of_run: ContextVar[list[Store]] = ContextVar("stores_of_run")


@contextmanager
def one_store() -> Iterator[None]:
    """Make `open_store` return one store throughout a run, so that all its parts share a budget."""
    token = _stores_of_run.set([])
    try:
        yield
    finally:
        _stores_of_run.reset(token)


def open_store(tuning: Tuning) -> Store:
    """Return the store that the ranks of this machine share. All ranks call it together."""
    opened = _stores_of_run.get([])
    if not opened:
        disk_gb = tuning.cache_limit_gb if tuning.cache else 0
        opened.append(Store(tuning.cache_gb, tuning.cache_dir, disk_gb=disk_gb))
    # All ranks of a pipeline read the data together, and then the first trains on it alone.
    opened[0].machine = machine_group(process_group(tuning))
    return opened[0]


def open_cache(tuning: Tuning) -> Store | None:
    """Return the store for decoded samples and levels, or None if the cache is off."""
    return open_store(tuning) if tuning.cache else None


def usable_memory() -> int:
    """Return the free memory in bytes, or a lower limit set by a container or a scheduler."""
    usable = int(psutil.virtual_memory().available)
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                usable = min(usable, int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return usable
