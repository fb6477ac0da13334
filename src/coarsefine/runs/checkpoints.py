"""The checkpoint file: written atomically, and read without running any code."""

import io
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from coarsefine.errors import CoarsefineError, describe, warn
from coarsefine.runs.migrations import CHECKPOINT_VERSION, migrate
from coarsefine.runtime.files import atomic_write

MAPPED_BYTES = 2**30
"""A larger file is mapped and not read: its auxiliary variables may not fit in memory."""


@dataclass(frozen=True)
class CheckpointWriter:
    path: Path
    identity: dict[str, Any]

    def save(self, state: dict[str, Any]) -> None:
        """Write a checkpoint and keep the one before. The disk never holds more than two."""
        previous = previous_of(self.path)
        previous.unlink(missing_ok=True)
        with atomic_write(self.path) as file:
            try:
                torch.save(
                    {"format_version": CHECKPOINT_VERSION, "identity": self.identity, **state}, file
                )
            except RuntimeError as error:
                # torch reports a failed write as an error of its own.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise
            with suppress(OSError):  # There is none yet, or the file system has no links.
                previous.hardlink_to(self.path)

    def load(self) -> dict[str, Any]:
        return load_checkpoint(self.path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the newest checkpoint that is whole, in today's format."""
    try:
        return _read(path)
    except CoarsefineError:
        raise
    except (OSError, MemoryError) as error:
        raise CoarsefineError(
            f"The checkpoint {path} cannot be read now: {describe(error)}. Try again, or "
            "remove it to go on from the one before."
        ) from error
    except Exception as error:
        damage = f"The checkpoint {path} cannot be read: {describe(error)}."
    try:
        state = _read(previous_of(path))
    except Exception as error:
        raise CoarsefineError(
            f"{damage} Restore it from a copy, or start again with overwrite."
        ) from error
    previous_of(path).replace(path)
    warn(f"{damage} Going on from the one before.")
    return state


def previous_of(path: Path) -> Path:
    return path.with_suffix(".previous.pt")


def check_storable(state: object, owner: str) -> None:
    """Refuse, before training, a state that could be saved but never read back."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except Exception as error:
        raise CoarsefineError(
            f"{owner} cannot go into a checkpoint. It may hold only tensors and Python's own "
            "types. Convert NumPy numbers with float(), and arrays with torch.from_numpy()."
        ) from error


def _read(path: Path) -> dict[str, Any]:
    # torch stores a checksum for each tensor, and does not look at it.
    with zipfile.ZipFile(path) as archive:
        if (member := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {member} is wrong")
    large = path.stat().st_size > MAPPED_BYTES
    return migrate(dict(torch.load(path, "cpu", weights_only=True, mmap=large)), path)
