"""Listing the files and splits in a folder."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from coarsefine.errors import CoarsefineError, DamagedSampleError, warn
from coarsefine.io import formats
from coarsefine.io.formats import volumes
from coarsefine.io.unread import NOTE_SUFFIXES, UNREAD, about_unread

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
STRAYS = 0.1
"""Files in a format that is not read may have caused a refusal if they are this share of all."""
MASK_WORD = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|label|lbl|gt|ground[ _-]?truth|annotation)s?(?![a-z])"
)


def normalised(name: str) -> str:
    """Return `name` in Unicode's composed form, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


class _Listing(NamedTuple):
    entries: list[Path]
    folders: set[Path]
    """Those entries that are folders or links to one, though they may count as a sample's file."""
    broken_links: list[Path]


_listings: ContextVar[dict[Path, _Listing] | None] = ContextVar("listings", default=None)


@contextmanager
def one_listing() -> Iterator[None]:
    """List each folder only once, however many readers look at it."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def _listing(folder: Path) -> _Listing:
    if (known := _listings.get()) is None:
        known = {}
    if folder not in known:
        try:
            with os.scandir(folder) as scan:
                found = [one for one in scan if not one.name.startswith((".", "__MACOSX"))]
            found.sort(key=lambda one: normalised(one.name))
            paths = [folder / one.name for one in found]
            others = [
                (one, path) for one, path in zip(found, paths, strict=True) if not one.is_file()
            ]
            folders = {path for one, path in others if one.is_dir()}
        except OSError as error:
            raise CoarsefineError(
                f"Cannot list {folder}: {error.strerror}. Check the path and its permissions."
            ) from error
        broken = [path for one, path in others if one.is_symlink() and not path.exists()]
        known[folder] = _Listing(paths, folders, broken)
    return known[folder]


def entries(folder: Path) -> list[Path]:
    """Return a folder's contents in order, without hidden files and __MACOSX."""
    return [*_listing(folder).entries]


def subfolders(folder: Path) -> list[Path]:
    listing = _listing(folder)
    for path in listing.broken_links:
        if not path.suffix:
            raise CoarsefineError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount that, or "
                "remove the link."
            )
    found = filter(formats.is_folder, listing.folders)
    return sorted(found, key=lambda path: normalised(path.name))


def all_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the files in and below a folder. A link back to a folder above is not followed."""
    real = folder.resolve()
    if any(walked.is_relative_to(real) for walked in ancestors):
        return []
    if not (listing := _listing(folder)).folders:
        return [*listing.entries]
    files = []
    for path in listing.entries:
        if path not in listing.folders:
            files.append(path)
        elif formats.is_folder(path):
            files += all_files(path, ancestors | {real})
        else:
            files += _with_volumes_inside(path) if formats.is_series(path) else [path]
    return files


def _with_volumes_inside(series: Path) -> list[Path]:
    """Return a DICOM series with any mask in its folder, or the volume that it was made into."""
    inside = [file for file in entries(series) if formats.suffix(file) in volumes.LIBRARIES]
    return [series, *inside] if all(is_named_as_mask(file.name) for file in inside) else inside


def sample_files(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Return the files with these suffixes, or else those of the folder's commonest format."""
    files = all_files(folder)
    own = [*map(formats.suffix, files)]
    suffixes = suffixes or formats.commonest(own)
    return [file for file, suffix in zip(files, own, strict=True) if suffix in suffixes]


def warn_of_unread(root: Path, read: Iterable[Path]) -> None:
    used = set(read)
    left = [f for f in all_files(root) if f not in used and formats.suffix(f) not in NOTE_SUFFIXES]
    if left:
        used = {file for sample in used for file in formats.data_files(sample)}
        left = [file for file in left if file not in used]
    if left:
        cause = about_unread(left) or (
            "Their format is not supported, or they lie outside the splits and the labelled "
            "folders."
        )
        warn(f"{len(left):,} files were not read, such as {left[0]}. {cause}")


@contextmanager
def naming_unread_formats(path: Path) -> Iterator[None]:
    """Begin a refusal by naming a format that is not read, if many files at `path` have it."""
    try:
        yield
    except DamagedSampleError:
        raise
    except CoarsefineError as error:
        is_table = path.is_file() and path.suffix.lower() in NOTE_SUFFIXES
        if UNREAD in str(error) or not (is_table or formats.is_folder(path)):
            raise
        if cause := unread_format(path.parent if is_table else path):
            raise CoarsefineError(f"{cause} Without them: {error}") from error
        raise


def unread_format(path: Path) -> str | None:
    """Return a message on a format that is not read, if many of the files at `path` have it."""
    files = all_files(path) if formats.is_folder(path) else [path]
    return about_unread([f for f in files if formats.suffix(f) not in NOTE_SUFFIXES], STRAYS)


def is_named_as_mask(name: str) -> bool:
    return bool(MASK_WORD.search(spaced(name)))


def spaced(name: str) -> str:
    """Return a name in lower case, with a space where a capital began a word."""
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()


def words(name: str) -> list[str]:
    """Split a name such as x_train, train/x or XTrain into lower-case words."""
    return re.split(r"[_/. -]", re.sub(r"(?<=[a-zXY])(?=[A-Z][a-z]{2})", " ", name).lower())


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. Without split folders, `root` is the training split."""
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
