"""Telling a run's files from a user's files of the same names, by what they hold.

Each test returns True for a run's file and False for another. It returns None if the file alone
cannot tell, as when it is damaged. Such a file is a run's only if it lies among that run's others.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import yaml

HEAD_BYTES, CONFIG_BYTES = 4096, 2**20
WRITER = {"writer": "coarsefine"}
"""In the metadata of model.safetensors."""


def is_config(path: Path) -> bool | None:
    """Users copy a run's config.yaml to edit it, so the file alone never proves anything."""
    try:
        config = yaml.safe_load(_head(path, CONFIG_BYTES))
    except (yaml.YAMLError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        return _unless_damaged(path, b"format_version: 1\nmethod")
    return None if {"format_version", "method", "lr"} <= config.keys() else False


def is_events(path: Path) -> bool | None:
    with path.open("rb") as file:
        first = _parsed(file.readline())
    if first is None:
        return _unless_damaged(path, b'{"event": "start"')
    if isinstance(first, dict) and first.get("event") == "damaged":  # The log had been removed.
        return None
    return _names_us(first) and first.get("event") == "start"


def is_summary(path: Path) -> bool | None:
    if (summary := _parsed(path.read_bytes())) is None:
        return _unless_damaged(path, b'{\n  "format_version"')
    return _names_us(summary) and "format_version" in summary


def is_report(path: Path) -> bool | None:
    if " · coarsefine</title>".encode() in _head(path):
        return None  # It may be a copy of another run's report.
    return False if _head(path).strip(b"\0") else None


def is_checkpoint(path: Path) -> bool | None:
    head = _head(path)
    if all(word in head for word in (b"data.pkl", b"format_version", b"training data")):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else False
    except Exception:
        return False if head.startswith(b"\x80") else None  # A pickle starts so.


def is_weights(path: Path) -> bool | None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            is_marked = WRITER.items() <= (file.metadata() or {}).items()
    except safetensors.SafetensorError:
        return None
    return None if is_marked else False  # It may be a copy of another run's weights.


def _head(path: Path, size: int = HEAD_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _names_us(record: Any) -> bool:
    versions = record.get("versions") if isinstance(record, dict) else None
    return isinstance(versions, dict) and "coarsefine" in versions


def _unless_damaged(path: Path, start: bytes) -> bool | None:
    """Return False, or None if the file is what a crash leaves of one that began with `start`."""
    head = _head(path).rstrip(b"\0")
    return None if start.startswith(head) or head.startswith(start) else False
