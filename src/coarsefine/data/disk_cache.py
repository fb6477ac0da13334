"""The cache that outlives a run: a folder of .npy files for each key.

An entry is written under a lock and renamed when it is whole, and is never changed afterwards. So
runs can share it, and one that has it mapped is not disturbed if it is removed. Only its owner can
read it, since it is a copy of data that may be private.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import filelock
import numpy as np

from coarsefine.data.allocator import Allocator
from coarsefine.data.rows import Array, is_channels_last
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.version import __version__

FORMAT_VERSION = 2
INDEX, FINISHED, PARTIAL = "entry.json", ".coarsefine", ".coarsefine-partial"
ENTRY_FILE = re.compile(r"entry\.json|(draft-)?\d+\.npy")
IN_USE = timedelta(minutes=10)
"""An entry that was opened this recently does not make way for another."""
SPARE_DISK = 0.1
"""The share of the disk's free space that an entry must leave."""

Make = Callable[[Allocator], Sequence[Array]]
FileState = tuple[str, str]
"""A file's absolute path, and what changes whenever its content does."""


@dataclass(frozen=True)
class Key:
    source: str
    """The data's path, or the name that its user gave it."""
    what: str
    """What the entry holds, in a few words."""
    settings: str = ""
    """All else that decides the values. Other settings get another entry."""
    stamp: str = ""
    """The state of the files. An entry with another stamp is replaced."""
    data_paths: tuple[str, ...] = ()
    """The paths that the user gave for the data, such as a table's. Clearing those removes it."""

    @classmethod
    def of_files(cls, files: Sequence[FileState], what: str, settings: object = "") -> "Key":
        paths, states = [file[0] for file in files], [file[1] for file in files]
        return cls(
            os.path.commonpath([min(paths), max(paths)]),
            what,
            _digest(["\0".join(paths), settings]),
            _digest(" ".join(states)),
        )

    def given(self, *settings: object) -> "Key":
        """Return the key with further settings."""
        return replace(self, settings=_digest([self.settings, settings]))

    def part(self, what: str) -> "Key":
        return replace(self, what=f"{self.what}, {what}")

    @property
    def state(self) -> list[object]:
        """Another release may decode differently."""
        return [FORMAT_VERSION, __version__, self.stamp]


@dataclass(frozen=True)
class Entry:
    folder: Path
    source: str
    what: str
    size: int
    used: datetime
    data_paths: list[str]
    """The source, and the key's own."""
    is_usable: bool
    """False if it is unfinished, damaged or in an older format."""


