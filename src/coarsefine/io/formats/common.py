"""What a file of one sample says about itself, and what all its formats share."""

import math
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, DamagedSampleError, describe
from coarsefine.grids.level import Grid
from coarsefine.io.limits import FILE_CELLS, check_limit
from coarsefine.runtime.files import atomic_write


class Header(NamedTuple):
    """What is known of a file without decoding it."""

    kind: str
    """One of image, TIFF stack, volume, OME-Zarr, recording and array."""
    channels: int
    grid: Grid
    """The size that reading gives, when an image is upright."""
    dtype: str
    spacing: tuple[float, ...] | None = None
    """A cell's edges, in millimetres, or for a recording in seconds."""
    nodata: str | None = None
    """The value of missing cells, as the file's tag spells it. It is "nan" for a mask of them."""
    has_alpha: bool = False
    """Whether a further band is marked as transparency. `channels` does not count it."""
    orientation: int = 1
    """The EXIF orientation that reading applies."""


class Decoding(NamedTuple):
    axis: str | None = None
    """Where an array has its channels. With "first", a TIFF's pages are channels, not slices."""
    grey: bool = False
    """Whether an 8-bit colour image is converted to grey."""
    alpha: bool = False
    """Whether transparency is read as a last channel."""


@dataclass(frozen=True)
class FileFormat:
    """How one kind of file is read, and how a prediction for it is written."""

    suffixes: tuple[str, ...]
    header: Callable[[Path, Decoding], Header]
    read: Callable[[Path, Decoding], Array]
    """Returns the values, channels first and upright."""
    write: Callable[[Path, Array, Path], None] | None = None
    """Takes the target, values of shape (channels, *grid), and the file that they are for."""
    lazy_sample: Callable[[Path, Decoding], LazySample | None] = lambda path, decoding: None
    """Returns a sample that is read region by region, if the file allows that."""
    result_suffixes: Callable[[Path, int, int, str], tuple[str, ...]] | None = None
    """Those that keep a result's channels, axes and dtype, if they are not the format's own."""
    check_aligned: Callable[[Path, Path, str], None] | None = None
    """Refuses a second file, with some role, that lies elsewhere in space than the first."""
    data_files: Callable[[Path], list[Path]] | None = None
    """Returns the files that hold the values, if the path itself is a folder or only a header."""
    holds_scans: bool = False
    """Whether the values are measurements, for which the dtype is only a way of storing them."""


def suffix(path: Path) -> str:
    """Return the suffix in lower case. One that ends in .gz has the one before it too."""
    start, dot, end = path.name.lower().rpartition(".")
    if end == "gz":
        return "".join(path.suffixes[-2:]).lower()
    return dot + end if start and end else ""


def check_cells(path: Path | str, grid: Grid) -> None:
    check_limit(path, math.prod(grid), "cells", FILE_CELLS, "Cut it into parts.")


@contextmanager
def reading(path: Path | str, remedy: str) -> Iterator[None]:
    """Turn any error in reading `path` into one of ours that names the `remedy`."""
    try:
        yield
    except CoarsefineError:
        raise
    except Exception as error:
        if "imagecodecs" in str(error):
            remedy = "Run 'pip install imagecodecs'."
        cause = describe(error)
        if "SimpleITK" in cause:  # Its first line only names a place in its own source.
            cause = re.sub(r".*(ERROR|\(0x\w+\)): ", "", str(error).strip().splitlines()[-1])
        raise DamagedSampleError(f"Cannot read {path}: {cause.rstrip('.')}. {remedy}") from error


@contextmanager
def written_by_name(target: Path) -> Iterator[Path]:
    """Yield a path with the suffix of `target`, for a library that writes to no open file."""
    with atomic_write(target) as file, TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        yield (draft := Path(folder, f"draft{suffix(target)}"))
        with draft.open("rb") as written:
            shutil.copyfileobj(written, file)


def extra(package: str, path: Path | str) -> Any:
    """Import and return an optional package that `path` needs."""
    try:
        return import_module(package)
    except (ImportError, OSError) as error:
        raise CoarsefineError(
            f"Reading {path} needs {package}: {describe(error)}. Run 'pip install {package}'."
        ) from error
