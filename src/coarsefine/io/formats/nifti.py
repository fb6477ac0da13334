"""NIfTI volumes. Each is turned so that its axes run to the right, the front and the top."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.formats.common import FileFormat, Header, check_cells, extra, reading
from coarsefine.runtime.files import atomic_write

REMEDY = "Copy it again, or remove it."
TOLERANCE = 0.25
"""How far a mask may lie from its image, in cells."""
MILLIMETRES = {1: 1000.0, 3: 0.001}
"""In a metre and a micrometre, by their codes. Most files say millimetres or nothing."""


def header(path: Path) -> Header:
    image, orientation = _open(path)
    order = orientation[:, 0].astype(int).argsort()
    shape = _shape(image)
    zooms = (*image.header.get_zooms(), 1.0, 1.0)
    axes = [axis for axis in order if shape[axis] > 1] or [0]
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    dtype = "float32" if is_scaled else image.get_data_dtype().name
    unit = MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
    spacing = tuple(unit * float(zooms[axis]) for axis in axes)
    return Header("NIfTI volume", shape[3], tuple(shape[axis] for axis in axes), dtype, spacing)


def read(path: Path) -> Array:
    """Return (channels, *grid). A fourth axis becomes the channels, and one slice a 2D sample."""
    image, orientation = _open(path)
    info = header(path)
    with reading(path, REMEDY):
        cells = np.asarray(image.dataobj, info.dtype).reshape(_shape(image))
    cells = extra("nibabel", path).orientations.apply_orientation(cells, orientation)
    return np.moveaxis(cells, -1, 0).reshape(info.channels, *info.grid)


def write(target: Path, cells: Array, source: Path) -> None:
    """Write a volume with the axes, position and units of `source`, whose grid may be coarser."""
    nibabel = extra("nibabel", source)
    image, orientation = _open(source)
    shape = [_shape(image)[axis] for axis in orientation[:, 0].astype(int).argsort()]
    edges = iter(cells.shape[1:])
    cells = np.moveaxis(cells, 0, -1).reshape(*(next(edges) if n > 1 else 1 for n in shape), -1)
    back = nibabel.orientations.ornt_transform(np.array([[0, 1], [1, 1], [2, 1]]), orientation)
    cells = nibabel.orientations.apply_orientation(cells, back)
    ratios = np.divide(_shape(image)[:3], cells.shape[:3])
    finer = nibabel.affines.from_matvec(np.diag(ratios), (ratios - 1) / 2)
    cells = cells if cells.shape[3] > 1 else cells.reshape(cells.shape[: min(3, image.ndim)])
    result = type(image)(cells, image.affine @ finer, image.header)
    result.set_data_dtype(cells.dtype)
    result.header["cal_min"] = result.header["cal_max"] = 0
    with atomic_write(target) as file:
        content = result.to_bytes()
        file.write(gzip.compress(content, 4) if target.suffix.lower() == ".gz" else content)


def check_aligned(image: Path, mask: Path, role: str) -> None:
    """Refuse a mask, or a further channel, whose affine puts it elsewhere than its image."""
    affines = []
    for path in (image, mask):
        volume, orientation = _open(path)
        undo = extra("nibabel", path).orientations.inv_ornt_aff(orientation, _shape(volume)[:3])
        affines.append(volume.affine @ undo)
    # A corner, and a point on each axis as far out as the longest edge.
    points = np.r_[np.eye(3, 4) * max(_shape(volume)[:3]), np.ones((1, 4))]
    if np.abs((np.linalg.pinv(affines[0]) @ affines[1] @ points) - points).max() > TOLERANCE:
        raise CoarsefineError(
            f"The {role} {mask} has another affine than its image {image}, so their cells may not "
            "line up. Resample it onto the image, or save it with the image's affine."
        )


def _shape(image: Any) -> tuple[int, ...]:
    """Return the lengths of three spatial axes, and the number of channels."""
    return (*(*image.shape, 1, 1)[:3], int(np.prod(image.shape[3:])))


def _open(path: Path) -> tuple[Any, Array]:
    """Return nibabel's image, and the orientation that turns its axes to RAS."""
    nibabel = extra("nibabel", path)
    with reading(path, REMEDY):
        image = nibabel.load(path, mmap=False)
        orientation = nibabel.io_orientation(image.affine)
        if np.isnan(orientation).any():
            raise ValueError("its affine does not span three axes")
    further_axes = [edge for edge in image.shape[3:] if edge > 1]
    if image.get_data_dtype().kind not in "iuf" or len(further_axes) > 1:
        raise CoarsefineError(
            f"{path} is {format_shape(image.shape)} of {image.get_data_dtype()}. Save real "
            "numbers, with three axes of space and at most one more."
        )
    check_cells(path, image.shape)
    return image, orientation


FORMAT = FileFormat(
    (".nii.gz", ".nii"),
    header=lambda path, _: header(path),
    read=lambda path, _: read(path),
    write=write,
    check_aligned=check_aligned,
    holds_scans=True,
)
