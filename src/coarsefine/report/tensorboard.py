"""A run's events as TensorBoard scalars and text."""

import zlib
from itertools import count
from pathlib import Path
from typing import Any

from coarsefine.errors import CoarsefineError, describe
from coarsefine.report.formatting import level_label
from coarsefine.report.history import loggable
from coarsefine.training.events import Event


class TensorBoardLogger:
    """A listener that logs events to TensorBoard. It writes nothing until the run starts."""

    def __init__(self, folder: Path, run: str | None) -> None:
        """`run` tells this run's earlier attempts from other logs. Without it there are none."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise CoarsefineError(
                f"TensorBoard cannot be imported: {describe(error)}. Run 'pip install tensorboard'."
            ) from error
        self._writer_class = SummaryWriter
        self._folder, self._is_new = folder, run is None
        self._suffix = f".coarsefine-{zlib.crc32(ascii(run).encode()):08x}"
        self._writer: Any = None

    def __enter__(self) -> "TensorBoardLogger":
        return self

    def __exit__(self, *error: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def __call__(self, event: Event) -> None:
        kind, step = event["event"], event.get("step", 0)
        if kind == "start":
            self._begin(step)
        elif kind == "resume":
            self._begin(step + 1)
        elif kind == "loss":
            for name in event.keys() & {"loss", "lr", "violation", "seconds"}:
                self._writer.add_scalar(f"train/{name}", event[name], step)
            for name, value in loggable(event.get("logged", {})).items():
                self._writer.add_scalar(f"train/{name}", value, step)
        elif kind == "evaluation":
            for name, value in loggable(event["metrics"]).items():
                self._writer.add_scalar(f"val/{name}", value, step)
        elif kind in ("stage", "decision"):
            self._writer.add_text(kind, event.get("text") or level_label(event), step)

    def _begin(self, step: int) -> None:
        """Open the writer, hiding what an earlier attempt logged from `step` on."""
        try:
            folder = str(self._own_folder())
            self._writer = self._writer_class(folder, purge_step=step, filename_suffix=self._suffix)
        except OSError as error:
            raise CoarsefineError(
                f"Cannot log to {self._folder}: {describe(error)}. Name a writable folder."
            ) from error

    def _own_folder(self) -> Path:
        """Return the folder, or a subfolder if it has others' logs, which ours would hide."""
        folder, numbers = self._folder, count(2)
        while any(
            self._is_new or not file.name.endswith(self._suffix)
            for file in folder.glob("*tfevents*")
        ):
            folder = self._folder / f"run-{next(numbers)}"
        return folder
