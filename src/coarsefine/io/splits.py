"""Which samples are trained on and which are held out. No sample is both, nor is any group."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data import fingerprints
from coarsefine.data.disk_cache import Key
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, check_choice, warn
from coarsefine.io import formats
from coarsefine.io.catalogue import Catalogue, Part
from coarsefine.io.decoding import decode_all
from coarsefine.io.groups import groups_of, inferred_groups, joined, whole_groups
from coarsefine.io.keys import key_of

COMPRESSION = 8
"""About how many times larger a sample is than its file."""
NO_VALIDATION = "So there is no validation, and the metrics will be those of training samples."


class Division(NamedTuple):
    train_rows: Array
    """Of the catalogue's train split."""
    val_rows: Array
    """Of its validation split, or if it has none, of its train split."""
    record: SplitRecord


class Splitter:
    """Divides a catalogue's samples, or picks those on which a finished run is to be scored."""

    def __init__(self, catalogue: Catalogue, options: ReadOptions, store: Store, key: Key) -> None:
        """`key` identifies the samples, so that their fingerprints can be cached."""
        self.catalogue, self.options, self.key, self._store = catalogue, options, key, store
        self._pool = catalogue.validation or "train"
        """The split from which the held-out samples come."""
        self._fingerprints: dict[tuple[str, int], Array] = {}

    def fingerprints(self, split: str, hashed_values: int) -> Array:
        if (split, hashed_values) not in self._fingerprints:
            part = self.catalogue.parts[split]
            key = self.key.part(f"fingerprints of {split}")
            if part.arrays is None:  # No option changes those of files.
                key = key_of(part.files or (), "fingerprints")
            key = key.given(hashed_values)
            [found] = self._store.cached_arrays(
                key, 8 * part.count, lambda _: [_fingerprints_of(part, hashed_values)]
            )
            self._fingerprints[split, hashed_values] = found
        return self._fingerprints[split, hashed_values]

    def was_trained_on(self, split: str, record: SplitRecord) -> Array:
        return np.isin(self.fingerprints(split, record.hashed_values), record.trained)

    def empty_record(self) -> SplitRecord:
        splits = dict.fromkeys(["train", self._pool])
        return fingerprints.empty_record(
            sum(self.catalogue.parts[split].count for split in splits),
            lambda values: np.concatenate([self.fingerprints(split, values) for split in splits]),
        )

    def divide(self, earlier: SplitRecord | None, needed_rows: Collection[int] = ()) -> Division:
        """Return a split that holds out nothing that the `earlier` run has trained on.

        `needed_rows` of the train split are not held out either.
        """
        earlier = earlier or self.empty_record()
        if self.catalogue.validation is None:
            return self.with_val_rows(self._drawn_rows(earlier, needed_rows), earlier)
        self._check_groups_apart()
        record = self.with_val_rows(np.empty(0, np.int64), earlier).record
        is_seen = self._is_seen(self._pool, record)
        if is_seen.any():
            outcome = "They are not scored." if not is_seen.all() else NO_VALIDATION
            warn(f"{self._overlap(self._pool, is_seen)} {outcome}")
        return self.with_val_rows(np.flatnonzero(~is_seen), earlier)

    def divide_again(self, record: SplitRecord) -> Division:
        """Return a resumed run's own split. If samples have been mended, the rest keep sides."""
        found, rows = self.fingerprints(self._pool, record.hashed_values), record.val_rows
        if rows.max(initial=0) < len(found) and np.array_equal(found[rows], record.held_out):
            return self.with_val_rows(rows, record)
        return self.divide(record)

    def with_val_rows(self, val_rows: Array, earlier: SplitRecord) -> Division:
        train_rows, size = np.arange(self.catalogue.parts["train"].count), earlier.hashed_values
        if self.catalogue.validation is None:
            train_rows = np.delete(train_rows, val_rows)
        trained = np.union1d(earlier.trained, self.fingerprints("train", size)[train_rows])
        held_out = self.fingerprints(self._pool, size)[val_rows]
        return Division(train_rows, val_rows, SplitRecord(size, trained, held_out, val_rows))

    def rows_to_score(
        self, record: SplitRecord | None, asked: str | None
    ) -> tuple[str, Part, Array]:
        """Return the name of what is scored, its part and its rows, for the option `split`."""
        parts, given = self.catalogue.parts, self.catalogue.validation
        if given and asked:
            check_choice("split", asked, parts)
        split = asked if given and asked else self._pool
        rows = np.arange(parts[split].count)
        is_seen = np.zeros(len(rows), bool)
        if record is not None and asked != "all" and not (given and asked == "train"):
            is_seen = self._is_seen(split, record)
        if asked and not given:
            check_choice("split", asked, ["all", "train", "val"] if is_seen.any() else ["all"])
        if not is_seen.any():
            return split if given else "all", parts[split], rows
        assert record is not None
        if given and asked:
            warn(f"{self._overlap(split, is_seen)} The metrics will flatter the model.")
            return split, parts[split], rows
        if asked == "train":
            return "train", parts[split], rows[self.was_trained_on(split, record)]
        if is_seen.all():
            warn("The run has trained on all these samples, so the metrics will flatter the model.")
            return "train", parts[split], rows
        if given:
            warn(f"{self._overlap(split, is_seen)} They are scored only with --split {split}.")
        return given or "val", parts[split], rows[~is_seen]

    def _is_seen(self, split: str, record: SplitRecord) -> Array:
        """Return a mask of the samples that were trained on, or belong with some that were."""
        parts, is_trained = self.catalogue.parts, self.was_trained_on(split, record)
        if self.catalogue.validation is None:
            if not is_trained.any():
                return is_trained
            return whole_groups(self._groups(record.hashed_values, strict=False), is_trained)
        if self.options.group is None or not any(
            self.was_trained_on(n, record).any() for n in parts
        ):
            return is_trained
        if not (groups := groups_of(parts, self.options.group, strict=False)):
            return is_trained
        seen = [groups[name][self.was_trained_on(name, record)] for name in parts]
        return np.isin(groups[split], np.concatenate(seen))

    def _overlap(self, split: str, is_seen: Array) -> str:
        part, first = self.catalogue.parts[split], int(is_seen.argmax())
        example = part.files[first] if part.files and part.arrays is None else f"sample {first}"
        related = "" if self.options.group is None else ", or in a group with one"
        return (
            f"{is_seen.sum():,} of the {part.count:,} samples in {split}, such as {example}, are "
            f"identical to a training sample{related}."
        )

    def _groups(self, hashed_values: int, strict: bool = True) -> Array:
        """Return each sample's group in data that has no split. Copies are in one group."""
        named = groups_of(self.catalogue.parts, self.options.group, strict)
        groups = named["train"] if named else inferred_groups(self.catalogue.parts["train"])
        copies = self.fingerprints("train", hashed_values)
        return joined([copies] if groups is None else [copies, groups])

    def _drawn_rows(self, earlier: SplitRecord, needed_rows: Collection[int]) -> Array:
        part, options = self.catalogue.parts["train"], self.options
        if options.val_fraction == 0:
            return np.empty(0, np.int64)
        groups = self._groups(earlier.hashed_values)
        must_train = self.was_trained_on("train", earlier)
        must_train[list(needed_rows)] = True
        was_held = np.isin(self.fingerprints("train", earlier.hashed_values), earlier.held_out)
        held = draw(part, groups, options, must_train, was_held)
        if not held.any() and len(earlier.trained):
            warn(f"The earlier run has trained on all that could be held out. {NO_VALIDATION}")
        elif not held.any() and options.group is not None:
            cause = "leaves no group to hold out without losing a class from training"
            if not groups.any():
                cause = "puts all samples in one group, so none can be held out"
            raise CoarsefineError(f"--group {cause}. Name smaller groups.")
        elif not held.any() and groups.max() + 1 < part.count:
            warn(f"Too many of the samples are identical to hold any out. {NO_VALIDATION}")
        return np.flatnonzero(held)

    def _check_groups_apart(self) -> None:
        groups = groups_of(self.catalogue.parts, self.options.group)
        if groups and len(cut := np.intersect1d(groups["train"], groups[self._pool])):
            raise CoarsefineError(
                f"The group {cut[0]} is in both train and {self._pool}, as {len(cut):,} are in "
                "all. Move each to one side, or join the splits so that one is drawn."
            )


