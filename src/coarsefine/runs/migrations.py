"""Bringing a released checkpoint up to today's format.

A migration spells out what its release did, and never refers to a default: those change.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coarsefine.errors import CoarsefineError

CHECKPOINT_VERSION = 4


def migrate(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint `state` in today's format. `path` is for messages."""
    version = state["format_version"]
    if version > CHECKPOINT_VERSION:
        raise CoarsefineError(f"{path} is from a newer coarsefine. Upgrade to resume it.")
    if version < min(MIGRATIONS):
        raise CoarsefineError(
            f"{path} is from a development version of coarsefine. Finish the run with "
            "that version, or start again with overwrite."
        )
    for older in range(version, CHECKPOINT_VERSION):
        MIGRATIONS[older](state)
    return state


def _from_2(state: dict[str, Any]) -> None:
    """Format 3 adds the learning-rate schedule's shape and the patch size. `stop_at` was text."""
    for snapshot in (state, *state["aside"]):
        snapshot["schedule"]["plateau"] = 0.1, 0.7
    identity, start = state["identity"], state["events"][0]
    start.setdefault("evaluation_batch_size", start["batch_size"])
    data, start["patch"] = start["data"], None
    # With a scale, patches were trimmed to a multiple of it, so their first size is not known.
    if data["image_dtype"] and data["corruption"] and data["corruption"]["scale"] == 1:
        start["patch"] = data["target_shape"][1:]
    text = identity["stop_at"]  # As `str` gave it: None, a number, or any kind of mapping.
    if pairs := re.findall(r"'([^']*)'[:,] (?:np\.\w+\()?([-+.\de]+)", text):
        identity["stop_at"] = {metric: float(value) for metric, value in pairs}
    else:
        identity["stop_at"] = None if text == "None" else float(text)


def _from_3(state: dict[str, Any]) -> None:
    """Format 4 adds the best model so far, and whether a callback has asked to stop."""
    state["selection"], state["stop"] = {}, False


MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {2: _from_2, 3: _from_3}
"""For each older format, what changes a checkpoint into the next one."""
