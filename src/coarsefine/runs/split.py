"""The record of which samples a run has trained on, so that none of them passes for held out."""

import zipfile
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

from coarsefine.data import fingerprints
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, describe, warn
from coarsefine.io.splits import Splitter
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.migrations.splits import split_before_records
from coarsefine.runtime.files import atomic_write
from coarsefine.tasks.problem import Problem

FORMAT_VERSION = 1


def write_split(folder: RunFolder, record: SplitRecord) -> None:
    with atomic_write(folder.split) as file:
        np.savez(file, format_version=FORMAT_VERSION, **asdict(record))


def read_split(folder: RunFolder) -> SplitRecord | None:
    """Return the run's record. It has none if its samples were read afresh at every step."""
    if not folder.split.exists():
        return None
    try:
        with np.load(folder.split) as stored:
            if stored["format_version"] > FORMAT_VERSION:
                raise CoarsefineError(
                    f"{folder.path} is from a newer coarsefine. Upgrade to open it."
                )
            rest = stored["trained"], stored["held_out"], stored["val_rows"]
            return SplitRecord(int(stored["hashed_values"]), *rest)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise CoarsefineError(
            f"Cannot read {folder.split}, which says what the run has trained on: "
            f"{describe(error)}. Restore it from a copy."
        ) from error


def record_of(problem: Problem, earlier: RunFolder | None) -> SplitRecord | None:
    """Return the record of the samples that a run is given, and warn of any on both sides.

    The run goes on from the `earlier` one, so it has trained on that one's samples too.
    """
    splits = [problem.train] if problem.val is None else [problem.train, problem.val]

    @cache
    def hashed(values: int) -> Array:
        found = [samples.fingerprints(values) for samples in splits]
        return np.concatenate([x for x in found if x is not None] or [np.empty(0, np.uint64)])

    count = sum(samples.count for samples in splits)
    record = None if earlier is None else read_split(earlier)
    size = (record or fingerprints.empty_record(count, hashed)).hashed_values
    if len(found := hashed(size)) < count:
        return record
    trained, held_out = np.split(found, [problem.train.count])
    trained = np.union1d(trained, record.trained if record else trained)
    if len(seen := np.flatnonzero(np.isin(held_out, trained))):
        warn(
            f"{len(seen):,} of the {len(held_out):,} samples in val are identical to one that the "
            f"model trains or has trained on, such as sample {seen[0]}, so the metrics will "
            "flatter it. Keep each sample on one side."
        )
    return SplitRecord(size, trained, held_out, np.arange(len(held_out)))


@dataclass(frozen=True)
class StoredSplit:
    """A run's split, for reading its data again."""

    folder: RunFolder
    is_resumed: bool = False

    def record(self, splitter: Splitter) -> SplitRecord | None:
        folder = self.folder
        if record := read_split(folder):
            return record
        stored_in = folder.checkpoint if self.is_resumed else folder.summary
        return split_before_records(splitter, stored_in, folder.read_config(), self.is_resumed)
