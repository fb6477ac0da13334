"""MNIST's IDX files, packed with gzip or not. Fashion-MNIST and KMNIST use them too."""

import gzip
import io
import math
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, describe
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.limits import SMALL_ARCHIVE_BYTES, check_limit
from coarsefine.io.paths import entries

NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d-ubyte(?:\.gz)?", re.I)
DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
GZIP = b"\x1f\x8b"


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if path.is_file() and NAME.fullmatch(path.name):
        raise CoarsefineError(f"{path} is one of several IDX files. Give their folder.")
    files = _files(path) if path.is_dir() else {}
    pairs: dict[str, tuple[Rows, Rows]] = {}
    for split in sorted({split for split, _ in files}, reverse=True):
        for kind in ("images", "labels"):
            if (split, kind) not in files:
                raise CoarsefineError(f"{path} has no IDX file of {split} {kind}. Add it.")
        pairs[split] = read(files[split, "images"])[:, None], read(files[split, "labels"])
    if not pairs:
        return None
    return catalogue_of("IDX files", pairs, path, replace(options, channel_axis="first"), like)


def read(path: Path) -> Array:
    try:
        content = path.read_bytes()
        # Browsers unpack these files and keep their names, so the content decides.
        with gzip.open(path) if content.startswith(GZIP) else io.BytesIO(content) as file:
            start = file.read(4)
            if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in DTYPES or not start[3]:
                raise ValueError("it does not start as an IDX file does")
            dtype, axes = np.dtype(DTYPES[start[2]]), start[3]
            shape = np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
            size = math.prod(shape) * dtype.itemsize
            check_limit(path, size, "bytes", SMALL_ARCHIVE_BYTES, "Save it as .npy or HDF5.")
            content = file.read(size + 1)  # No more is unpacked than the header declares.
        if len(content) != size:
            raise ValueError(f"it has {len(content):,} bytes where its header promises {size:,}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise CoarsefineError(f"Cannot read {path}: {describe(error)}. Copy it again.") from error
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    """Return the files by split and kind. They may be in raw/, or in folders named like them."""
    listed = entries(folder)
    for below in [p for p in listed if p.is_dir() and (p.name == "raw" or NAME.fullmatch(p.name))]:
        listed += entries(below)
    named = [(m, p) for p in listed if (m := NAME.fullmatch(p.name)) and p.is_file()]
    if len(sets := sorted({match[1].lower() for match, _ in named})) > 1:
        raise CoarsefineError(
            f"{folder} holds the IDX files of several data sets, whose names start with "
            f"{', '.join(map(repr, sets))}. Move one set into a folder of its own."
        )
    return {("train" if m[2].lower() == "train" else "test", m[3].lower()): p for m, p in named}
