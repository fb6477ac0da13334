"""A folder for each case, in which each channel is a file of its own, such as t1 and flair."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.catalogue import Catalogue

MOST_CHANNELS = 16


def names_of(files: Sequence[Path]) -> list[str]:
    """Return the words in the name of each of a case's files that not all of them have."""
    words = [re.split(r"[_. -]+", formats.stem(file).lower()) for file in files]
    shared = set(words[0]).intersection(*words)
    return ["_".join(word for word in some if word not in shared) or some[-1] for some in words]


def channel_files(files: Sequence[Path], names: Sequence[str]) -> dict[Path, list[Path]]:
    """Return each folder's files with these `names`, in that order, under the first of them."""
    cases = defaultdict(list)
    for file in files:
        cases[file.parent].append(file)
    found = (chosen(some, names) for some in cases.values())
    return {channels[0]: channels for channels in found}


def chosen(files: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Return those of one case's files that have these `names`, in that order."""
    return [_file_named(name, files) for name in names]


def case_name(file: Path, name: Path) -> Path:
    """Return the name of a case's result, from a channel's file and its `name` within the data."""
    case = name.parent if name.parent.name else Path(file.resolve().parent.name)
    return case.with_name(case.name + name.name.removeprefix(formats.stem(name)))


def recorded(catalogue: Catalogue, names: list[str] | None) -> Catalogue:
    """Return `catalogue` with the names of its channels' files, if it has such."""
    if names is None:
        return catalogue
    notes = [*catalogue.notes, f"Each case's channels are its files {', '.join(names)}."]
    return replace(catalogue, choices=catalogue.choices | {"channel_names": names}, notes=notes)


def common_names(cases: Sequence[Sequence[Path]]) -> list[str]:
    """Return the channels' names in alphabetical order, if every case has files of just those."""
    names = sorted(names_of(cases[0]))
    for files in cases:
        if (own := sorted(names_of(files))) != names:
            raise CoarsefineError(
                f"{files[0].parent} has the files {', '.join(own)}, but {cases[0][0].parent} has "
                f"{', '.join(names)}. Give every case the same, or choose its channels with "
                "--channel-names."
            )
    if len(names) > MOST_CHANNELS or all(map(str.isdigit, names)):
        raise CoarsefineError(
            f"{cases[0][0].parent} has {len(names)} files for one target, and they may be slices "
            "or channels. Save slices as one volume, or list the channels with --channel-names."
        )
    return names


def _file_named(name: str, files: Sequence[Path]) -> Path:
    own = names_of(files)
    found = [file for file, word in zip(files, own, strict=True) if word == name.lower()]
    # Where the folder has other files than in training, other words tell them apart.
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(name.lower())}(?![a-z0-9])")
    found = found or [f for f in files if pattern.search(re.sub("[. -]", "_", f.name.lower()))]
    if len(found) != 1:
        raise CoarsefineError(
            f"{files[0].parent} must have one file for the channel {name}, and it has "
            f"{', '.join(own)}. Add or rename that file, or remove the case."
        )
    return found[0]
