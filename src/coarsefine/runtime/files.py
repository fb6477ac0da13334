"""Writing files so that a reader finds the old one or the new one, never a part."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from coarsefine.errors import CoarsefineError

PARTIAL, LOCK = ".coarsefine.partial", ".lock"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # A kill may have left one.
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CoarsefineError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing to `folder`. The lock ends with this one, even if killed.

    A read-only folder, or a file system that has no locks, is used without.
    """
    file = folder / LOCK
    if file.is_symlink() or file.is_dir() or (file.exists() and file.stat().st_size):
        raise foreign_file_error(file, "a run")  # Locking would empty it.
    # A soft lock would outlive a killed run, and stop it from being resumed.
    lock = filelock.FileLock(file, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise CoarsefineError(
            f"Another process is writing to {folder}. Wait for it to end, or choose another folder."
        ) from error
    except OSError:
        pass
    try:
        yield
    finally:
        lock.release()


def foreign_file_error(path: Path, writer: str) -> CoarsefineError:
    """Return the error for a user's file that is in the way of one that `writer` makes."""
    return CoarsefineError(
        f"{path} was not written by {writer}, and {writer} would replace it. Choose another "
        "folder, or move the file away."
    )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Read one of our JSON files, unless its `format_version` is newer than we know."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CoarsefineError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise CoarsefineError(f"{path} was not written by coarsefine. Choose another folder.")
    if stored["format_version"] > newest_version:
        raise CoarsefineError(f"{path} is from a newer coarsefine. Upgrade to open it.")
    return stored


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
