"""Holding out validation samples where the data has no split of its own, and checking a split."""

import os
import re
import zlib
from collections.abc import Mapping

import numpy as np

from coarsefine.data.regions import Sample, samples_of
from coarsefine.data.rows import Array, LazyArray, is_small, spaced_rows
from coarsefine.errors import CoarsefineError, warn
from coarsefine.grids.windows import box
from coarsefine.io.catalogue import Part, Split

EXCERPT_CELLS, COMPARED_VALUES = 1024, 2**26
MOST_READ = 256
"""Of samples that are still in their files, this many of each side are compared."""
MANY = 0.25
"""The share of held-out samples with a training sample's target vector that earns a warning."""
REMEDY = "Keep what belongs together on one side with --group, or give the data a val split."


def groups_of(parts: Mapping[str, Part], name: str | None) -> dict[str, Array] | None:
    """Return the group of each split's samples, from the option `group`."""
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
    if not files:
        raise CoarsefineError(
            f"The data has no array {name}. Name one with a value for each sample."
        )
    root = os.path.commonpath([file.parent for file in files])

    def group(file: os.PathLike[str]) -> str:
        path = os.path.relpath(file, root).replace(os.sep, "/")
        if (match := pattern.search(path)) is None:
            raise CoarsefineError(
                f"--group {name} is no column or array, and as a regular expression it finds "
                f"nothing in {path}. Give one such as 'patient[0-9]+'."
            )
        return "/".join(map(str, match.groups())) or match[0]

    return {split: np.array([*map(group, part.files or ())]) for split, part in parts.items()}


def check_apart(groups: Mapping[str, Array], held_out: str) -> None:
    """Refuse a split of the data's own that cuts a group."""
    if len(cut := np.intersect1d(groups["train"], groups[held_out])):
        raise CoarsefineError(
            f"The group {cut[0]} is in both train and {held_out}, as {len(cut):,} are in all. Move "
            "each to one side, or join the splits so that one is drawn."
        )


def validation_mask(part: Part, fraction: float, seed: int, groups: Array | None = None) -> Array:
    """Return a mask of the validation samples. Each class gives its share, but never all.

    With `groups`, it is they that are divided, each counted under its first sample's class.
    """
    if groups is None:
        return _held_out(part.count, part.labels, part.has_classes, fraction, seed)
    names, first, members = np.unique(groups, return_index=True, return_inverse=True)
    if len(names) < 2 and fraction > 0:
        raise CoarsefineError(
            f"--group puts all samples in the one group {names[0]}, so none can be held out. Name "
            "the part that differs between groups."
        )
    labels = None if part.labels is None else part.labels[first]
    held = _held_out(len(names), labels, part.has_classes, fraction, seed)
    if fraction > 0 and not held.any():  # Each class has one group.
        raise CoarsefineError(
            "--group leaves each class a single group, so holding one out would lose its class. "
            "Use smaller groups."
        )
    return np.asarray(held[members])


def _held_out(
    count: int, labels: Array | None, are_classes: bool, fraction: float, seed: int
) -> Array:
    order = np.random.default_rng(seed).permutation(count)
    strata = [order]
    if labels is not None:
        values, counts = np.unique(labels, return_counts=True)
        # Whole-number targets that seldom repeat are measurements, not classes.
        if are_classes or len(values) <= count / 2:
            ranked = order[np.argsort(labels[order], kind="stable")]
            strata = np.split(ranked, counts.cumsum()[:-1])
    held = np.zeros(count, bool)
    if fraction > 0:
        for stratum in strata:
            held[stratum[: min(len(stratum) - 1, max(1, round(fraction * len(stratum))))]] = True
    return held


def warn_of_leaks(train: Split, val: Split) -> None:
    """Warn if a seeded split has put the same sample, or one source's samples, on both sides."""
    ours, theirs = _compared(train), _compared(val)
    known: dict[int, list[Sample]] = {}
    for sample in ours:
        known.setdefault(_checksum(sample), []).append(sample)
    copies = [
        one for one in theirs if any(_same(one, x) for x in known.get(_checksum(one), [])[:4])
    ]
    if copies:
        warn(
            f"{len(copies):,} of {len(theirs):,} validation samples are also training samples, so "
            f"the metrics will flatter the model. Remove the copies. {REMEDY}"
        )
    elif isinstance(train, tuple) and isinstance(val, tuple) and is_small(train[1]):
        vectors, others = train[1][:], val[1][:]
        # Classes, counts and single values repeat by chance.
        if vectors.ndim == 2 and vectors.shape[1] > 1 and (vectors % 1).any():
            seen = {vector.tobytes() for vector in vectors}
            if (count := sum(vector.tobytes() in seen for vector in others)) >= MANY * len(others):
                warn(
                    f"{count:,} of {len(others):,} validation samples have the very targets of a "
                    f"training sample, and may be parts of the same thing. {REMEDY}"
                )


def _compared(split: Split) -> list[Sample]:
    samples = [case.inputs for case in split] if isinstance(split, list) else samples_of(split[0])
    is_held = isinstance(samples[0], np.ndarray)
    if isinstance(split, tuple) and isinstance(split[0], LazyArray):
        is_held = split[0].size <= COMPARED_VALUES * 4 and len(samples) <= 64 * MOST_READ
    return samples if is_held else [samples[row] for row in spaced_rows(len(samples), MOST_READ)]


def _middle(sample: Sample, cells: int) -> Array:
    grid = sample.shape[1:]
    edge = round(cells ** (1 / max(1, len(grid))))
    return np.asarray(sample[box([max(0, (n - edge) // 2) for n in grid], [edge] * len(grid))])


def _checksum(sample: Sample) -> int:
    return zlib.crc32(_middle(sample, EXCERPT_CELLS).tobytes())


def _same(one: Sample, other: Sample) -> bool:
    if one.shape != other.shape:
        return False
    cells = _middle(one, COMPARED_VALUES)
    # Blank tiles are alike without being copies.
    return np.array_equal(cells, _middle(other, COMPARED_VALUES)) and cells.min() < cells.max()
