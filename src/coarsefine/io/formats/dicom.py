"""DICOM, through SimpleITK.

A folder with a series of slices is one volume, and a lone file is one image. Values are those
after each file's own slope and intercept.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, DamagedSampleError
from coarsefine.io.formats import itk, pictures
from coarsefine.io.formats.common import Decoding, FileFormat, Header, check_cells, reading, suffix
from coarsefine.io.formats.volume import Volume

SUFFIXES = (".dcm", ".dicom", ".ima")
SERIES, POSITION, IMAGE_TYPE = "0020|000e", "0020|0032", "0008|0008"
FEWEST_SLICES, LOOKED_AT_FILES = 3, 12
MASK_FOLDERS = "masks", "mask", "labels", "annotations"
UNEVEN = 0.2
"""How far a slice may lie from its place on an even grid, as a share of the step between two."""
HEAD_BYTES, REMEMBERED_FOLDERS = 512, 2**16
REMEDY = "Copy it again, or remove it."
CONVERT = "Convert it to NIfTI, as dcm2niix does."


def is_file(path: Path) -> bool:
    """Return whether this is a DICOM file. Scanners often give them no suffix, or a number."""
    ending = suffix(path)
    if ending in SUFFIXES:
        return True
    is_unnamed = not ending[1:].isalpha() and path.name.upper() not in ("DICOMDIR", "DIRFILE")
    return is_unnamed and isfile(path) and _head(path)[128:132] == b"DICM"  # noqa: PTH113


def is_series(path: Path) -> bool:
    """Return whether this is a folder of slices, and not one of images that stand alone."""
    return isdir(path) and _is_series(path.absolute(), path.stat().st_ctime_ns)  # noqa: PTH112


@lru_cache(REMEMBERED_FOLDERS)
def _is_series(folder: Path, changed: int) -> bool:
    files = [
        *islice(filter(is_file, islice(_contents(folder), 2 * LOOKED_AT_FILES)), LOOKED_AT_FILES)
    ]
    if len(files) < FEWEST_SLICES or any(map(Path.is_dir, _contents(folder))):
        return False
    # Slices that each have a picture, as a copy or as a mask, are images.
    beside = [folder.parent / name for name in MASK_FOLDERS]
    beside += [folder.parent.parent / name / folder.name for name in MASK_FOLDERS]
    if any(_has_pictures_of(files, one) for one in (folder, *beside)):
        return False
    return bool(_stacks([*filter(None, map(_reader_or_none, files))]))


def _has_pictures_of(files: Sequence[Path], folder: Path) -> bool:
    """Return whether `folder` has a picture for most slices of the folder that holds `files`."""
    count = sum(suffix(file) in pictures.FORMAT.suffixes for file in _contents(folder))
    return count >= FEWEST_SLICES and count > len(files_of(files[0].parent)) / 2


def files_of(folder: Path) -> list[Path]:
    return [*filter(is_file, _contents(folder))]


def open_volume(folder: Path) -> Volume:
    """Return a series with its slices in the order of their positions, whatever their names."""
    slices = _slices(folder)
    first = slices[0]
    normal = np.reshape(first.GetDirection(), (3, 3))[:, 2]
    slices.sort(key=lambda one: normal @ one.GetOrigin())
    affines = np.array([itk.affine_of(one) for one in slices])
    places, affine = affines[:, :3, 3], affines[0].copy()
    # In a tilted gantry, the step between slices is not at right angles to them.
    affine[:3, 2] = step = (places[-1] - places[0]) / (len(slices) - 1)
    forms = {(one.GetSize(), one.GetNumberOfComponents()) for one in slices}
    if len(forms) > 1 or not np.allclose(affines[:, :3, :2], affine[:3, :2], atol=0.01):
        raise CoarsefineError(
            f"The slices in {folder} differ in size or direction, as those of a localizer do. "
            "Remove the folder, or the slices that do not belong."
        )
    gaps, thickness = np.linalg.norm(np.diff(places, axis=0), axis=1), math.hypot(*step)
    if gaps.min() < UNEVEN * np.median(gaps) or not gaps.min():
        raise CoarsefineError(
            f"{folder} has several slices at one position, such as "
            f"{Path(slices[gaps.argmin()].GetFileName()).name}. Remove any copies. If they are "
            "time points or echoes, convert the series to NIfTI, as dcm2niix does."
        )
    even = np.linspace(places[0], places[-1], len(slices))
    if np.linalg.norm(places - even, axis=1).max() > UNEVEN * thickness:
        raise CoarsefineError(
            f"The slices in {folder} are from {gaps.min():.3g} to {gaps.max():.3g} mm apart. If "
            "some are missing, copy them again. Otherwise resample the series, as dcm2niix does."
        )
    dtypes = {itk.dtype_of(one).name for one in slices}
    dtype = "float32" if len(dtypes) > 1 or "float64" in dtypes else dtypes.pop()
    shape = (*first.GetSize()[:2], len(slices), first.GetNumberOfComponents())

    def read() -> Array:
        # ITK's reader of a series would cast every slice to the type of the first.
        cells = np.empty(shape, dtype, order="F")
        for number, one in enumerate(slices):
            with reading(one.GetFileName(), REMEDY):
                cells[:, :, number] = itk.cells_of(one)[:, :, 0]
        return cells

    return Volume(shape, 3, affine, (*first.GetSpacing()[:2], thickness), dtype, read)


def _slices(folder: Path) -> list[Any]:
    """Return a reader for each slice of the folder's one series. Scouts are left out."""
    readers = {file: _reader_or_none(file) for file in files_of(folder)}
    found = [*filter(None, readers.values())]
    slices, *others = _stacks(found)
    if others or len(slices) <= len(found) / 2:
        raise CoarsefineError(
            f"{folder} holds several DICOM series, or many images that are no slices of its "
            "series. Put each series into a folder of its own."
        )
    # A file's first bytes name its kind of object, which tells a damaged slice from a report.
    kind = _tag(slices[0], "0008|0016").encode()
    for file, reader in readers.items():
        if reader is None and (len(head := _head(file)) < HEAD_BYTES or kind in head):
            raise DamagedSampleError(f"Cannot read the slice {file}. Copy it again.")
    return [*map(_checked, slices)]


