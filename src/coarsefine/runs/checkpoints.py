"""The checkpoint file: written atomically, and read without running any code."""

import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from coarsefine.errors import CoarsefineError, describe, warn
from coarsefine.plans import STORED_NAMES
from coarsefine.runs.description import RunDescription
from coarsefine.runs.migrations.checkpoints import (
    CHECKPOINT_VERSION,
    load_released,
    migrate,
    remove_prefixes,
    replica_states,
)
from coarsefine.runs.paths import previous_of
from coarsefine.runtime import serialization
from coarsefine.runtime.files import atomic_write
from coarsefine.surgery.state import tensors
from coarsefine.surgery.wrappers import matching_names

MAPPED_BYTES = 2**30
"""A larger file is mapped and not read: its auxiliary variables may not fit in memory."""


@dataclass(frozen=True)
class CheckpointWriter:
    path: Path
    run: RunDescription

    def save(self, state: dict[str, Any]) -> None:
        """Write a checkpoint and keep the one before. The disk never holds more than two."""
        header = {"format_version": CHECKPOINT_VERSION, "run": asdict(self.run)}
        header["identity"] = self.run.identity()
        previous = previous_of(self.path)
        previous.unlink(missing_ok=True)
        with atomic_write(self.path) as file:
            try:
                serialization.save(header | state, file)
            except serialization.UnstorableError as error:
                raise _unstorable("The run's state", error) from error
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


def match_names(checkpoint: dict[str, Any], model: nn.Module) -> RunDescription:
    """Make a checkpoint name tensors and layers as `model` does, and return its run.

    A plan has the names of the model that it was made for, which may have had other wrappers.
    """
    remove_prefixes(checkpoint, model)
    own = dict(model.named_modules()) | tensors(model)

    def renamed(names: Collection[str]) -> tuple[str, ...]:
        return tuple(matching_names(names, own).values())

    for stage in checkpoint["course"]["plan"]:
        stage |= {key: renamed(stage[key]) for key in ("top", "trained") if key in stage}
        if pipeline := stage.get(STORED_NAMES["pipeline"]):
            pipeline["cuts"] = renamed(pipeline["cuts"])
    for replica in replica_states(checkpoint):
        frozen = replica["frozen_head"]
        replica["frozen_head"] = dict(zip(renamed(frozen), frozen.values(), strict=True))
    return RunDescription.from_dict(checkpoint["run"])


def check_storable(state: object, owner: str, initial: object = None) -> None:
    """Refuse, before training, a state that could not be read back into the `initial` one."""
    try:
        stored = serialization.round_trip(state)
        if initial is not None:
            serialization.filled(stored, initial)
    except Exception as error:
        raise _unstorable(owner, error) from error


def _unstorable(owner: str, error: Exception) -> CoarsefineError:
    cause = error if isinstance(error, serialization.UnstorableError) else describe(error)
    return CoarsefineError(
        f"{owner} cannot go into a checkpoint: {cause}. Keep it as tensors, NumPy arrays or "
        "Python's own types, or train without out."
    )


def _read(path: Path) -> dict[str, Any]:
    # torch stores a checksum for each tensor, and does not look at it.
    with zipfile.ZipFile(path) as archive:
        if (member := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {member} is wrong")
    large = path.stat().st_size > MAPPED_BYTES
    return migrate(dict(load_released(path, mmap=large)), path)
