"""What a TIFF file says of its place: GeoTIFF's coordinates, and OME's size of a cell."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.io.formats.common import reading, suffix

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC = 33550, 33922, 34264, 50844
GEO_TAGS = PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, 34735, 34736, 34737, RPC
"""The three unnamed ones describe the coordinate system."""
PIXEL_IS_POINT = 2
MILLIMETRES = {
    "m": 1e3,
    "cm": 10,
    "mm": 1,
    "µm": 1e-3,
    "μm": 1e-3,
    "um": 1e-3,
    "nm": 1e-6,
    "Å": 1e-7,
}

Tag = tuple[int, int, int, Any, bool]
"""As tifffile writes it: the code, type, count and value, and that only the first page has it."""


def geo_tags(file: Any, ratios: Sequence[float] = (1, 1)) -> list[Tag]:
    """Return the GeoTIFF tags for the same ground, with `ratios` times the rows and columns."""
    found = {tag.code: tag for tag in file.pages.first.tags if tag.code in GEO_TAGS}
    values = {code: tag.value for code, tag in found.items()}
    if found and tuple(ratios) != (1, 1):
        finer = np.array([ratios[1], ratios[0]])
        shift = (finer - 1) / 2 if _is_point(file) else np.zeros(2)
        values.pop(RPC, None)  # It counts the source's cells.
        if PIXEL_SCALE in values:
            values[PIXEL_SCALE] = np.divide(values[PIXEL_SCALE], (*finer, 1))
        if TIE_POINTS in values:
            values[TIE_POINTS] = points = np.reshape(values[TIE_POINTS], (-1, 6)).copy()
            points[:, :2] = points[:, :2] * finer + shift
        if TRANSFORMATION in values:
            to_source = np.diag([*(1 / finer), 1, 1])
            to_source[:2, 3] = -shift / finer
            values[TRANSFORMATION] = np.reshape(values[TRANSFORMATION], (4, 4)) @ to_source
    return [
        (code, found[code].dtype, found[code].count, _flat(value), True)
        for code, value in values.items()
    ]


def check_aligned(sample: Path, other: Path, role: str) -> None:
    """Refuse a GeoTIFF whose corners are over half a cell from those of the GeoTIFF `sample`."""
    if not {suffix(sample), suffix(other)} <= {".tif", ".tiff"}:
        return
    if (theirs := _corners(other)) is None or (ours := _corners(sample)) is None:
        return
    if np.linalg.norm(ours[0] - theirs[0], axis=0).max() > 0.501 * max(ours[1], theirs[1]):
        raise CoarsefineError(
            f"The {role} {other} lies elsewhere on the map than {sample}, or runs in another "
            "direction. Resample it to that file's grid, as 'rio warp --like' does. If their "
            "cells do line up, give both the same transform."
        )


def _corners(path: Path) -> tuple[Array, float] | None:
    """Return three corners on the map as columns, and a cell's edge, if there is a transform."""
    with reading(path, "Copy it again, or remove it."), tifffile.TiffFile(path) as file:
        page = file.pages.first
        matrix, scale, tie = map(page.tags.valueof, (TRANSFORMATION, PIXEL_SCALE, TIE_POINTS))
        if matrix is not None:
            affine = np.reshape(matrix, (4, 4))[:2, [0, 1, 3]]
        elif scale is not None and tie is not None:
            steps, tie = np.diag([scale[0], -scale[1]]), np.ravel(tie)
            affine = np.column_stack([steps, tie[3:5] - steps @ tie[:2]])
        else:
            return None
        cells = np.array([[0, page.imagewidth, 0], [0, 0, page.imagelength]]) - _is_point(file) / 2
    return affine[:, :2] @ cells + affine[:, 2:], float(np.linalg.norm(affine[:, :2], axis=0).max())


def _is_point(file: Any) -> bool:
    """Return whether coordinates are those of a cell's centre, and not of its corner."""
    return bool((file.geotiff_metadata or {}).get("GTRasterTypeGeoKey") == PIXEL_IS_POINT)


def cell_sizes(file: Any) -> dict[str, float]:
    """Return the edges of a cell that an OME-TIFF gives, in millimetres, by the axes' letters."""
    if not file.is_ome:
        return {}
    images = tifffile.xml2dict(file.ome_metadata)["OME"].get("Image", {})
    pixels = (images[0] if isinstance(images, list) else images).get("Pixels", {})
    sizes = {
        axis: float(pixels.get(f"PhysicalSize{axis}", 0))
        * MILLIMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "ZYX"
    }
    return {axis: size for axis, size in sizes.items() if size > 0}


def ome_metadata(sizes: dict[str, float]) -> dict[str, float]:
    """Undo `cell_sizes`. OME's own unit is the micrometre."""
    return {f"PhysicalSize{axis}": float(f"{1000 * size:.12g}") for axis, size in sizes.items()}


def _flat(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else np.ravel(value).tolist()
