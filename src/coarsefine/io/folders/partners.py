"""Two folders whose files belong together by name: [SPLIT/]A/ and B/, or A/SPLIT/ and B/SPLIT/."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.paths import sample_files, split_folders, subfolders, text

Pairs = list[tuple[Path, Path]]


def partner_folders(
    root: Path, first: Sequence[str], second: Sequence[str]
) -> dict[str, tuple[Path, Path]]:
    """Each split's folder by one of the `first` names, and that by one of the `second`."""
    ours, theirs = _named(root, first), _named(root, second)
    found: dict[str, tuple[Path | None, Path | None]]
    if ours and theirs:
        splits = split_folders(theirs)
        found = {split: (sub, splits.get(split)) for split, sub in split_folders(ours).items()}
    else:
        found = {
            split: (_named(sub, first), _named(sub, second))
            for split, sub in split_folders(root).items()
        }
    if not any(folder for folder, _ in found.values()):
        return {}
    whole = {split: (a, b) for split, (a, b) in found.items() if a and b}
    # Test images often come without their partners.
    if lacking := sorted(found.keys() - whole.keys() - {"test"}):
        raise CoarsefineError(
            f"The {lacking[0]} split of {root} needs both an {first[0]} and a {second[0]} folder. "
            f"The {second[0]} folder may be named {', '.join(second)}."
        )
    return whole


def partners(first: Path, second: Path) -> Pairs:
    a, b = by_stem(first), by_stem(second)
    if a.keys().isdisjoint(b):
        a, b = _by_core(a), _by_core(b)
    for ours, theirs, folder in ((a, b, second), (b, a, first)):
        if lone := [file for stem, file in ours.items() if stem not in theirs]:
            raise CoarsefineError(
                f"{lone[0]} has no partner in {folder} ({len(lone)} such files). Partners must "
                "have the same name, apart from the extension and what all names of a folder share."
            )
    return [(file, b[stem]) for stem, file in a.items()]


def stems(folder: Path) -> dict[Path, str]:
    files = sample_files(folder)
    return {
        file: text(formats.with_suffix(file.relative_to(folder), "").as_posix()) for file in files
    }


def by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file, stem in stems(folder).items():
        if found.setdefault(stem, file) != file:
            raise CoarsefineError(f"{found[stem]} and {file} have the same name. Keep one of them.")
    if not found:
        raise CoarsefineError(
            f"{folder} holds no files that can be read ({', '.join(sorted(formats.SUFFIXES))}). "
            "Convert them to one of these."
        )
    return found


def _by_core(files: dict[str, Path]) -> dict[str, Path]:
    """By their names without what all begin and end with, as in img_7 and 7_mask."""
    names = [re.findall(r"\d+|[^\W\d_]+|.", stem) for stem in files]
    if len(names) == 1:  # Nothing tells what is its own, so go by its first number.
        return {next(filter(str.isdigit, names[0]), ""): next(iter(files.values()))}
    for _ in range(2):
        shared = len(list(takewhile(lambda own: len(set(own)) == 1, zip(*names, strict=False))))
        names = [name[shared:][::-1] for name in names]
    return dict(zip(map("".join, names), files.values(), strict=True))


def _named(folder: Path, names: Sequence[str]) -> Path | None:
    return next((sub for sub in subfolders(folder) if sub.name.lower() in names), None)
