"""The files of a run. docs/runs.md describes the format."""

import base64
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml
from torch import nn

from coarsefine.errors import CoarsefineError, describe
from coarsefine.runs.checkpoints import previous_of
from coarsefine.runtime.files import (
    LOCK,
    PARTIAL,
    atomic_write,
    read_json,
    to_json,
    write_json,
    write_text,
)
from coarsefine.surgery.extra_state import extra_states
from coarsefine.surgery.state import cpu_copy
from coarsefine.training.events import Event

FORMAT_VERSION = 1
EXTRA_STATE = "extra_state"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.events = self.path / "events.jsonl"
        self.checkpoint = self.path / "checkpoint.pt"
        self.weights = self.path / "model.safetensors"
        self.report = self.path / "report.html"
        self.summary = self.path / "summary.json"
        """Written last: a run has finished if and only if it has one."""
        self._files = (
            self.summary,
            previous_of(self.checkpoint),
            self.checkpoint,
            self.weights,
            self.report,
            self.events,
            self.config,
        )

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
        if previous_of(self.checkpoint).exists() and not self.checkpoint.exists():
            previous_of(self.checkpoint).replace(self.checkpoint)
        return self.checkpoint.exists()

    def check_free(self, resume: bool, overwrite: bool) -> None:
        """Refuse to write over anything unasked."""
        if resume and overwrite:
            raise CoarsefineError("Choose one of resume and overwrite.")
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise CoarsefineError(f"{self.path} is a file. Choose a folder for the run.")
        present = {path.name.removesuffix(PARTIAL) for path in self.path.iterdir()}
        ours = present & {file.name for file in self._files}
        if self.config.exists() and b"format_version" not in self.config.read_bytes():
            raise CoarsefineError(
                f"{self.config} was not written by a run, and a run would replace it. "
                "Choose another folder."
            )
        saved = self.checkpoint.exists() or previous_of(self.checkpoint).exists()
        if overwrite or not ours or (resume and (saved or self.has_finished())):
            return
        # A run that died before its first checkpoint has nothing to lose.
        if resume and ours <= {self.config.name, self.events.name, self.checkpoint.name}:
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
        """Write the model's `state_dict`. What is no tensor goes into the file's metadata."""
        state, metadata = cpu_copy(model.state_dict()), None
        if others := {k: state.pop(k) for k in list(state) if not torch.is_tensor(state[k])}:
            torch.save(others, content := io.BytesIO())
            metadata = {EXTRA_STATE: base64.b64encode(content.getvalue()).decode()}
        tensors = {name: tensor.contiguous() for name, tensor in state.items()}
        with atomic_write(self.weights) as file:
            file.write(safetensors.torch.save(tensors, metadata))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, {"format_version": FORMAT_VERSION, **summary})
        previous_of(self.checkpoint).unlink(missing_ok=True)

    def read_config(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load(self.config.read_bytes()))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise CoarsefineError(
                f"Cannot read {self.config}: {describe(error)}. Restore it from a copy."
            ) from error

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.exists():
            if self.checkpoint.exists():
                raise CoarsefineError(f"The run in {self.path} has not finished. Resume it first.")
            raise CoarsefineError(f"{self.path} holds no run. Give the folder that train wrote.")
        summary: dict[str, Any] = read_json(self.summary)
        if summary["format_version"] > FORMAT_VERSION:
            raise CoarsefineError(f"{self.path} is from a newer coarsefine. Upgrade to open it.")
        return summary

    def read_weights(self) -> dict[str, Any]:
        try:
            state: dict[str, Any] = safetensors.torch.load_file(self.weights)
            with safetensors.safe_open(self.weights, "pt") as file:
                if text := (file.metadata() or {}).get(EXTRA_STATE):
                    state |= torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
            return state
        except Exception as error:
            raise CoarsefineError(
                f"Cannot load {self.weights}: {describe(error)}. Restore it from a copy."
            ) from error

    def load_weights(self, model: nn.Module) -> None:
        weights = extra_states(model) | self.read_weights()  # Release 0.1.0 stored none of those.
        try:
            model.load_state_dict(weights)
        except Exception as error:
            detail = " ".join(str(error).split())[:300]
            raise CoarsefineError(
                f"Cannot load {self.weights} into the model: {detail}. "
                "Use the model that the run was trained with."
            ) from error
