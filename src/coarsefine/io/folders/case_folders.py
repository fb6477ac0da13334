"""Tells a folder for each patient or other case from a folder for each class."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.io import formats

CASE_NAME = re.compile(
    r"(?<![a-z])(patient|pat|pt|subject|subj|sub|case|scan|study|series|participant|id)[ _-]*\d",
    re.IGNORECASE,
)
CLASS_NAME = re.compile(r"(class|label|cat|category|grade|stage|level|type)[ _-]*\d|n\d{8}$")
"""The last are ImageNet's."""
FEWEST_CASES, MOST_FILES_OF_A_CASE = 4, 8


def why_cases(folders: Mapping[str, Sequence[Path]]) -> str | None:
    """Return why these folders, each with its files, seem to be cases. None if they do not."""
    if len(folders) > 1 and all(CASE_NAME.search(name) for name in folders):
        return "they are named so"
    if len(folders) < FEWEST_CASES or all(CLASS_NAME.match(name.lower()) for name in folders):
        return None
    listings = {frozenset(file.name for file in files) for files in folders.values()}
    if len(listings) == 1 and len(names := listings.pop()) <= MOST_FILES_OF_A_CASE:
        # Samples that are only numbered have the same names in every class.
        kinds = {re.sub(r"\d+", "", formats.stem(Path(name))) for name in names}
        if len(kinds) > 1 or len(names) == 1:
            return f"each holds {', '.join(sorted(names))}"
    has_few_files = len(folders) > median(map(len, folders.values()))
    return "their names look like identifiers" if _are_identifiers(folders, has_few_files) else None


def case_of_each(folders: Sequence[Path], skipped: int = 0) -> Array | None:
    """Return each sample's case, if the samples' `folders` lie in a numbered one for each.

    The highest `skipped` levels in which the folders differ are something else, such as classes.
    """
    depth = len(Path(os.path.commonpath(set(folders))).parts)
    for level in range(depth + skipped, min(len(folder.parts) for folder in folders)):
        names = [folder.parts[level] for folder in folders]
        paths, distinct = {folder.parts[: level + 1] for folder in folders}, set(names)
        # Batches or magnifications have the same names in every class.
        do_recur = len(paths) >= 2 * len(distinct) and not all(map(CASE_NAME.search, distinct))
        if len(distinct) > 2 and all(re.search(r"\d", name) for name in distinct) and not do_recur:
            return np.array(names)
    return None


def _are_identifiers(names: Collection[str], any_number: bool) -> bool:
    """Return whether names are long numbers or hashes, or one prefix with a number.

    Unless `any_number` will do, the one after a prefix must be padded with zeros or be long.
    """
    if all(name.isdecimal() for name in names):  # Classes count from 0 or 1.
        return min(map(int, names)) > max(1000, len(names))
    if all(re.fullmatch("[0-9a-f-]{16,}", name.lower()) for name in names):
        return True
    prefixes = {re.split(r"[\W\d_]", name)[0] for name in names}
    number = r"\d" if any_number else r"(?<!\d)0\d|\d{3}"
    has_numbers = sum(bool(re.search(number, name)) for name in names) >= 0.9 * len(names)
    return len(prefixes) == 1 and prefixes != {""} and has_numbers
