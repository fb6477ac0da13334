"""Images and stacks of them. Pillow reads the ordinary ones, and tifffile the rest."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array
from coarsefine.io.formats import images, tiff
from coarsefine.io.formats.common import Decoding, FileFormat, Header, suffix
from coarsefine.runtime.files import atomic_write

TIFFS = (".tif", ".tiff")
SUFFIXES = (".png", *TIFFS, ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".ppm", ".pgm")


def is_ordinary(path: Path) -> bool:
    """Return whether this is an image file that Pillow reads in full."""
    return suffix(path) in SUFFIXES and not (suffix(path) in TIFFS and tiff.is_scientific(path))


def is_transposed(path: Path) -> bool:
    """Return whether reading a file swaps the height and the width that its header gives."""
    if is_ordinary(path):
        return images.is_transposed(path)
    return suffix(path) in TIFFS and tiff.orientation(path) in images.TRANSPOSED


def _header(path: Path, decoding: Decoding) -> Header:
    found = images.header(path) if is_ordinary(path) else tiff.header(path, decoding.axis)
    return replace(found, nodata=tiff.nodata(path)) if suffix(path) in TIFFS else found


def _read(path: Path, decoding: Decoding) -> Array:
    if is_ordinary(path):
        return images.read(path, decoding.grey, decoding.alpha)
    return tiff.read(path, decoding.axis, decoding.alpha)


def _lazy_sample(path: Path, decoding: Decoding) -> LazySample | None:
    return tiff.lazy_sample(path, decoding.axis, decoding.alpha) if suffix(path) in TIFFS else None


def _orientation(path: Path) -> int:
    return images.orientation(path) if is_ordinary(path) else tiff.orientation(path)


def _result_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    is_picture = dims == 2 and (channels, dtype) in ((1, "uint8"), (1, "uint16"), (3, "uint8"))
    return (".png", *TIFFS) if is_picture else TIFFS


def _write(target: Path, cells: Array, source: Path) -> None:
    with atomic_write(target) as file:
        if suffix(target) in TIFFS:
            tiff.write(file, cells)
        else:
            picture = cells[0] if len(cells) == 1 else cells.transpose(1, 2, 0)
            Image.fromarray(picture).save(file, "PNG")


FORMAT = FileFormat(SUFFIXES, _header, _read, _write, _lazy_sample, _result_suffixes, _orientation)
