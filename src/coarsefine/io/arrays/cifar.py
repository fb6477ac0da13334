"""The binary archives of CIFAR-10 and CIFAR-100, packed or unpacked."""

import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, check_choice, describe
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.limits import SMALL_ARCHIVE_BYTES, check_limit
from coarsefine.io.paths import entries

IMAGE_SHAPE = (3, 32, 32)
IMAGE_BYTES = 3072
CIFAR10_BATCH = re.compile(r"(data_batch_\d+|test_batch)\.bin")
CIFAR100_BATCH = re.compile(r"(train|test)\.bin")
CLASS_NAMES = re.compile(r"batches\.meta\.txt|(coarse|fine)_label_names\.txt")
PICKLED = re.compile(r"data_batch_1(\.mat)?|meta(\.mat)?")
ARCHIVES = (".tar.gz", ".tgz", ".tar")


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not (files := _contents(path)):
        return None
    is_cifar100 = not any(map(CIFAR10_BATCH.fullmatch, files))
    kinds = ["coarse", "fine"] if is_cifar100 else ["labels"]
    kind = options.target_key or kinds[-1]
    check_choice("--target-key", kind, kinds)
    listing = files.get(f"{kind}_label_names.txt" if is_cifar100 else "batches.meta.txt", b"")
    names = listing.decode("utf-8-sig", "replace").split() or None
    batches = sorted(filter((CIFAR100_BATCH if is_cifar100 else CIFAR10_BATCH).fullmatch, files))
    pairs: dict[str, tuple[Rows, Rows]] = {}
    for split in ("train", "test"):
        split_batches = [name for name in batches if name.startswith("test") == (split == "test")]
        if split_batches:
            records = np.concatenate(
                [_records(files[n], len(kinds), path / n) for n in split_batches]
            )
            images = np.ascontiguousarray(records[:, len(kinds) :]).reshape(-1, *IMAGE_SHAPE)
            labels = records[:, kinds.index(kind)].copy()
            pairs[split] = images, labels
            if labels.max() >= (len(names) if names else 100):
                raise CoarsefineError(
                    f"The {split} split of {path} has the label {labels.max()}, which is none of "
                    "its classes. Copy the archive again."
                )
    found = catalogue_of("CIFAR", pairs, path, replace(options, channel_axis="first"), like)
    return replace(found, class_names=None if options.restoration else names)


def _records(content: bytes, labels: int, origin: Path) -> Array:
    """Return a row of bytes for each sample: `labels` bytes of labels, and then the image."""
    if not content or len(content) % (labels + IMAGE_BYTES):
        raise CoarsefineError(
            f"{origin} has {len(content):,} bytes, which are no whole number of CIFAR's records "
            f"of {labels + IMAGE_BYTES:,}. Copy it again."
        )
    return np.frombuffer(content, np.uint8).reshape(-1, labels + IMAGE_BYTES)


def _is_wanted(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (CIFAR10_BATCH, CIFAR100_BATCH, CLASS_NAMES))


def _contents(path: Path) -> dict[str, bytes]:
    """Return CIFAR's files by name, or none for other data. Nothing is unpacked to the disk."""
    is_archive = path.is_file() and path.name.lower().endswith(ARCHIVES)
    try:
        files, seen = _packed(path) if is_archive else _unpacked(path)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise CoarsefineError(f"Cannot read {path}: {describe(error)}. Copy it again.") from error
    if any(CIFAR10_BATCH.fullmatch(name) or CIFAR100_BATCH.fullmatch(name) for name in files):
        return files
    if any(map(PICKLED.fullmatch, seen)) and any(name.startswith("test") for name in seen):
        raise CoarsefineError(
            f"{path} is CIFAR's Python or MATLAB version, which is not read: opening a pickle "
            "can run code. Download the binary version."
        )
    if is_archive:
        raise CoarsefineError(f"{path} is an archive, and none of CIFAR's. Unpack it.")
    return {}


def _packed(path: Path) -> tuple[dict[str, bytes], list[str]]:
    """Return the contents of CIFAR's files in an archive, and the names of all its members."""
    files, seen = {}, []
    with tarfile.open(path, "r:*") as archive:
        for member in archive:
            size = member.offset_data + member.size
            check_limit(path, size, "bytes or more", SMALL_ARCHIVE_BYTES, "Unpack it.")
            name = PurePosixPath(member.name).name
            seen.append(name)
            if member.isfile() and _is_wanted(name) and (file := archive.extractfile(member)):
                files[name] = file.read()
    return files, seen


def _unpacked(path: Path) -> tuple[dict[str, bytes], list[str]]:
    """Return the contents of CIFAR's files in a folder, and the names that look like CIFAR's."""
    listed = entries(path) if path.is_dir() else []
    if len(inner := [p for p in listed if p.is_dir() and p.name.startswith("cifar-10")]) == 1:
        listed += entries(inner[0])
    named = [p for p in listed if (_is_wanted(p.name) or PICKLED.fullmatch(p.name)) and p.is_file()]
    tests = [p.name for p in listed if p.name.startswith("test") and p.is_file()]
    files = {p.name: p.read_bytes() for p in named if _is_wanted(p.name)}
    return files, [p.name for p in named] + tests