def draw(
    part: Part, groups: Array, options: ReadOptions, must_train: Array, was_held: Array
) -> Array:
    """Return a mask of the samples to hold out: a share of each class's groups, but never all.

    A group counts under the class of its first sample. It stays in training if any of its samples
    `must_train`. Otherwise it is held out if any `was_held`, and the seed chooses among the rest.
    """
    first = np.unique(groups, return_index=True)[1]
    is_barred, is_held = (whole_groups(groups, mask)[first] for mask in (must_train, was_held))
    is_held &= ~is_barred
    order = np.random.default_rng(options.split_seed).permutation(len(first))
    strata = [order]
    if part.labels is not None:
        labels = part.labels[first]
        values, counts = np.unique(labels, return_counts=True)
        # Whole-number targets that seldom repeat are measurements, not classes.
        if part.has_classes or len(values) <= len(labels) / 2:
            strata = np.split(order[np.argsort(labels[order], kind="stable")], counts.cumsum()[:-1])
    for stratum in strata:
        wanted = min(len(stratum) - 1, max(1, round(options.val_fraction * len(stratum))))
        free = stratum[~(is_barred[stratum] | is_held[stratum])]
        is_held[free[: max(0, wanted - is_held[stratum].sum())]] = True
    return np.asarray(is_held[groups] & ~is_held.all())


def _fingerprints_of(part: Part, hashed_values: int) -> Array:
    if part.arrays is not None:
        return fingerprints.of_arrays(part.arrays[0], hashed_values)
    assert part.files is not None

    def of_file(file: Path) -> int:
        if known := part.decoded.get(file):
            return known.fingerprint or fingerprints.of_sample(known.cells, hashed_values)
        sample = formats.lazy_sample(file, "none") or formats.read(file, "none")
        return fingerprints.of_sample(sample, hashed_values)

    if 2 * len(part.decoded) > part.count:  # Threads would only be in each other's way.
        return np.fromiter(map(of_file, part.files), np.uint64)
    largest = COMPRESSION * max(file.stat().st_size for file in part.files) or 1
    return np.fromiter(decode_all(of_file, part.files, largest), np.uint64)
