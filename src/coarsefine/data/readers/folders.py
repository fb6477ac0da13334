"""Walking folders as people have them."""

import hashlib
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from coarsefine.errors import CoarsefineError

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}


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
    return [path for path in entries(folder) if path.is_dir()]


def image_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """The images in and below a folder. A link back to a folder above is not followed."""
    if (real := folder.resolve()) in above:
        return []
    files = []
    for path in entries(folder):
        if path.is_dir():
            files += image_files(path, above | {real})
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            files.append(path)
    return files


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
    # A lone "train" among other folders is a class of vehicle, not a split.
    is_split = len(splits) > 1 or (splits and len(folders) == 1)
    return splits if is_split else {"train": root}


def digest_of(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()


def digest_files(files: Iterable[Path]) -> str:
    return digest_of(f"{text(file.name)}:{file.stat().st_size}/" for file in files)
