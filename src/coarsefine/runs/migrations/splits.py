"""The split of a run of release 0.1.0, which stored a hash of its data and drew the split again."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.regions import excerpts, samples_of
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.errors import warn
from coarsefine.io.catalogue import Part
from coarsefine.io.groups import groups_of
from coarsefine.io.paths import normalised
from coarsefine.io.splits import Splitter
from coarsefine.runs.migrations.checkpoints import load_released
from coarsefine.runtime.files import read_json


def split_before_records(
    splitter: Splitter, stored_in: Path, flags: Mapping[str, Any], is_resumed: bool
) -> SplitRecord | None:
    """Return what the run has trained on, if `splitter` has the data that the run had.

    Its description is `stored_in` its checkpoint if it is being resumed, and else in its summary.
    """
    if is_resumed:
        description = load_released(stored_in, mmap=True)["events"][0]["data"]
    else:
        description = read_json(stored_in, 1)["data"]
    parts, given = splitter.catalogue.parts, splitter.catalogue.validation
    if "split_digest" not in description:
        return None
    if given and is_resumed:
        return splitter.with_val_rows(np.arange(parts[given].count), splitter.empty_record()).record
    digest = description["split_digest"]
    if given or not (digest or is_resumed):
        return None
    if not is_resumed and digest not in _digests(parts["train"], description):
        warn(
            "The run is from a release that did not record its samples, and this is not the very "
            "data that it had. Any of its training samples in here will pass for held out."
        )
        return None
    part, groups = parts["train"], groups_of(parts, flags.get("group"))
    members = np.arange(part.count) if groups is None else groups["train"]
    _, first, members = np.unique(members, return_index=True, return_inverse=True)
    held = _held_out(part, first, flags.get("val_fraction", 0.15), flags.get("split_seed", 0))
    return splitter.with_val_rows(np.flatnonzero(held[members]), splitter.empty_record()).record


def _held_out(part: Part, first: Array, fraction: float, seed: int) -> Array:
    """Return a mask of the groups that were held out. `first` has each group's first sample."""
    order = np.random.default_rng(seed).permutation(len(first))
    strata = [order]
    if part.labels is not None:
        values, counts = np.unique(labels := part.labels[first], return_counts=True)
        if part.has_classes or len(values) <= len(first) / 2:
            strata = np.split(order[np.argsort(labels[order], kind="stable")], counts.cumsum()[:-1])
    held = np.zeros(len(first), bool)
    for stratum in strata if fraction > 0 else ():
        held[stratum[: min(len(stratum) - 1, max(1, round(fraction * len(stratum))))]] = True
    return held


def _digests(part: Part, description: Mapping[str, Any]) -> Iterator[str]:
    """Yield the hash that each of the release's readers would have given these samples."""
    if part.arrays is None:
        files = _digest_of_files(part.files or (), whole=not description.get("patches"))
        yield files
        yield _digest([files, b"" if part.labels is None else part.labels.tobytes()])  # A table
    elif description.get("patches"):
        inputs = part.arrays[0]
        blocks = excerpts(samples_of(inputs), inputs.ndim - 2, 2**22)
        yield _digest([str(inputs.shape), *(block.tobytes() for _, block in blocks)])
    else:
        rows = spaced_rows(part.count, 8)
        yield _digest([str(part.arrays[0].shape), *(x[rows].tobytes() for x in part.arrays)])


def _digest_of_files(files: Sequence[Path], whole: bool) -> str:
    def chunks(file: Path) -> Iterator[bytes]:
        with file.open("rb") as stream:
            yield from islice(iter(lambda: stream.read(2**24), b""), None if whole else 1)

    names = [f"{normalised(f.name)}:{f.stat().st_size if f.is_file() else 0}/" for f in files]
    some = filter(Path.is_file, files[:: len(files) // 8 + 1])
    return _digest(chain(names, *map(chunks, some)))


def _digest(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()
