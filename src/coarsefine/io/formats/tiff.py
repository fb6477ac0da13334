"""TIFF files that are more than a picture: deep colour, many bands, or many pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.formats import images
from coarsefine.io.formats.common import Header, check_cells, reading

MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
GREY, RGB = tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB
"""The photometric interpretations whose numbers are the values themselves."""
ALPHA = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA
FEW_PAGES = 4
"""Up to this many pages may be channels as well as slices."""


def is_scientific(path: Path) -> bool:
    """Return whether Pillow would read only a part of the file, or nothing."""
    with reading(path, "Check that it exists and may be read."), path.open("rb") as file:
        if file.read(4) not in MAGIC:
            return False
    with _series(path) as series:
        page, dtype = series.keyframe, series.dtype.name
        band_axes = 1 if page.samplesperpixel > 1 else 0
        if len(_other_axes(series)) > band_axes or "C" in series.axes:
            return True
        if page.photometric not in (GREY, RGB):
            return bool(page.bitspersample > 8)  # Pillow would cut them, or leave them inverted.
        if page.parent.byteorder == ">" and series.dtype.itemsize == 4:
            return True  # Pillow leaves their bytes swapped if they are compressed.
        usual = ("bool", "uint8", "uint16", "int32", "float32") if _bands(page) == 1 else ("uint8",)
        bands = 1 if page.photometric == GREY else 3
        return dtype not in usual or _bands(page) != bands or page.samplesperpixel > bands


def header(path: Path, axis: str | None) -> Header:
    with _series(path) as series:
        channel, depth = _channel_and_depth_axes(series, path, axis)
        sizes = dict(zip(series.axes, series.shape, strict=True))
        channels = _bands(series.keyframe) if channel == "S" else sizes.get(channel, 1)
        grid = tuple(sizes[name] for name in f"{depth}YX")
        check_cells(path, grid)
        return Header("TIFF stack" if depth else "image", channels, grid, series.dtype.name)


def read(path: Path, axis: str | None) -> Array:
    channels = header(path, axis).channels
    with _series(path) as series:
        channel, depth = _channel_and_depth_axes(series, path, axis)
        cells = series.asarray().transpose([series.axes.index(a) for a in f"{channel}{depth}YX"])
        orientation = series.keyframe.tags.valueof(images.ORIENTATION, 1)
    return images.upright(cells[:channels] if channel else cells[None], int(orientation))


def write(file: IO[bytes], cells: Array) -> None:
    if len(cells) == 3 and cells.ndim == 3:
        tifffile.imwrite(file, np.moveaxis(cells, 0, -1), photometric="rgb")
    else:
        axes = "CZYX" if cells.ndim == 4 else "CYX"
        tifffile.imwrite(file, cells, photometric="minisblack", metadata={"axes": axes})


@contextmanager
def _series(path: Path) -> Iterator[Any]:
    """Open the one array in the file. Thumbnails and the levels of a pyramid do not count."""
    with reading(path, "Save it again, or remove it."), tifffile.TiffFile(path) as file:
        first, *others = [one for one in file.series if not one.keyframe.is_reduced] or file.series
        if others:
            raise CoarsefineError(
                f"{path} holds {1 + len(others)} separate images, such as "
                f"{format_shape(first.shape)} and {format_shape(others[0].shape)}. Save them as "
                "one stack, or each in a file of its own."
            )
        yield _Squeezed(first)


class _Squeezed:
    """A series without its axes of length one."""

    def __init__(self, series: Any) -> None:
        kept = [
            (a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1 or a in "YX"
        ]
        self.axes, self.shape = "".join(a for a, _ in kept), tuple(n for _, n in kept)
        self.axes = self.axes.replace("QQ", "QI")  # Each unnamed axis needs a letter of its own.
        self.keyframe, self.dtype = series.keyframe, series.dtype
        self.asarray = lambda: series.asarray().reshape(self.shape)


def _bands(page: Any) -> int:
    """Return a page's number of bands, without transparency.

    Many writers mark any fourth band as transparency, so only with 8 bits is that believed.
    """
    if page.bitspersample > 8:
        return int(page.samplesperpixel)
    return int(page.samplesperpixel) - len([extra for extra in page.extrasamples if extra in ALPHA])


def _other_axes(series: Any) -> str:
    return "".join(name for name in series.axes if name not in "YX")


def _channel_and_depth_axes(series: Any, path: Path, axis: str | None) -> tuple[str, str]:
    """Return the letters of the channel axis and of a volume's depth. Either may be empty."""
    page, others = series.keyframe, _other_axes(series)
    named = [name for name in others if name in "CS"]
    rest = [name for name in others if name not in "CS"]
    if page.photometric not in (GREY, RGB) or series.dtype.kind not in "biuf":
        raise CoarsefineError(
            f"{path} has complex values, or palette, inverted or printing colours in several pages "
            "or over 8 bits. Save it as grey or RGB."
        )
    pages_are_channels = axis == "first" and not named
    if len(named) > 1 or len(rest) > (2 if pages_are_channels else 1):
        raise CoarsefineError(
            f"{path} is {format_shape(series.shape)}, with the axes {series.axes}. A sample may "
            "have channels and three more axes. Save each time point in a file of its own."
        )
    if pages_are_channels and rest:
        return rest[0], "".join(rest[1:])
    pages = series.shape[series.axes.index(rest[0])] if rest else 0
    if not named and 0 < pages <= FEW_PAGES and rest != ["Z"] and axis is None:
        raise CoarsefineError(
            f"{path} has {pages} pages, which may be channels or slices. Say which with "
            "--channel-axis first, or none."
        )
    return "".join(named), "".join(rest)
