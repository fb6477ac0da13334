"""Which samples belong together, and so must lie on one side of a split."""

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.catalogue import Part

SHARED_TARGETS, FEWEST_SOURCES = 0.25, 5
"""Samples with one target vector are taken for parts of one source if this share of all samples
repeats a vector, and there are so many different vectors."""


def groups_of(
    parts: Mapping[str, Part], name: str | None, strict: bool = True
) -> dict[str, Array] | None:
    """Return the group of each split's samples, from the option `group`.

    Unless `strict`, the data need not have that array, and a file in no group is one of its own.
    """
    if name is None:
        return None
    if all(part.groups is not None for part in parts.values()):
        return {split: np.asarray(part.groups) for split, part in parts.items()}
    files = [file for part in parts.values() for file in part.files or ()]
    try:
        pattern = re.compile(name)
    except re.error as error:
        raise CoarsefineError(
            f"--group {name} is no column or array, and no regular expression: {error}. Correct it."
        ) from error
    if not files and not strict:
        warn(f"The data has no array {name}, so only the very samples of training are left out.")
        return None
    if not files:
        raise CoarsefineError(
            f"The data has no array {name}. Name one with a value for each sample."
        )
    root = os.path.commonpath([file.parent for file in files])

    def group(file: os.PathLike[str]) -> str:
        path = os.path.relpath(file, root).replace(os.sep, "/")
        if (match := pattern.search(path)) is None and not strict:
            return path
        if match is None:
            raise CoarsefineError(
                f"--group {name} is no column or array, and as a regular expression it finds "
                f"nothing in {path}. Give one such as 'patient[0-9]+'."
            )
        return "/".join(map(str, match.groups())) or match[0]

    return {split: np.array([*map(group, part.files or ())]) for split, part in parts.items()}


def inferred_groups(part: Part) -> Array | None:
    """Return the groups that the data shows by itself: its cases' folders, or shared targets."""
    if part.cases is not None:
        if 1 < (count := len(np.unique(part.cases))) < part.count:
            warn(
                f"Each of {count:,} folders, such as {part.cases[0]}, is taken for one case, and "
                "kept on one side of the split. --group sets other groups."
            )
            return part.cases
        return None
    vectors = part.vectors
    # Classes, counts, single values and the shares of soft labels repeat by chance.
    if vectors is None or vectors.shape[1] < 2 or not (vectors % 1).any():
        return None
    if np.allclose(vectors.sum(1), 1, atol=0.01):
        return None
    distinct, members = np.unique(vectors, axis=0, return_inverse=True)
    if not FEWEST_SOURCES <= len(distinct) <= (1 - SHARED_TARGETS) * part.count:
        return None
    warn(
        f"{part.count:,} samples have only {len(distinct):,} different targets. Those that share "
        "one may be parts of the same thing, and are kept on one side of the split. --group sets "
        "other groups."
    )
    return members.reshape(-1)


def joined(groupings: Sequence[Array]) -> Array:
    """Return a number from 0 for each sample, so that those that share any group share it."""
    members = [np.unique(grouping, return_inverse=True)[1] for grouping in groupings]
    numbers, before = np.arange(len(members[0])), None
    while before is None or (numbers != before).any():
        before = numbers
        for groups in members:
            lowest = np.full(len(numbers), len(numbers))
            np.minimum.at(lowest, groups, numbers)
            numbers = lowest[groups]
    return np.unique(numbers, return_inverse=True)[1]


def whole_groups(groups: Array, chosen: Array) -> Array:
    """Return a mask of the samples that share a group with one that is `chosen`."""
    return np.isin(groups, groups[chosen])
