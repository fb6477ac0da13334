"""NIfTI volumes, through nibabel."""

import gzip
from pathlib import Path

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.formats.common import extra
from coarsefine.io.formats.volume import Volume
from coarsefine.runtime.files import atomic_write

SUFFIXES = (".nii.gz", ".nii")
MILLIMETRES = {1: 1000.0, 3: 0.001}
"""In a metre and a micrometre, by their codes. Most files say millimetres or nothing."""


def open_volume(path: Path) -> Volume:
    image = extra("nibabel", path).load(path, mmap=False)
    further_axes = [edge for edge in image.shape[3:] if edge > 1]
    if image.get_data_dtype().kind not in "iuf" or len(further_axes) > 1:
        raise CoarsefineError(
            f"{path} is {format_shape(image.shape)} of {image.get_data_dtype()}. Save real "
            "numbers, with three axes of space and at most one more."
        )
    shape = (*(*image.shape, 1, 1)[:3], int(np.prod(image.shape[3:])))
    unit = MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
    spacing = tuple(unit * float(zoom) for zoom in (*image.header.get_zooms(), 1, 1)[:3])
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    dtype = "float32" if is_scaled else image.get_data_dtype().name

    def read() -> Array:
        return np.asarray(image.dataobj, dtype)

    return Volume(shape, min(3, image.ndim), image.affine, spacing, dtype, read, image)


def write(target: Path, cells: Array, affine: Array, source: Volume) -> None:
    """Write (x, y, z, channels). A `source` that is NIfTI too passes its header on."""
    cells = cells if cells.shape[3] > 1 else cells.reshape(cells.shape[: source.dims])
    if source.nifti is None:
        result = extra("nibabel", target).Nifti1Image(cells, affine)
        result.header.set_xyzt_units("mm")
    else:
        result = type(source.nifti)(cells, affine, source.nifti.header)
    result.set_data_dtype(cells.dtype)
    result.header["cal_min"] = result.header["cal_max"] = 0
    with atomic_write(target) as file:
        content = result.to_bytes()
        file.write(gzip.compress(content, 4) if target.suffix.lower() == ".gz" else content)
