"""Two folders whose files belong together by name: [SPLIT/]A/ and B/, or A/SPLIT/ and B/SPLIT/."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.paths import normalised, sample_files, split_folders, subfolders

Pairs = list[tuple[Path, Path]]


def find_folder_pairs(
    root: Path, first: Sequence[str], second: Sequence[str]
) -> dict[str, tuple[Path, Path]]:
    """Return each split's two folders: one has a name in `first`, and the other in `second`."""
    inputs, targets = subfolder_named(root, first), subfolder_named(root, second)
    found: dict[str, tuple[Path | None, Path | None]]
    if inputs and targets:
        splits = split_folders(targets)
        found = {split: (sub, splits.get(split)) for split, sub in split_folders(inputs).items()}
    else:
        found = {
            split: (subfolder_named(sub, first), subfolder_named(sub, second))
            for split, sub in split_folders(root).items()
        }
    if not any(folder for folder, _ in found.values()):
        return {}
    complete = {split: (a, b) for split, (a, b) in found.items() if a and b}
    # Test images often come without their partners.
    if lacking := sorted(found.keys() - complete.keys() - {"test"}):
        raise CoarsefineError(
            f"The {lacking[0]} split of {root} needs both an {first[0]} and a {second[0]} folder. "
            f"The {second[0]} folder may be named {', '.join(second)}."
        )
    return complete


def pair_files(first: Path, second: Path) -> Pairs:
    """Return each file of `first` with the file of `second` that has the same name."""
    return pair_named(by_stem(first), by_stem(second), first, second)


def pair_named(a: dict[str, Path], b: dict[str, Path], first: Path, second: Path) -> Pairs:
    """Return the pairs of files with one name. `a` are those of `first`, and `b` of `second`."""
    if a.keys().isdisjoint(b):
        a, b = by_distinct_part(a), by_distinct_part(b)
    for files, others, folder in ((a, b, second), (b, a, first)):
        if lone := [file for stem, file in files.items() if stem not in others]:
            raise CoarsefineError(
                f"{lone[0]} has no partner in {folder} ({len(lone)} such files). Partners must "
                "have the same name, apart from the extension and what all names of a folder share."
            )
    return [(file, b[stem]) for stem, file in a.items()]


def stems(folder: Path) -> dict[Path, str]:
    """Return each sample file's path within `folder`, without its suffix."""
    files = sample_files(folder)
    return {
        file: normalised(formats.with_suffix(file.relative_to(folder), "").as_posix())
        for file in files
    }


def by_stem(folder: Path) -> dict[str, Path]:
    """Return the sample files by their `stems`, which must be distinct."""
    found: dict[str, Path] = {}
    for file, stem in stems(folder).items():
        if found.setdefault(stem, file) != file:
            raise CoarsefineError(f"{found[stem]} and {file} have the same name. Keep one of them.")
    if not found:
        suffixes = (suffix for suffix in formats.SUFFIXES if suffix.startswith("."))
        raise CoarsefineError(
            f"{folder} holds no files that can be read ({', '.join(sorted(suffixes))}). "
            "Convert them to one of these."
        )
    return found


def by_distinct_part(files: dict[str, Path]) -> dict[str, Path]:
    """Key files by their names without the shared prefix and suffix, as in img_7 and 7_mask."""
    names = [re.findall(r"\d+|[^\W\d_]+|.", stem) for stem in files]
    if len(names) == 1:  # There is no other name to compare with, so use its first number.
        return {next(filter(str.isdigit, names[0]), ""): next(iter(files.values()))}
    for _ in range(2):  # Strip the shared start and reverse, twice.
        shared = len(
            list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*names, strict=False)))
        )
        names = [name[shared:][::-1] for name in names]
    return dict(zip(map("".join, names), files.values(), strict=True))


def subfolder_named(folder: Path, names: Sequence[str]) -> Path | None:
    return next((sub for sub in subfolders(folder) if sub.name.lower() in names), None)
