"""A comparison's folder: its JSON, from which it also resumes, its table and its plot."""

import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from coarsefine.comparison.study import Study, Trial
from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.errors import CoarsefineError
from coarsefine.report.comparison import comparison_plot, comparison_table
from coarsefine.runs.migrations.records import migrate_comparison
from coarsefine.runtime.devices import device_name
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.files import (
    atomic_write,
    foreign_file_error,
    read_json,
    to_json,
    write_json,
    write_text,
)
from coarsefine.version import __version__

FORMAT_VERSION = 1
RESULTS = "compare.txt", "compare.png"
REMEDY = "Choose another folder, or replace it with overwrite (--overwrite)."


class Record:
    """Reads and writes a study's folder, on the first rank only."""

    def __init__(
        self, study: Study, setup: dict[str, Any], out: str | Path | None, group: ProcessGroup
    ) -> None:
        """`setup` is what must be the same for earlier trials to count."""
        self._group = group
        self.study = study
        self.setup = json.loads(to_json(setup))
        self.folder = None if out is None else Path(out).expanduser()
        self._earlier_methods: dict[str, Any] = {}

    def load_trials(self, resume: bool) -> None:
        """Load the trials that an earlier call finished into the study."""
        for entry in self._group.run_on_leader(lambda: self._stored_trials(resume)):
            trial = Trial(**{field.name: entry.pop(field.name) for field in fields(Trial)})
            self.study.results[trial] = entry

    def save(self, complete: bool = False) -> dict[str, Any]:
        """Write compare.json, and the table and plot if `complete`. Return the JSON's data."""
        return self._group.run_on_leader(lambda: self._write(complete))

    def _stored_trials(self, resume: bool) -> list[dict[str, Any]]:
        if self.folder is None or not (path := self.folder / "compare.json").exists():
            return []
        if not resume:
            raise CoarsefineError(f"{self.folder} already holds a comparison. {REMEDY}")
        stored = migrate_comparison(read_json(path, FORMAT_VERSION), tries_set_sizes=False)
        before = stored["setup"] | {f"method {n}": m for n, m in stored["methods"].items()}
        now = self.setup | {f"method {n}": m for n, m in self._methods().items()}
        if self.study.metric in before["metrics"]:  # A later release may score more metrics.
            now["metrics"] = [name for name in now["metrics"] if name in before["metrics"]]
        if now["built-in loss"] is None:  # The first loss shows if a user-supplied one has changed.
            del now["built-in loss"]
        for name, value in before.items():
            if name in now and value != now[name]:
                raise CoarsefineError(
                    f"The comparison in {self.folder} had {name} {value}, and this one has "
                    f"{now[name]}. {REMEDY}"
                )
        self._earlier_methods = stored["methods"]
        return list(stored["trials"])

    def _write(self, complete: bool) -> dict[str, Any]:
        study = self.study
        data = {
            "format_version": FORMAT_VERSION,
            "complete": complete,
            "metric": study.metric,
            "higher_is_better": study.higher_is_better,
            "seconds": study.seconds,
            "seeds": study.seeds,
            "widening": max(arm.widening for arm in study.arms.values()),
            "usual": {name: asdict(setting) for name, setting in study.usual.items()},
            **(study.report() if complete else {}),
            "setup": self.setup,
            "methods": self._earlier_methods | self._methods(),
            "versions": {"coarsefine": __version__, "torch": str(torch.__version__)},
            "trials": [asdict(trial) | result for trial, result in study.results.items()],
        }
        if self.folder is not None:
            for name in RESULTS:  # First, so that they never lie beside an incomplete record.
                (self.folder / name).unlink(missing_ok=True)
            write_json(self.folder / "compare.json", data)
            if complete:
                write_text(self.folder / "compare.txt", comparison_table(data))
                with atomic_write(self.folder / "compare.png") as file:
                    file.write(comparison_plot(data))
        return data

    def _methods(self) -> dict[str, Any]:
        return {name: json.loads(to_json(arm.method)) for name, arm in self.study.arms.items()}


def check_folder(out: str | Path | None) -> None:
    """Refuse a folder in which a comparison would replace a file that no comparison wrote."""
    if out is None:
        return
    folder, is_complete = Path(out).expanduser(), False
    if (path := folder / "compare.json").exists():
        try:
            stored = json.loads(path.read_bytes())
            is_ours = "coarsefine" in stored["versions"] and "trials" in stored
            is_complete = stored["complete"]
        except (OSError, ValueError, LookupError, TypeError):
            is_ours = False
        if not is_ours:
            raise foreign_file_error(path, "a comparison")
    for name in RESULTS:
        if (folder / name).exists() and not is_complete:
            raise foreign_file_error(folder / name, "a comparison")


def stored_choices(out: str | Path | None, tries_set_sizes: bool) -> dict[str, Any]:
    """Return what the comparison in a folder had for the options that the library chooses."""
    if out is None or not (path := Path(out).expanduser() / "compare.json").exists():
        return {}
    stored = migrate_comparison(read_json(path, FORMAT_VERSION), tries_set_sizes)
    setup, usual = stored["setup"], stored["usual"]
    optimizer = setup["optimizer"].lower()
    augment = {} if setup["Augment"] == "not used" else json.loads(setup["Augment"])
    return {
        "flip": bool(augment.get("flip")),
        "shift": augment.get("shift", 0.0),
        "optimizer": optimizer if optimizer in OPTIMIZERS else None,
        "loss": setup["built-in loss"],
        "average": setup["average"],
        "resolution": setup["resolution"],
        "widening": stored["widening"],
        "lr": next((setting["lr"] for setting in usual.values()), None),
        "batch_sizes": {name: setting["batch_size"] for name, setting in usual.items()},
    }


def processor(device: torch.device) -> str:
    """Return the name of the GPU, or of the CPU with its number of cores."""
    if device.type != "cpu":
        return device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return f"{name}, {os.cpu_count()} cores"
