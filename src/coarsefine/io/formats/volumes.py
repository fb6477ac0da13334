"""Volumes that know their place: NIfTI, NRRD, MetaImage and DICOM series.

Each is turned so that its axes run to the right, the front and the top. So one scan gives the same
sample in any of these formats, and its mask may be in another.
"""

from pathlib import Path

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.io.formats import dicom, itk, nifti
from coarsefine.io.formats.common import (
    Decoding,
    FileFormat,
    Header,
    check_cells,
    extra,
    reading,
    suffix,
)
from coarsefine.io.formats.volume import Volume

SERIES = "(DICOM series)"
"""Stands for the suffix of a DICOM series, which is a folder of any name."""
LIBRARIES = dict.fromkeys(nifti.SUFFIXES, nifti) | dict.fromkeys(itk.IMAGE_IO, itk)
REMEDY = "Copy it again, save it with another program, or remove it."
TOLERANCE = 0.25
"""How far a mask may lie from its image, in cells."""


def _header(path: Path, decoding: Decoding) -> Header:
    volume, orientation = _open(path)
    axes = _long_axes(volume, orientation)
    grid = tuple(volume.shape[axis] for axis in axes)
    spacing = tuple(volume.spacing[axis] for axis in axes)
    return Header("volume", volume.shape[3], grid, volume.dtype, spacing)


def _read(path: Path, decoding: Decoding) -> Array:
    """Return (channels, *grid). A fourth axis becomes the channels, and one slice a 2D sample."""
    volume, orientation = _open(path)
    with reading(path, REMEDY):
        cells = volume.read().reshape(volume.shape)
    cells = extra("nibabel", path).orientations.apply_orientation(cells, orientation)
    grid = (volume.shape[axis] for axis in _long_axes(volume, orientation))
    return np.moveaxis(cells, -1, 0).reshape(-1, *grid)


def _write(target: Path, cells: Array, source: Path) -> None:
    """Write a volume with the axes, position and units of `source`, whose grid may be coarser."""
    nibabel = extra("nibabel", source)
    volume, orientation = _open(source)
    shape = [volume.shape[axis] for axis in orientation[:, 0].astype(int).argsort()]
    edges = iter(cells.shape[1:])
    cells = np.moveaxis(cells, 0, -1).reshape(*(next(edges) if n > 1 else 1 for n in shape), -1)
    back = nibabel.orientations.ornt_transform(np.array([[0, 1], [1, 1], [2, 1]]), orientation)
    cells = nibabel.orientations.apply_orientation(cells, back)
    ratios = np.divide(volume.shape[:3], cells.shape[:3])
    finer = nibabel.affines.from_matvec(np.diag(ratios), (ratios - 1) / 2)
    LIBRARIES[suffix(target)].write(target, cells, volume.affine @ finer, volume)


def _result_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    own = nifti.SUFFIXES[0] if source.is_dir() else suffix(source)
    best_first = (itk.DETACHED.get(own, own), *nifti.SUFFIXES, *itk.DETACHED.values())
    return tuple(dict.fromkeys(best_first))


def _check_aligned(image: Path, mask: Path, role: str) -> None:
    """Refuse a mask, or a further channel, whose affine puts it elsewhere than its image."""
    affines = []
    for path in (image, mask):
        volume, orientation = _open(path)
        undo = extra("nibabel", path).orientations.inv_ornt_aff(orientation, volume.shape[:3])
        affines.append(volume.affine @ undo)
    # A corner, and a point on each axis as far out as the longest edge.
    points = np.r_[np.eye(3, 4) * max(volume.shape[:3]), np.ones((1, 4))]
    if np.abs((np.linalg.pinv(affines[0]) @ affines[1] @ points) - points).max() > TOLERANCE:
        raise CoarsefineError(
            f"The {role} {mask} has another affine than its image {image}, so their cells may not "
            "line up. Resample it onto the image, or save it with the image's affine."
        )


def _data_files(path: Path) -> list[Path]:
    if path.is_dir():
        return dicom.files_of(path)
    with reading(path, REMEDY):
        return itk.data_files(path) if suffix(path) in itk.DETACHED else []


def _long_axes(volume: Volume, orientation: Array) -> list[int]:
    """Return the stored axes that have several cells, in the order that the sample has them."""
    order = orientation[:, 0].astype(int).argsort().tolist()
    return [axis for axis in order if volume.shape[axis] > 1] or [0]


def _open(path: Path) -> tuple[Volume, Array]:
    """Return the volume, and the orientation that turns its axes to the right, front and top."""
    with reading(path, REMEDY):
        volume: Volume = (dicom if path.is_dir() else LIBRARIES[suffix(path)]).open_volume(path)
        orientation = extra("nibabel", path).io_orientation(volume.affine)
        if np.isnan(orientation).any():
            raise ValueError("its affine does not span three axes")
    check_cells(path, volume.shape)
    return volume, orientation


FORMAT = FileFormat(
    (*LIBRARIES, SERIES),
    _header,
    _read,
    _write,
    result_suffixes=_result_suffixes,
    check_aligned=_check_aligned,
    data_files=_data_files,
    holds_scans=True,
)
