"""What a file of one sample says about itself, and what all its formats share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from coarsefine.errors import CoarsefineError, DamagedSampleError, describe
from coarsefine.grids.level import Grid
from coarsefine.io.limits import FILE_CELLS, check_limit


@dataclass(frozen=True)
class Header:
    """What is known of a file without decoding it."""

    kind: str
    """One of image, TIFF stack, NIfTI volume, recording and array."""
    channels: int
    grid: Grid
    """The size before any rotation that an image asks for."""
    dtype: str
    spacing: tuple[float, ...] | None = None
    """A cell's edges, in millimetres, or for a recording in seconds."""
    nodata: str | None = None
    """The value of missing cells, as the file's tag spells it."""
    has_alpha: bool = False
    """Whether a further band is marked as transparency. `channels` does not count it."""


def check_cells(path: Path | str, grid: Grid) -> None:
    check_limit(path, math.prod(grid), "cells", FILE_CELLS, "Cut it into parts.")


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Turn any error in reading `path` into one of ours that names the `remedy`."""
    try:
        yield
    except CoarsefineError:
        raise
    except Exception as error:
        if "imagecodecs" in str(error):
            remedy = "Run 'pip install imagecodecs'."
        raise DamagedSampleError(f"Cannot read {path}: {describe(error)}. {remedy}") from error


def extra(package: str, path: Path) -> Any:
    """Import and return an optional package that `path` needs."""
    try:
        return import_module(package)
    except (ImportError, OSError) as error:
        raise CoarsefineError(
            f"Reading {path} needs {package}: {describe(error)}. Run 'pip install {package}'."
        ) from error