class DiskCache:
    def __init__(self, cache_folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = cache_folder / "kept", limit_bytes
        self.data_paths: tuple[str, ...] = ()
        """Those of a key that has none."""

    def open(self, key: Key) -> list[Array] | None:
        """Return an entry's arrays, mapped. Return None if it is missing, stale or damaged."""
        folder = self._folder_of(key)
        try:
            index = json.loads((folder / INDEX).read_bytes())
            if index["state"] != key.state:
                return None
            arrays = []
            for number, channels_last in enumerate(index["channels_last"]):
                array = np.asarray(np.load(folder / f"{number}.npy", mmap_mode="r"))
                arrays.append(np.moveaxis(array, -1, 1) if channels_last else array)
        except (OSError, ValueError, KeyError, TypeError, EOFError):
            return None
        with suppress(OSError):  # A cache that may only be read serves all the same.
            (folder / INDEX).touch()
        return arrays

    def build(self, key: Key, size: int, make: Make) -> bool:
        """Make an entry of about `size` bytes, unless it exists. Return whether it now does.

        If another process is making it, wait for that.
        """
        if self.open(key) is not None:
            return True
        folder = self._folder_of(key)
        partial = folder.with_suffix(PARTIAL)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock(folder, blocking=True):
                if self.open(key) is not None:
                    return True
                _remove(folder)
                _remove(partial)
                if folder.exists() or not self._make_room(size):  # It may be another user's.
                    return False
                try:
                    draft = _Draft(partial)
                    draft.finish(self._completed(key), make(draft))
                    partial.rename(folder)
                finally:
                    _remove(partial)
        except OSError:  # The disk is full, may not be written, or has no locks.
            return False
        return True

    def entries(self) -> list[Entry]:
        """Return all entries, the least recently used first. Unfinished ones count too."""
        found: list[Entry] = []
        for folder in self.folder.glob("*/"):
            with suppress(OSError):  # Another user owns it, or another run has just removed it.
                found += filter(None, [_entry_in(folder)])
        return sorted(found, key=lambda entry: entry.used)

    def remove(self, entries: Iterable[Entry]) -> int:
        """Remove those entries that no process is making. Return the bytes that this frees."""
        freed = 0
        for entry in entries:
            with suppress(filelock.Timeout), self._lock(entry.folder, blocking=False):
                _remove(entry.folder)
                freed += entry.size
        return freed

    def _make_room(self, size: int) -> bool:
        self.remove(entry for entry in self.entries() if not entry.is_usable)
        entries = self.entries()
        over_limit = sum(entry.size for entry in entries) + size - self.limit_bytes
        missing = max(over_limit, size - (1 - SPARE_DISK) * shutil.disk_usage(self.folder).free)
        idle = [entry for entry in entries if datetime.now(UTC) - entry.used > IN_USE]
        if missing > sum(entry.size for entry in idle):
            return False
        while missing > 0 and idle:
            missing -= self.remove([idle.pop(0)])
        return missing <= 0

    def _completed(self, key: Key) -> Key:
        return replace(key, data_paths=key.data_paths or self.data_paths)

    def _folder_of(self, key: Key) -> Path:
        name = _digest([key.source, key.what, key.settings, self._completed(key).data_paths])
        return self.folder / f"{name}{FINISHED}"

    def _lock(self, folder: Path, blocking: bool) -> filelock.BaseFileLock:
        # A soft lock would outlive a killed build.
        return filelock.FileLock(
            folder.with_suffix(".lock"), blocking=blocking, fallback_to_soft=False
        )


class _Draft(Allocator):
    """An entry in the making. What it allocates is already in its file."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700)
        self._folder = folder
        self._mapped: list[tuple[Path, np.memmap]] = []

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        path = self._folder / f"draft-{len(self._mapped)}.npy"
        array = np.lib.format.open_memmap(path, "w+", dtype, shape)
        if hasattr(os, "posix_fallocate"):
            with path.open("r+b") as file:  # A full disk would otherwise kill the process later.
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        self._mapped.append((path, array))
        return np.asarray(array)

    def finish(self, key: Key, arrays: Sequence[Array]) -> None:
        """Leave `arrays` and the index on the disk, and nothing else."""
        channels_last = [is_channels_last(array) for array in arrays]
        for number, (array, moved) in enumerate(zip(arrays, channels_last, strict=True)):
            target = self._folder / f"{number}.npy"
            array = np.moveaxis(array, 1, -1) if moved else array
            for path, mapped in self._mapped:
                if (mapped.ctypes.data, mapped.shape) == (array.ctypes.data, array.shape):
                    mapped.flush()
                    path.rename(target)
                    break
            else:
                np.save(target, array)
        for path, _ in self._mapped:
            path.unlink(missing_ok=True)
        index = {
            "format_version": FORMAT_VERSION,
            "source": key.source,
            "data_paths": key.data_paths,
            "what": key.what,
            "state": key.state,
            "channels_last": channels_last,
        }
        (self._folder / INDEX).write_text(json.dumps(index))
        for path in self._folder.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _entry_in(folder: Path) -> Entry | None:
    """Return the entry in a folder, if the folder's name or its index shows that it is ours."""
    if folder.is_symlink() or not re.fullmatch("[0-9a-f]{24}", folder.stem):
        return None
    files = [file.stat() for file in folder.iterdir() if ENTRY_FILE.fullmatch(file.name)]
    size = sum(file.st_size for file in files)
    used = datetime.fromtimestamp(max(file.st_mtime for file in (folder.stat(), *files)), UTC)
    try:
        index = json.loads((folder / INDEX).read_bytes())
        source, what, version = str(index["source"]), str(index["what"]), index["state"][0]
        is_usable = folder.suffix == FINISHED and version >= FORMAT_VERSION
        paths = [source, *map(str, index.get("data_paths", []))]
    except (OSError, ValueError, LookupError, TypeError):
        if folder.suffix not in (FINISHED, PARTIAL):
            return None
        source, what, paths, is_usable = "(unfinished)", "is being made, or is damaged", [], False
    return Entry(folder, source, what, size, used, paths, is_usable)


def _digest(value: object) -> str:
    """Return a hash of nested values. An array counts in full, and not by its shortened text."""

    def spelled_out(array: Array) -> tuple[object, ...]:
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()

    text = ascii(map_leaves(np.ndarray, spelled_out, value))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _remove(folder: Path) -> None:
    """Remove an entry's files, and its folder unless something else has been put there."""
    with suppress(OSError):
        for file in folder.iterdir():
            if ENTRY_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()
