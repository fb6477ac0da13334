"""Telling from their names which arrays are inputs and targets, and of which split."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from coarsefine.config.reading import ReadOptions
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.paths import SPLIT_NAMES, words

T = TypeVar("T")
PUBLISHED_TARGETS = ("unitPar", "unitStar_par")
INPUT_KEYS = (
    *("x", "inputs", "input", "images", "image", "data", "signals", "volumes", "arr_0"),
    *("3Dmap", "full", "frames"),
)
TARGET_KEYS = (
    *("y", "targets", "target", "labels", "label", "masks", "mask", "arr_1"),
    *PUBLISHED_TARGETS,
)
DEGRADED_NAMES = (
    *("inputs", "input", "x", "source", "degraded", "corrupted", "noisy", "blurred", "blurry"),
    *("blur", "masked", "low", "lr", "lq"),
)
CLEAN_NAMES = (
    *("targets", "target", "y", "clean", "sharp", "original", "gt", "ground_truth", "high"),
    *("hr", "hq"),
)
RESTORATION_KEYS = (*INPUT_KEYS, *DEGRADED_NAMES, *CLEAN_NAMES, "train")
"""An array by any of these names holds samples, also if the name is only that of a split."""
MAX_LISTED = 30


def split_of(name: str) -> str | None:
    """Return the last split that a name mentions, as in x_val or run_train03."""
    found = [SPLIT_NAMES.get(word) for word in re.findall("[a-z]+", name.lower())]
    return next(filter(None, reversed(found)), None)


def splits_of_files(files: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """Return each file with the split that its folders or its name give it, if those differ."""
    splits = {f: next(filter(None, map(split_of, f.relative_to(root).parts)), None) for f in files}
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(files)


def unsplit(name: str) -> list[str]:
    """Return a name's words, apart from its split."""
    return [word for word in words(name.strip("/")) if word not in SPLIT_NAMES]


def by_split(named: Mapping[str, T], key: str | None, usual: tuple[str, ...]) -> dict[str, T]:
    """Return each split's array called `key`, or else by a `usual` name: x_train, train/x, ..."""
    for wanted in usual if key is None else (key,):
        found: dict[str, str] = {}
        alike = [name for name in named if unsplit(name) == unsplit(wanted)]
        for name in [name for name in alike if wanted.strip("/") == name] + alike:
            split = next((SPLIT_NAMES[w] for w in words(name) if w in SPLIT_NAMES), "train")
            other = found.setdefault(split, name)
            if other != name and (key is None or other != key.strip("/")):
                raise CoarsefineError(
                    f"Both {other} and {name} are arrays of the {split} split. Rename one of them."
                )
        if found:
            return {split: named[name] for split, name in found.items()}
    return {}


def paired(named: Mapping[str, T], options: ReadOptions, path: object) -> dict[str, tuple[T, T]]:
    """Return each split's inputs and targets. To restore, a lone array is its own target."""
    if options.restoration is None:
        inputs = by_split(named, options.input_key, INPUT_KEYS)
        targets = by_split(named, options.target_key, TARGET_KEYS)
    else:
        inputs = by_split(named, options.input_key, INPUT_KEYS + DEGRADED_NAMES)
        targets = by_split(named, options.target_key, (*CLEAN_NAMES, "arr_1", "label", "labels"))
        if not (inputs or options.input_key):
            inputs = by_split(named, options.target_key, RESTORATION_KEYS)
            if not inputs and len(named) == 1:
                inputs = {"train": next(iter(named.values()))}
        if not targets and not options.target_key:
            targets = inputs
    if "test" not in targets and len(inputs) > 1:
        inputs.pop("test", None)
    if not inputs or inputs.keys() != targets.keys():
        missing = None
        if not inputs:
            missing = options.input_key
        elif not targets:
            missing = options.target_key
        cause = f"There is no {missing}" if missing else "Cannot pair inputs with targets"
        raise CoarsefineError(
            f"{cause} in {path}, which holds: {listing(named)}. Name them x and y, with or without "
            "_train and _val, or use --input-key and --target-key. Move away files that are not "
            "data."
        )
    return {split: (inputs[split], targets[split]) for split in inputs}


def only_input(named: Mapping[str, T], key: str | None, path: object) -> T:
    """Return the one array to predict for."""
    if key is not None and key.strip("/") in named:
        return named[key.strip("/")]
    found = named if len(named) == 1 else by_split(named, key, INPUT_KEYS)
    if len(found) != 1:
        raise CoarsefineError(f"{path} holds {listing(named)}. Choose one with --input-key.")
    return next(iter(found.values()))


def groups(named: Mapping[str, T], options: ReadOptions) -> dict[str, T]:
    """Return each split's array that the option `group` names, if it names one."""
    return {} if options.group is None else by_split(named, options.group, ())


def warn_of_unpaired(
    named: Mapping[str, T], pairs: Mapping[str, tuple[T, T]], path: object, options: ReadOptions
) -> None:
    used = [*(array for pair in pairs.values() for array in pair), *groups(named, options).values()]
    if unread := [name for name, array in named.items() if array not in used]:
        warn(f"These arrays in {path} were not read: {listing(unread)}.")


def listing(names: Collection[str]) -> str:
    """Return the first few names, for a message."""
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return (", ".join(islice(names, MAX_LISTED)) or "no arrays") + more
