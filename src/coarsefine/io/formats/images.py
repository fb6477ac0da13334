"""Ordinary image files, through Pillow: upright, and at their full range."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.io.formats.common import Header, check_cells, extra, reading
from coarsefine.io.small_pictures import may_have_tags

ORIENTATION = ExifTags.Base.Orientation
TRANSPOSED = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
"""A file's content decides its format. Pillow knows others, for which it would run programs."""
GREY_MODES, ALPHA_MODES = ("1", "L", "LA", "La"), ("LA", "RGBA")
DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}


@contextmanager
def pillow_set_up() -> Iterator[None]:
    pillow_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None  # Our own limit is checked instead.
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of broken EXIF tags
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    with (
        reading(path, "Save it again as PNG, or remove it."),
        pillow_set_up(),
        Image.open(path, formats=FORMATS) as image,
    ):
        check_cells(path, image.size)
        if image.format not in ("JPEG", "MPO", "TIFF") and getattr(image, "is_animated", False):
            raise CoarsefineError(f"{path} is animated. Save one frame, or a TIFF stack.")
        yield image


def header(path: Path) -> Header:
    with opened(path) as image:
        channels, dtype = _deep_channels(image, path), "uint16"
        if not channels:
            channels = 1 if image.mode in (*GREY_MODES, *DEEP_MODES) else 3
            dtype = DEEP_MODES.get(image.mode, "uint8")
        grid, tag = (image.height, image.width), _orientation(image, path)
        if tag in TRANSPOSED and image.format != "TIFF":  # Pillow has turned a TIFF's size.
            grid = grid[1], grid[0]
        has_alpha = image.mode in ALPHA_MODES
        return Header("image", channels, grid, dtype, has_alpha=has_alpha, orientation=tag)


def _orientation(image: Image.Image, path: Path) -> int:
    # To look for a PNG's tags, Pillow decodes all of it.
    if image.format == "PNG" and not may_have_tags(path.read_bytes()):
        return 1
    return known_orientation(image.getexif().get(ORIENTATION))


def known_orientation(tag: object) -> int:
    """Return an EXIF orientation, or 1 for any other value. Some cameras write 0."""
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def read(path: Path, grey: bool = False, alpha: bool = False) -> Array:
    """Return the image, channels first. Transparency is dropped, unless `alpha` is set."""
    with opened(path) as image:
        if channels := _deep_channels(image, path):
            cells = extra("imagecodecs", path).png_decode(path.read_bytes())
            cells = cells if alpha else cells[..., :channels]
            return upright(np.moveaxis(cells, -1, 0), image.getexif().get(ORIENTATION, 1))
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if grey or image.mode in GREY_MODES else "RGB"
        mode = image.mode if alpha else mode
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA")
        cells = np.asarray(image if image.mode in (mode, *DEEP_MODES) else image.convert(mode))
    return np.moveaxis(np.atleast_3d(cells), -1, 0)


def read_labels(path: Path, colours: bool) -> Array:
    """Return a mask, channels first. A palette gives its indices, unless `colours` is set."""
    with opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise CoarsefineError(f"The mask {path} is a JPEG, which blurs labels. Save it as PNG.")
        if image.mode in ("P", "PA") and not colours:
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image.getchannel(0))[None]
        if image.mode == "1" and not colours:
            return (read(path) > 0).view(np.uint8)
    return read(path)


def used_palette(path: Path) -> set[tuple[int, tuple[int, ...]]]:
    """Return each index that a palette image uses, with its colour."""
    with opened(path) as image:
        if image.mode != "P":
            return set()
        palette, counts = image.getpalette() or [], image.histogram()
    return {(n, tuple(palette[3 * n : 3 * n + 3])) for n, count in enumerate(counts) if count}


def upright(cells: Array, orientation: int) -> Array:
    """Apply an EXIF orientation to the last two axes."""
    if orientation in TRANSPOSED:
        cells = cells.swapaxes(-1, -2)
    flips = {2: [-1], 3: [-1, -2], 4: [-2], 6: [-1], 7: [-1, -2], 8: [-2]}
    return np.flip(cells, tuple(flips.get(orientation, [])))


def as_stored(cells: Array, orientation: int) -> Array:
    """Undo `upright`."""
    return upright(cells, {6: 8, 8: 6}.get(orientation, orientation))


def _deep_channels(image: Image.Image, path: Path) -> int:
    """Return the channels of a 16-bit file that Pillow would cut to 8 bits, and otherwise 0."""
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    # A PPM file's layout ends in its highest value.
    deep = re.findall(r";16[BLN]|(?<=', )\d+(?=\)$)", "".join(layouts[:1]))
    if image.mode in DEEP_MODES or not any(one[0] == ";" or int(one) > 255 for one in deep):
        return 0
    if image.format != "PNG":
        raise CoarsefineError(f"{path} has 16-bit colour. Save it as PNG or TIFF, which are read.")
    return 1 if "LA" in layouts[0] else 3
