"""Bringing a released checkpoint or weights file up to today's format."""

import json
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from coarsefine.errors import CoarsefineError
from coarsefine.runs.description import SPLITS
from coarsefine.runs.migrations.descriptions import description_from
from coarsefine.runtime import serialization
from coarsefine.runtime.files import read_json
from coarsefine.surgery.extra_state import extra_states
from coarsefine.surgery.state import State, model_identity
from coarsefine.surgery.state_dicts import state_of
from coarsefine.surgery.wrappers import matching_names, unwrapped

CHECKPOINT_VERSION = 6


def migrate(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint `state` from the file `path` in today's format."""
    version = state["format_version"]
    if version > CHECKPOINT_VERSION:
        raise CoarsefineError(f"{path} is from a newer coarsefine. Upgrade to resume it.")
    if version < min(MIGRATIONS):
        raise CoarsefineError(
            f"{path} is from a development version of coarsefine. Finish the run with "
            "that version, or start again with overwrite."
        )
    for older in range(version, CHECKPOINT_VERSION):
        MIGRATIONS[older](state, path.parent)
    return state


def _from_2(state: dict[str, Any], folder: Path) -> None:
    """Format 3 adds the learning-rate schedule's shape and the patch size. `stop_at` was text."""
    for snapshot in (state, *state["aside"]):
        snapshot["schedule"]["plateau"] = 0.1, 0.7
    identity, start = state["identity"], state["events"][0]
    data, start["patch"] = start["data"], None
    # With a scale, patches were trimmed to a multiple of it, so their first size is not known.
    if data["image_dtype"] and data["corruption"] and data["corruption"]["scale"] == 1:
        start["patch"] = data["target_shape"][1:]
    text = identity["stop_at"]  # As `str` gave it: None, a number, or any kind of mapping.
    if pairs := re.findall(r"'([^']*)'[:,] (?:np\.\w+\()?([-+.\de]+)", text):
        identity["stop_at"] = {metric: float(value) for metric, value in pairs}
    else:
        identity["stop_at"] = None if text == "None" else float(text)


def _from_3(state: dict[str, Any], folder: Path) -> None:
    """Format 4 adds the best model so far, and whether a callback has asked to stop."""
    state["selection"], state["stop"] = {}, False


def _from_4(state: dict[str, Any], folder: Path) -> None:
    """Format 5 has one description of the run, and all of a replica's settings.

    It also has the plain model's names. Only the model can say which those are.
    """
    state["has_prefixes"] = True
    identity, start = state.pop("identity"), state["events"][0]
    if start["data"].get("own_scale"):  # Its samples were rounded in another way.
        for split in SPLITS:
            identity[split] = identity[split].partition(" (content")[0]
    state["run"] = description_from(identity, start, folder / "config.yaml")
    added = {"bfloat16": False, "tf32": True, "pass_cells": None, "float16": True}
    for replica in replica_states(state):
        replica |= added | {"float32_grids": ()} | replica


def _from_5(state: dict[str, Any], folder: Path) -> None:
    """Format 6 has the tensors of a loss or a step. None of them learned before.

    It also has a choice of the readers. Before it, a TIFF had no size of cell.
    """
    for replica in (*replica_states(state), *(state.get("refiner") or [])[:1]):
        replica["outside"] = []
    state["run"]["setup"]["outside_parameters"] = 0
    state["run"]["options"] |= {"resample": False}


MIGRATIONS: dict[int, Callable[[dict[str, Any], Path], None]] = {
    2: _from_2,
    3: _from_3,
    4: _from_4,
    5: _from_5,
}
"""For each older format, what changes a checkpoint into the next one."""


def with_checksums(stored: dict[str, Any], observed: dict[str, Any]) -> dict[str, Any]:
    """Return what a run had observed, with today's checksum for a split that has none stored."""
    lacking = [name for name in SPLITS if observed[name].partition(" (content")[0] == stored[name]]
    return stored | {name: observed[name] for name in lacking}


def remove_prefixes(checkpoint: dict[str, Any], model: nn.Module) -> None:
    """Take the prefixes of the model's wrappers out of a checkpoint from before format 5."""
    if not checkpoint.pop("has_prefixes", False):
        return
    own, observed = state_of(model), checkpoint["run"]["observed"]
    names = matching_names(checkpoint["executor"]["model"], own)
    if observed["model"] == model_identity(model, {old: own.get(names[old]) for old in names}):
        observed["model"] = model_identity(model, own)
    for replica in replica_states(checkpoint):
        replica["model"] = _with_plain_names(replica["model"], own)
    if best := checkpoint["selection"].get("best_weights"):
        checkpoint["selection"]["best_weights"] = _with_plain_names(best, own)


def replica_states(checkpoint: dict[str, Any]) -> list[State]:
    """Return each state of a model and its optimizer that a checkpoint holds."""
    waiting = [snapshot["executor"] for snapshot in checkpoint["aside"]]
    return [state for state in (checkpoint["executor"], checkpoint["untrained"], *waiting) if state]


def migrate_weights(weights: State, model: nn.Module) -> State:
    """Return the weights in a file without our mark, which had prefixes and no extra states."""
    with unwrapped(model) as plain:
        unstored = extra_states(plain)
    return unstored | _with_plain_names(weights, state_of(model))


def _with_plain_names(weights: State, own: State) -> State:
    """Return weights that were stored with their wrappers' prefixes under the names of `own`."""
    names = matching_names(weights, own)
    return {names[name]: value for name, value in weights.items()}


class _Unloaded:
    """Stands in for a function or class that a file names, so that it is never imported."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def load_released(file: Path | IO[bytes], mmap: bool = False) -> Any:
    """Read what any release saved, and run no code.

    Before format 5, a `state_dict` was pickled as it was. One that names functions or classes, or
    has objects under `_metadata` as neuraloperator's do, gets placeholders for them.
    """

    def rewound() -> Path | IO[bytes]:
        if not isinstance(file, Path):
            file.seek(0)
        return file

    try:
        return serialization.load(file, mmap)
    except pickle.UnpicklingError:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(rewound())
    stand_ins: list[Any] = [(type("Unloaded", (_Unloaded,), {}), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return _with_placeholders(serialization.load(rewound(), mmap))


def _with_placeholders(value: Any, key: Any = None) -> Any:
    if key == "_metadata" or (isinstance(value, type) and issubclass(value, _Unloaded)):
        return serialization.Placeholder("function")
    if isinstance(value, _Unloaded):
        raise ValueError("it holds an object that cannot be read without running code")
    if type(value) in serialization.DICTS:
        return type(value)({name: _with_placeholders(item, name) for name, item in value.items()})
    if type(value) in serialization.SEQUENCES:
        return type(value)(map(_with_placeholders, value))
    return value


def wrote_unmarked_weights(summary: Path, events: Path) -> bool:
    """Return whether a run got as far as its weights, in a release that did not mark that file."""
    with suppress(CoarsefineError, OSError, ValueError, LookupError, TypeError):
        if summary.exists():
            return "weights_format" not in read_json(summary, 1)
        return bool(json.loads(events.read_bytes().splitlines()[-1])["event"] == "end")
    return False
