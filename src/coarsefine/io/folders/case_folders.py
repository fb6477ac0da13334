"""Tells a folder for each patient or other case from a folder for each class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.io import formats

CASE_NAME = re.compile(
    r"(?<![a-z])(patient|pat|pt|subject|subj|sub|case|scan|study|series|participant|id)[ _-]*\d",
    re.IGNORECASE,
)
FEWEST_CASES, MOST_FILES_OF_A_CASE = 4, 8


def why_cases(folders: Mapping[str, Sequence[Path]]) -> str | None:
    """Return why these folders, each with its files, seem to be cases. None if they do not."""
    if len(folders) > 1 and all(CASE_NAME.search(name) for name in folders):
        return "they are named so"
    if len(folders) < FEWEST_CASES:
        return None
    listings = {frozenset(file.name for file in files) for files in folders.values()}
    if len(listings) == 1 and len(names := listings.pop()) <= MOST_FILES_OF_A_CASE:
        # Samples that are only numbered have the same names in every class.
        kinds = {re.sub(r"\d+", "", formats.with_suffix(Path(name), "").name) for name in names}
        if len(kinds) > 1 or len(names) == 1:
            return f"each holds {', '.join(sorted(names))}"
    are_numbered = sum(bool(re.search(r"\d", name)) for name in folders) >= 0.9 * len(folders)
    are_called_classes = all(re.match("class|label|cat", name.lower()) for name in folders)
    if (
        are_numbered
        and not are_called_classes
        and len(folders) > median(map(len, folders.values()))
    ):
        return "they are numbered, and outnumber the files in each"
    return None


def case_of_each(folders: Sequence[Path | None]) -> Array | None:
    """Return each sample's case, from its folder, if all lie in folders that are numbered."""
    names = ["" if folder is None else folder.name for folder in folders]
    distinct = set(names)
    are_cases = len(distinct) > 2 and all(re.search(r"\d", name) for name in distinct)
    return np.array(names) if are_cases else None
