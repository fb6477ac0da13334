"""Walking folders as people have them."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from coarsefine.errors import CoarsefineError, warn
from coarsefine.io import formats

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
NOTE_SUFFIXES = {
    "",
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".yaml",
    ".db",
    ".ini",
    ".py",
    ".pdf",
}
"""What lies beside data without being data."""


def text(name: str) -> str:
    """A name in one Unicode form, since macOS stores accents in another."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> list[Path]:
    """A folder's contents in order, without hidden files and archive litter."""
    try:
        found = [p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise CoarsefineError(
            f"Cannot list {folder}: {error.strerror}. Check the path and its permissions."
        ) from error
    return sorted(found, key=lambda path: text(path.name))


def subfolders(folder: Path) -> list[Path]:
    found = entries(folder)
    for link in (p for p in found if not p.suffix and p.is_symlink() and not p.exists()):
        raise CoarsefineError(
            f"{link} is a link to {link.readlink()}, which does not exist. Mount that, or remove "
            "the link."
        )
    return [path for path in found if path.is_dir()]


def all_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """The files in and below a folder. A link back to a folder above is not followed."""
    real = folder.resolve()
    if any(walked.is_relative_to(real) for walked in above):
        return []
    files = []
    for path in entries(folder):
        files += all_files(path, above | {real}) if path.is_dir() else [path]
    return files


def sample_files(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """The files with these suffixes, or else those of the folder's commonest format."""
    files = all_files(folder)
    suffixes = suffixes or formats.commonest(files)
    return [file for file in files if formats.suffix(file) in suffixes]


def warn_of_unread(root: Path, read: Iterable[Path]) -> None:
    used = set(read)
    left = [f for f in all_files(root) if f not in used and f.suffix.lower() not in NOTE_SUFFIXES]
    if left:
        warn(
            f"{len(left):,} files were not read, such as {left[0]}. Their format is not supported, "
            "or they lie outside the splits and the labelled folders."
        )


def words(name: str) -> list[str]:
    """As in x_train, train/x or XTrain."""
    return re.split(r"[_/. -]", re.sub(r"(?<=[a-zXY])(?=[A-Z][a-z]{2})", " ", name).lower())


def split_folders(root: Path) -> dict[str, Path]:
    """The folders of the given splits, or `root` itself as the training split."""
    folders = subfolders(root)
    splits: dict[str, Path] = {}
    for folder in folders:
        if split := SPLIT_NAMES.get(folder.name.lower()):
            if split in splits:
                raise CoarsefineError(
                    f"Both {splits[split]} and {folder} name the {split} split. Keep one of them."
                )
            splits[split] = folder
    # A lone "train" of images among other folders is a class of vehicle, not a split.
    is_split = len(splits) > 1 or any(len(folders) == 1 or subfolders(f) for f in splits.values())
    return splits if is_split else {"train": root}


def digest_of(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()


def digest_files(files: Sequence[Path]) -> str:
    names = [f"{text(file.name)}:{file.stat().st_size}/" for file in files]
    return digest_of([*names, *(file.read_bytes() for file in files[:: len(files) // 8 + 1])])
