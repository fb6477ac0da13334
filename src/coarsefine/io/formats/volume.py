"""A volume as its file stores it, with its place in the patient or the scanner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from coarsefine.data.rows import Array


@dataclass(frozen=True)
class Volume:
    shape: tuple[int, ...]
    """The lengths of three spatial axes, and the number of channels."""
    dims: int
    """How many of the spatial axes the file has."""
    affine: Array
    """Takes a cell's indices to its place, on axes that run to the right, the front and the top."""
    spacing: tuple[float, ...]
    """A cell's three edges, in millimetres."""
    dtype: str
    read: Callable[[], Array]
    """Returns the values, with their axes in the order of `shape`."""
    nifti: Any = None
    """nibabel's image, if the file is NIfTI."""