def _stacks(readers: Sequence[Any]) -> list[list[Any]]:
    """Return the slices of each series that has several with a position."""
    by_series = defaultdict(list)
    for reader in readers:
        if _tag(reader, POSITION):
            by_series[_tag(reader, SERIES)].append(reader)
    return [some for some in by_series.values() if len(some) >= FEWEST_SLICES]


def _checked(reader: Any) -> Any:
    path = reader.GetFileName()
    if _tag(reader, "0008|0060") == "SEG":
        raise CoarsefineError(
            f"{path} is a DICOM segmentation, which is not read. Convert it to NRRD or NIfTI, as "
            "dcmqi's segimage2itkimage does."
        )
    if reader.GetSize()[2] > 1 or "MOSAIC" in _tag(reader, IMAGE_TYPE):
        raise CoarsefineError(
            f"{path} is multi-frame or mosaic DICOM, which is not read. {CONVERT}"
        )
    if reader.GetNumberOfComponents() > 1 and itk.dtype_of(reader).itemsize > 1:
        # GDCM decodes some of those wrongly.
        raise CoarsefineError(
            f"{path} has colour of over 8 bits, which is not read. Save it as TIFF."
        )
    return reader


def _reader_or_none(file: Path) -> Any:
    with suppress(RuntimeError):
        return itk.open_reader(file, "GDCMImageIO")
    return None


def _tag(reader: Any, key: str) -> str:
    return str(reader.GetMetaData(key)).strip(" \0") if reader.HasMetaDataKey(key) else ""


def _contents(folder: Path) -> Iterator[Path]:
    with suppress(OSError):  # Listing the data reports that.
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
        yield from map(folder.joinpath, names)


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(HEAD_BYTES)
    return b""


def _open_image(path: Path) -> Any:
    if (reader := _reader_or_none(path)) is None:
        raise DamagedSampleError(
            f"{path} is damaged, or is DICOM without an image, such as a report or an RTSTRUCT. "
            "Copy it again or remove it. Convert contours to masks, as plastimatch does."
        )
    return _checked(reader)


def _header(path: Path, decoding: Decoding) -> Header:
    reader = _open_image(path)
    check_cells(path, grid := reader.GetSize()[1::-1])
    channels = reader.GetNumberOfComponents()
    # The type of grey values depends on the slope, which differs from file to file.
    dtype = "float32" if channels == 1 else itk.dtype_of(reader).name
    return Header("image", channels, grid, dtype)


def _read(path: Path, decoding: Decoding) -> Array:
    with reading(path, REMEDY):
        cells = itk.cells_of(_open_image(path))[:, :, 0].T
    return cells.astype(np.float32) if len(cells) == 1 else cells


FORMAT = FileFormat(
    SUFFIXES,
    _header,
    _read,
    pictures.FORMAT.write,
    result_suffixes=pictures.FORMAT.result_suffixes,
    holds_scans=True,
)
"""That of lone files. A series is one of the `volumes`."""
