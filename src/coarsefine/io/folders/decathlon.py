"""The layout of nnU-Net and the Medical Segmentation Decathlon: dataset.json and channel files."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coarsefine.errors import CoarsefineError, warn
from coarsefine.io import formats
from coarsefine.io.formats.common import reading
from coarsefine.io.limits import TABLE_BYTES, check_limit
from coarsefine.io.paths import subfolders

UNLABELLED_FOLDERS = ("imagests", "labelsts")
"""The test cases, which training does not read."""
DESCRIPTION = "dataset.json"
REMEDY = 'It must be JSON, with labels such as {"background": 0, "liver": 1}.'
IN_UNITS = re.compile(r"(?<![a-z])(ce|nc)?ct|nonorm")
CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class Labels:
    names: list[str] | None = None
    ignore_index: int | None = None


def read_labels(root: Path) -> Labels:
    """Return what the folder's dataset.json says about the labels, if it has one."""
    with reading(path := root / DESCRIPTION, REMEDY):
        given = _description(root).get("labels", {})
        if isinstance(given, list):
            given = {name: number for number, name in enumerate(given)}
        if any(isinstance(value, list) for value in given.values()):
            # nnU-Net's regions overlap, so they are no names for single labels.
            return Labels(ignore_index=given.get("ignore"))
        # The Decathlon and nnU-Net 1 map numbers to names, and nnU-Net 2 the reverse.
        by_number = all(key.isdigit() for key in given)
        names = {int(a if by_number else b): str(b if by_number else a) for a, b in given.items()}
    ignored = next((number for number, name in names.items() if name == "ignore"), None)
    numbers = sorted(names.keys() - {ignored})
    if numbers != list(range(len(numbers))) or len(set(names.values())) < len(given):
        warn(f"The labels in {path} repeat a name or skip a number, so their names are not used.")
        return Labels()
    return Labels([names[number] for number in numbers] or None, ignored)


def unit_channels(root: Path) -> list[int]:
    """Return the channels that dataset.json names as CT, or as not to be normalised."""
    with reading(root / DESCRIPTION, REMEDY):
        about = _description(root)
        names = about.get("channel_names", about.get("modality", {}))
        numbered = enumerate(names) if isinstance(names, list) else names.items()
        return [int(n) for n, name in numbered if IN_UNITS.search(str(name).lower())]


def _description(root: Path) -> dict[str, Any]:
    is_this_layout = any(folder.name.lower() == "imagestr" for folder in subfolders(root))
    if not (is_this_layout and (path := root / DESCRIPTION).is_file()):
        return {}
    check_limit(path, path.stat().st_size, "bytes", TABLE_BYTES, "Check that it is the right file.")
    return dict(json.loads(path.read_bytes()))


def channel_files(files: Sequence[Path]) -> dict[Path, list[Path]] | None:
    """Return the files of each case, under its first, if all are named as in case_7_0000."""
    cases: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if not (match := CHANNEL.fullmatch(formats.stem(file))):
            return None
        cases[file.with_name(match[1])][int(match[2])] = file
    count = 1 + max(map(max, cases.values()))
    for case, channels in cases.items():
        if missing := [number for number in range(count) if number not in channels]:
            raise CoarsefineError(
                f"{case} has no file for the channel _{missing[0]:04}. Add it, or remove the case."
            )
    return {one[0]: [one[number] for number in range(count)] for one in cases.values()}


def case_path(file: Path) -> Path:
    """Return the path of a channel file without its channel's number."""
    name = formats.stem(file)
    match = CHANNEL.fullmatch(name)
    return file.with_name(match[1] + file.name[len(name) :]) if match else file
