"""Where a run is written and shown, and what an earlier attempt left there."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from coarsefine import methods
from coarsefine.config.options import from_values, values_of
from coarsefine.config.restoration import RESTORATIONS, Restoration
from coarsefine.config.training import TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.store import one_store
from coarsefine.errors import CoarsefineError, DamagedSampleError, warn
from coarsefine.report.progress import display
from coarsefine.report.tensorboard import TensorBoardLogger
from coarsefine.runs.checkpoints import load_checkpoint, match_names
from coarsefine.runs.description import RunDescription
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.resuming import completed_options
from coarsefine.runs.split import write_split
from coarsefine.runtime.distributed import ProcessGroup, process_group
from coarsefine.runtime.files import locked, write_text
from coarsefine.training.events import Listener, Log, as_listener


class RunOutput(ExitStack):
    """Entering it locks and checks the run folder. All ranks enter, and only the first writes."""

    def __init__(
        self, config: TrainConfig, recovers: bool = True, given: Mapping[str, Any] | None = None
    ) -> None:
        """`given` has the options that the user named, and by default all of `config`.

        Unless it `recovers`, a divergence ends the run: a trial must keep its learning rate.
        """
        super().__init__()
        self.recovers = recovers
        self._config, self._group = config, process_group(config.tuning_or_default)
        out, self._resume = self._group.broadcast((config.out, config.resume))
        self.folder = None if out is None else RunFolder(out)
        if self._resume and self.folder is None:
            raise CoarsefineError("resume needs out, the folder of the run to continue.")
        source = config.init_from and Path(config.init_from).expanduser().resolve()
        if self.folder is not None and source == self.folder.path.resolve():
            raise CoarsefineError(
                "init_from is the folder that out would replace. Choose another out."
            )
        self.options = dict(values_of(config) if given is None else given)
        """Once it has been entered, these include the stored values of those that were left out."""
        self._is_locked = False
        self.checkpoint: dict[str, Any] | None = None
        """The state to resume from. Only the first rank has it."""
        self.stored: RunDescription | None = None
        """The run that is being resumed, on every rank."""
        self.has_only_results = False
        """Whether that run has finished, and its checkpoint is missing or damaged."""

    def __enter__(self) -> "RunOutput":
        try:
            self.stored, self.has_only_results = self._group.run_on_leader(self._claim)
            if self.stored is not None and self.folder is not None:
                self.options = completed_options(self.options, self.stored, self.folder.path)
                self._config = _config_of(self.options, self._config.tuning_or_default)
            self._tensorboard = _tensorboard(self._config.tensorboard, self.folder)
            self.enter_context(one_store())
        except BaseException:
            self.close()
            raise
        return self

    def resolved_config(self) -> TrainConfig:
        """Return the config with any stored options, its method made and its budget checked."""
        if not self.has_only_results:
            self._config.check_budget()
        return replace(self._config, method=methods.resolve(self._config.method))

    def match_names(self, model: nn.Module, group: ProcessGroup) -> None:
        """Make the run that is being resumed suit the wrappers that `model` has now."""
        if self.stored is not None:
            self.stored = group.run_on_leader(lambda: match_names(self.checkpoint or {}, model))

    def listeners(self, stack: ExitStack) -> list[Listener]:
        """Return what is to be given each event, open for as long as `stack` is."""
        listeners = [as_listener(callback) for callback in self._config.callbacks]
        if self._config.progress:
            listeners.append(stack.enter_context(display()))
        if self._tensorboard is not None:
            listeners.append(stack.enter_context(self._tensorboard))
        return listeners

    def begin(self, run: RunDescription, split: SplitRecord | None, log: Log) -> None:
        """Start writing, once the run has passed its checks."""
        folder = self.folder
        assert folder is not None
        if not self._is_locked:  # The folder is new, and another run may have had the same idea.
            self.enter_context(locked(folder.path))
            folder.check_free(
                self._resume and not folder.checkpoint.exists(), self._config.overwrite
            )
        if self.checkpoint is None:
            folder.remove_run()
        if self.stored is None or run.options["lr"] != self.stored.options["lr"]:
            folder.write_config(run.config_file())
        if split is not None:
            write_split(folder, split)
        self.checkpoint = None
        log.record_with(folder.write_events, folder.append)

    def finish(self, model: nn.Module, summary: dict[str, Any], log: Log) -> dict[str, Any]:
        """Write the results. Return the summary as the file has it, but with NaN metrics kept."""
        if self.folder is None:
            return summary
        self.folder.write_weights(model)
        self.write_report(log)
        self.folder.write_summary(summary)
        return self.folder.read_summary() | {"metrics": summary["metrics"]}

    def write_report(self, log: Log) -> None:
        if self.folder is not None:
            from coarsefine.report.page import render  # matplotlib is slow to import.

            write_text(self.folder.report, render(log.events, self.folder.path.resolve().name))

    def _note_damage(self, _: object, error: BaseException | None, __: object) -> None:
        """Let the data be mended also if the damage shows as soon as a resumed run reads it."""
        folder = self.folder
        assert folder is not None
        is_noted = folder.has_finished() or "damaged" in folder.failures()
        if isinstance(error, DamagedSampleError) and not is_noted:
            folder.append({"event": "damaged", "message": str(error)})

    def _claim(self) -> tuple[RunDescription | None, bool]:
        """Return the values of `stored` and `has_only_results`."""
        if (folder := self.folder) is None:
            return None, False
        # A folder that no run has used is left untouched until `begin`.
        self._is_locked = folder.has_been_used()
        if self._is_locked:
            self.enter_context(locked(folder.path))
        folder.check_free(self._resume, self._config.overwrite)
        if not (self._resume and (folder.recover_checkpoint() or folder.has_finished())):
            return None, False
        try:
            self.checkpoint = checkpoint = load_checkpoint(folder.checkpoint)
        except CoarsefineError:
            if not folder.has_finished():
                raise
            warn(
                f"The run in {folder.path} has finished, and its weights are used. Its checkpoint "
                "cannot be read, so your data and settings are not compared with the run's."
            )
            return None, True
        self.push(self._note_damage)
        return RunDescription.from_dict(checkpoint["run"]), False


def _config_of(options: dict[str, Any], given: Tuning) -> TrainConfig:
    """Return the config of a resumed run, whose ranks have already met as `given` says."""
    nested = {"tuning": from_values(Tuning, options | {"data_parallel": given.data_parallel})}
    config = from_values(TrainConfig, nested | options)
    if options["task"] not in RESTORATIONS:
        return config
    return replace(config, task=from_values(Restoration, options | {"kind": options["task"]}))


def _tensorboard(option: bool | str | Path, folder: RunFolder | None) -> TensorBoardLogger | None:
    if isinstance(option, str | PathLike):
        run = None if folder is None else str(folder.path.resolve())
        return TensorBoardLogger(Path(option).expanduser(), run)
    if not option:
        return None
    if option is not True or folder is None:
        raise CoarsefineError("tensorboard must be a folder, or True together with out.")
    return TensorBoardLogger(folder.path / "tensorboard", run="..")
