"""Images and stacks of them. Pillow reads the ordinary ones, and tifffile the rest."""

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


def internal_mask(path: Path) -> LazySample | None:
    """Return which cells have values, if the file holds a mask of that."""
    return tiff.internal_mask(path) if suffix(path) in TIFFS else None


def _header(path: Path, decoding: Decoding) -> Header:
    found = images.header(path) if is_ordinary(path) else tiff.header(path, decoding.axis)
    return tiff.with_tags(found, path) if suffix(path) in TIFFS else found


def _read(path: Path, decoding: Decoding) -> Array:
    if is_ordinary(path):
        return images.read(path, decoding.grey, decoding.alpha)
    return tiff.read(path, decoding.axis, decoding.alpha)


def _lazy_sample(path: Path, decoding: Decoding) -> LazySample | None:
    return tiff.lazy_sample(path, decoding.axis, decoding.alpha) if suffix(path) in TIFFS else None


def _result_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    is_picture = dims == 2 and (channels, dtype) in ((1, "uint8"), (1, "uint16"), (3, "uint8"))
    if not is_picture:
        return TIFFS
    return (*TIFFS, ".png") if tiff.has_place(source) else (".png", *TIFFS)


def _write(target: Path, cells: Array, source: Path) -> None:
    with atomic_write(target) as file:
        if suffix(target) in TIFFS:
            tiff.write(file, cells, *tiff.place(source, cells.shape[1:]))
        else:
            picture = cells[0] if len(cells) == 1 else cells.transpose(1, 2, 0)
            Image.fromarray(picture).save(file, "PNG")


FORMAT = FileFormat(SUFFIXES, _header, _read, _write, _lazy_sample, _result_suffixes)
