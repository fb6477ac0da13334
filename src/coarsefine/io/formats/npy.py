"""NumPy's files. One .npy file may be one sample, which is mapped and not read."""

from pathlib import Path
from typing import IO

import numpy as np

from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array, check_sample_count
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.io.formats.common import Decoding, FileFormat, Header
from coarsefine.io.limits import ARCHIVE_BYTES, check_limit


def load(path: Path, key: str | None = None) -> Array:
    """Return a .npy file mapped into memory, or the array `key` of a .npz file."""
    if key is None and not (path.is_file() and path.suffix.lower() == ".npy"):
        raise CoarsefineError(f"There is no .npy file {path}. Check the path.")
    try:
        if key is None:
            array: Array = np.load(path, mmap_mode="r")
        else:
            with np.load(path) as archive:
                size = max(
                    f.file_size for f in archive.zip.infolist() if f.filename.startswith(key)
                )
                check_limit(f"{key} in {path}", size, "bytes", ARCHIVE_BYTES, "Use .npy or HDF5.")
                array = archive[key]
        check_sample_count(len(array) if array.ndim > 1 else 0, path)
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        if array.dtype.kind not in "biufU" or array.dtype == np.longdouble:
            raise ValueError(f"it holds {array.dtype}")
    except CoarsefineError:
        raise
    except Exception as error:
        what = f"{key} in {path}" if key else path
        raise CoarsefineError(
            f"Cannot read {what}: {describe(error)}. "
            "Save it with NumPy as an array of real numbers, all samples in one shape."
        ) from error
    return array


def write_npy_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Write the header of a .npy file, whose values are to follow."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _read(path: Path, decoding: Decoding) -> Array:
    cells, axis = load(path), decoding.axis or "none"
    if cells.dtype.kind not in "biuf" or cells.ndim < (1 if axis == "none" else 2):
        raise CoarsefineError(
            f"{path} is {format_shape(cells.shape)} of {cells.dtype}, which is no grid of numbers "
            f"with the channel axis {axis!r}. Check --channel-axis."
        )
    return cells[None] if axis == "none" else np.moveaxis(cells, 0 if axis == "first" else -1, 0)


def _header(path: Path, decoding: Decoding) -> Header:
    cells = _read(path, decoding)
    return Header("array", len(cells), cells.shape[1:], cells.dtype.name)


def _lazy_sample(path: Path, decoding: Decoding) -> LazySample:
    """The file is mapped for each read, which holds none open."""
    cells = _read(path, decoding)
    return LazySample(lambda at: np.array(_read(path, decoding)[at]), cells.shape, cells.dtype)


FORMAT = FileFormat((".npy",), _header, _read, lazy_sample=_lazy_sample)
