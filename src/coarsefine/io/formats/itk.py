"""NRRD and MetaImage, through SimpleITK."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.formats.common import extra, suffix, written_by_name
from coarsefine.io.formats.volume import Volume

IMAGE_IO = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
}
DETACHED = {".nhdr": ".nrrd", ".mhd": ".mha"}
"""Headers whose values are in another file, and the suffix of each as a single file."""
DATA_FILE = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.*\S)", re.MULTILINE)
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""ITK's first two axes run to the left and the back. The matrix is its own inverse."""


def open_reader(path: Path, image_io: str) -> Any:
    """Return SimpleITK's reader of a file, which has read the header."""
    reader = extra("SimpleITK", path).ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def dtype_of(reader: Any) -> np.dtype:
    sitk = extra("SimpleITK", reader.GetFileName())
    return np.dtype(sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype)


def cells_of(reader: Any) -> Array:
    """Return the values with the file's first axis first, and a cell's components last."""
    cells = extra("SimpleITK", reader.GetFileName()).GetArrayFromImage(reader.Execute())
    return np.moveaxis(cells.reshape(*reader.GetSize()[::-1], -1).T, 0, -1)


def affine_of(reader: Any) -> Array:
    dims = min(3, axes := reader.GetDimension())
    steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:dims, :dims], affine[:dims, 3] = steps[:dims, :dims], reader.GetOrigin()[:dims]
    return LPS_TO_RAS @ affine


def open_volume(path: Path) -> Volume:
    reader = open_reader(path, IMAGE_IO[suffix(path)])
    size, dtype = reader.GetSize(), dtype_of(reader)
    further_axes = [edge for edge in (*size[3:], reader.GetNumberOfComponents()) if edge > 1]
    if dtype.kind == "c" or len(further_axes) > 1:
        raise CoarsefineError(
            f"{path} is {format_shape((*size[:3], *further_axes))} of {dtype}. Save real numbers, "
            "with three axes of space and at most one more."
        )
    shape, spacing = (*(*size, 1)[:3], max(further_axes, default=1)), (*reader.GetSpacing(), 1)[:3]
    dims = min(3, len(size))
    return Volume(shape, dims, affine_of(reader), spacing, dtype.name, lambda: cells_of(reader))


def data_files(path: Path) -> list[Path]:
    """Return the file that holds the values of a detached header, if it is there."""
    named = DATA_FILE.findall(path.read_text(errors="surrogateescape"))
    return [file for name in named if (file := path.parent / name).is_file()]


def write(target: Path, cells: Array, affine: Array, source: Volume) -> None:
    """Write (x, y, z, channels), compressed."""
    sitk, dims, affine = extra("SimpleITK", target), source.dims, LPS_TO_RAS @ affine
    cells = np.moveaxis(cells.reshape(*cells.shape[:dims], -1).T, 0, -1)
    is_vector = cells.shape[-1] > 1
    image = sitk.GetImageFromArray(cells if is_vector else cells[..., 0], is_vector)
    spacing = np.linalg.norm(affine[:dims, :dims], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:dims, :dims] / spacing).ravel().tolist())
    image.SetOrigin(affine[:dims, 3].tolist())
    with written_by_name(target) as draft:
        sitk.WriteImage(image, draft, useCompression=True)
