"""The files of a run. docs/runs.md describes the format."""

import base64
import io
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml
from torch import nn

from coarsefine.errors import CoarsefineError, describe
from coarsefine.runs import ownership
from coarsefine.runs.migrations.checkpoints import (
    load_released,
    migrate_weights,
    wrote_unmarked_weights,
)
from coarsefine.runs.migrations.records import migrate_config, migrate_summary
from coarsefine.runs.paths import RunPaths
from coarsefine.runtime import serialization
from coarsefine.runtime.files import (
    LOCK,
    atomic_write,
    foreign_file_error,
    read_json,
    to_json,
    write_json,
    write_text,
)
from coarsefine.surgery.state import State
from coarsefine.surgery.state_dicts import copy_of_state, load_state
from coarsefine.training.events import Event

FORMAT_VERSION, WEIGHTS_FORMAT = 1, 2
EXTRA_STATE = "extra_state"
"""Where model.safetensors has the entries that it cannot hold as tensors."""
EXTRA_TENSOR, METADATA_BYTES = "__extra_state__", 2**25
"""The file's metadata has a limit, so larger extra state goes into a tensor of bytes."""


class RunFolder(RunPaths):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self._files: dict[Path, Callable[[Path], bool | None]] = {
            self.summary: ownership.is_summary,
            self.previous_checkpoint: ownership.is_checkpoint,
            self.checkpoint: ownership.is_checkpoint,
            self.weights: self._is_weights,
            self.report: ownership.is_report,
            self.events: ownership.is_events,
            self.split: lambda path: None,
            self.config: ownership.is_config,
        }
        """Each file with the test of whether a run wrote it, in the order of their removal."""

    def has_been_used(self) -> bool:
        """Return whether a run has begun to write here."""
        return (self.path / LOCK).exists() or self.checkpoint.exists()

    def has_finished(self) -> bool:
        return self.summary.exists() and self.weights.exists()

    def failures(self) -> set[str]:
        """Return which of the events "diverged" and "damaged" the log ends with."""
        found = set()
        with suppress(OSError, ValueError, LookupError, TypeError):
            for line in reversed(self.events.read_bytes().splitlines()):
                if (kind := json.loads(line)["event"]) not in ("diverged", "damaged"):
                    break
                found.add(kind)
        return found

    def recover_checkpoint(self) -> bool:
        """Replace a missing checkpoint with the previous one. Return whether there is one."""
        if self.previous_checkpoint.exists() and not self.checkpoint.exists():
            self.previous_checkpoint.replace(self.checkpoint)
        return self.checkpoint.exists()

    def check_free(self, resume: bool, overwrite: bool) -> None:
        """Refuse to write over a run unasked, and ever to write over a file that is no run's."""
        if resume and overwrite:
            raise CoarsefineError("Choose one of resume and overwrite.")
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise CoarsefineError(f"{self.path} is a file. Choose a folder for the run.")
        foreign = self._foreign_files()
        if resume and self.has_finished() and self.summary not in foreign:
            # Nothing is written, unless the previous checkpoint takes the place of the last.
            pair = self.checkpoint, self.previous_checkpoint
            foreign = [file for file in foreign if file in pair and pair[1].exists()]
        if foreign:
            raise foreign_file_error(foreign[0], "a run")
        ours = {file.name for file in self._files if file.exists()}
        if overwrite or not ours or (resume and (self.has_checkpoint() or self.has_finished())):
            return
        # A run that died before its first checkpoint has nothing to lose.
        if resume and ours <= {self.config.name, self.split.name, self.events.name}:
            return
        if resume:
            raise CoarsefineError(
                f"{self.path} has no {self.checkpoint.name} to resume from. "
                "Choose another folder, or start again with overwrite."
            )
        raise CoarsefineError(
            f"{self.path} already holds a run ({', '.join(sorted(ours))}). Choose another folder, "
            "continue it with resume (--resume), or replace it with overwrite (--overwrite)."
        )

    def _foreign_files(self) -> list[Path]:
        """Return the files that have the name of a run's file, and are not known to be one."""
        verdicts: dict[Path, bool | None] = {}
        for file, is_ours in self._files.items():
            if file.exists() or file.is_symlink():
                try:
                    verdicts[file] = is_ours(file)
                except OSError:
                    verdicts[file] = False
        # A run takes the lock and writes its config before anything else.
        has_begun = verdicts.get(self.config, False) is None and (self.path / LOCK).exists()
        holds_run = has_begun or any(verdicts.values())
        return [
            file for file, ours in verdicts.items() if not (holds_run if ours is None else ours)
        ]

    def _is_weights(self, path: Path) -> bool | None:
        if (verdict := ownership.is_weights(path)) is not False:
            return verdict
        return None if wrote_unmarked_weights(self.summary, self.events) else False

    def remove_run(self) -> None:
        """Remove an earlier run's files, and no others."""
        for file in self._files:
            if file.exists():
                file.unlink()

    def write_config(self, config: dict[str, Any]) -> None:
        plain = json.loads(to_json({"format_version": FORMAT_VERSION, **config}))
        write_text(self.config, yaml.safe_dump(plain, sort_keys=False, default_flow_style=None))

    def write_events(self, events: list[Event]) -> None:
        write_text(self.events, "".join(to_json(event) + "\n" for event in events))

    def append(self, event: Event) -> None:
        try:
            with self.events.open("a", encoding="utf-8") as file:
                file.write(to_json(event) + "\n")
        except OSError as error:
            raise CoarsefineError(
                f"Cannot write {self.events}: {error.strerror}. Free some space, then resume."
            ) from error

    def write_weights(self, model: nn.Module) -> None:
        """Write the model's state. What safetensors cannot hold goes into the file's metadata."""
        state, metadata = copy_of_state(model), dict(ownership.WRITER)
        tensors = {
            name: state.pop(name).as_subclass(torch.Tensor).contiguous()
            for name in list(state)
            if _suits_safetensors(name, state[name])
        }
        if state:
            serialization.save(state, content := io.BytesIO())
            if content.tell() <= METADATA_BYTES:
                metadata[EXTRA_STATE] = base64.b64encode(content.getvalue()).decode()
            else:
                tensors[EXTRA_TENSOR] = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)
        with atomic_write(self.weights) as file:
            file.write(safetensors.torch.save(tensors, metadata))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(
            self.summary,
            {"format_version": FORMAT_VERSION, **summary, "weights_format": WEIGHTS_FORMAT},
        )
        self.previous_checkpoint.unlink(missing_ok=True)

    def read_events(self) -> list[Event]:
        """Return the log as far as it can be read. The run's results do not depend on it."""
        events = []
        with suppress(OSError, ValueError):
            for line in self.events.read_bytes().splitlines():
                events.append(json.loads(line))
        return events

    def read_config(self) -> dict[str, Any]:
        try:
            return migrate_config(dict(yaml.safe_load(self.config.read_bytes())))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise CoarsefineError(
                f"Cannot read {self.config}: {describe(error)}. Restore it from a copy."
            ) from error

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.exists():
            if self.checkpoint.exists():
                raise CoarsefineError(f"The run in {self.path} has not finished. Resume it first.")
            raise CoarsefineError(f"{self.path} holds no run. Give the folder that train wrote.")
        return migrate_summary(read_json(self.summary, FORMAT_VERSION))

    def read_weights(self, model: nn.Module) -> State:
        """Return the run's weights, under the names that `load_state` takes for `model`."""
        try:
            state: State = safetensors.torch.load_file(self.weights)
            with safetensors.safe_open(self.weights, "pt") as file:
                metadata = file.metadata() or {}
            content = base64.b64decode(metadata.get(EXTRA_STATE, ""))
            if EXTRA_TENSOR in state:
                content = state.pop(EXTRA_TENSOR).numpy().tobytes()
            if content:
                state |= load_released(io.BytesIO(content))
        except Exception as error:
            raise CoarsefineError(
                f"Cannot load {self.weights}: {describe(error)}. Restore it from a copy."
            ) from error
        is_marked = ownership.WRITER.items() <= metadata.items()
        return state if is_marked else migrate_weights(state, model)

    def load_weights(self, model: nn.Module, weights: State | None = None) -> None:
        """Give the model all of the run's weights, or only those `weights`."""
        state = self.read_weights(model) if weights is None else weights
        try:
            load_state(model, state, strict=weights is None)
        except Exception as error:
            detail = " ".join(str(error).split())[:300]
            raise CoarsefineError(
                f"Cannot load {self.weights} into the model: {detail}. "
                "Use the model that the run was trained with."
            ) from error


def _suits_safetensors(name: object, value: object) -> bool:
    if not (isinstance(name, str) and isinstance(value, torch.Tensor)):
        return False
    if value.layout != torch.strided or value.is_quantized:
        return False
    try:
        safetensors.torch.load(safetensors.torch.save({name: torch.empty(1, dtype=value.dtype)}))
    except Exception:  # Which types it has depends on its version.
        return False
    return True
