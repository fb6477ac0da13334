"""TIFF files that are more than a picture: deep colour, many bands, or many pages."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from coarsefine.data.regions import LazySample, transposed
from coarsefine.data.rows import Array, Slices
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.formats import images
from coarsefine.io.formats.common import Header, check_cells, extra, reading

MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
GREY, RGB = tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB
"""The photometric interpretations whose numbers are the values themselves."""
ALPHA = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA
GDAL_NODATA = 42113
FEW_PAGES = 4
"""Up to this many pages may be channels as well as slices."""
LARGE, OPEN_FILES = 2**24, 256
REMEDY = "Save it again, or remove it."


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
        kind, has_alpha = "TIFF stack" if depth else "image", channels < sizes.get(channel, 1)
        return Header(kind, channels, grid, series.dtype.name, has_alpha=has_alpha)


def read(path: Path, axis: str | None, alpha: bool = False) -> Array:
    channels = _channels(path, axis, alpha)
    with _series(path) as series:
        channel, depth = _channel_and_depth_axes(series, path, axis)
        cells = series.asarray().transpose([series.axes.index(a) for a in f"{channel}{depth}YX"])
        orientation = series.keyframe.tags.valueof(images.ORIENTATION, 1)
    return images.upright(cells[:channels] if channel else cells[None], int(orientation))


def nodata(path: Path) -> str | None:
    """Return GDAL's no-data tag, if the file has one."""
    with reading(path, REMEDY), path.open("rb") as stream:
        if stream.read(4) not in MAGIC:
            return None
        with tifffile.TiffFile(path) as file:
            text = file.pages.first.tags.valueof(GDAL_NODATA)
        return None if text is None else str(float(str(text).replace(",", ".")))


def orientation(path: Path) -> int:
    with _series(path) as series:
        return int(series.keyframe.tags.valueof(images.ORIENTATION, 1))


def lazy_sample(path: Path, axis: str | None, alpha: bool = False) -> LazySample | None:
    """Return a tiled or large file as a sample of which only the wanted tiles are decoded.

    Return None if it is to be decoded whole: it is small, is no plain array, or zarr is missing.
    """
    with path.open("rb") as file:
        if file.read(4) not in MAGIC or find_spec("zarr") is None:
            return None
    with _series(path) as series:
        page = series.keyframe
        is_upright = page.tags.valueof(images.ORIENTATION, 1) == 1
        is_plain = is_upright and page.photometric in (GREY, RGB) and page.bitspersample >= 8
        if not (is_plain and (page.is_tiled or math.prod(series.shape) > LARGE)):
            return None
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            return None  # Pillow may know it.
        channel, depth = _channel_and_depth_axes(series, path, axis)
        order = [series.places[name] if name else None for name in (channel, *depth, *"YX")]
        stored = LazySample(partial(_read_region, path), series.stored_shape, series.dtype)
    sample = transposed(stored, order)
    return replace(sample, shape=(_channels(path, axis, alpha), *sample.shape[1:]))


def _channels(path: Path, axis: str | None, alpha: bool) -> int:
    channels = header(path, axis).channels
    return channels + 1 if alpha else channels


def _read_region(path: Path, parts: Slices) -> Array:
    with reading(path, REMEDY):
        state = path.stat()
        return np.asarray(_as_zarr(path, os.getpid(), state.st_ctime_ns)[parts])


@lru_cache(OPEN_FILES)
def _as_zarr(path: Path, process: int, changed: int) -> Any:
    """Return the first level as a Zarr array, which opens the file for each read."""
    with tifffile.TiffFile(path) as file:
        series = next((one for one in file.series if not one.keyframe.is_reduced), file.series[0])
        store = series.aszarr(level=0)
    return extra("zarr", path).open(store, mode="r")


def write(file: IO[bytes], cells: Array) -> None:
    if len(cells) == 3 and cells.ndim == 3:
        tifffile.imwrite(file, np.moveaxis(cells, 0, -1), photometric="rgb")
    else:
        axes = "CZYX" if cells.ndim == 4 else "CYX"
        tifffile.imwrite(file, cells, photometric="minisblack", metadata={"axes": axes})


@contextmanager
def _series(path: Path) -> Iterator[Any]:
    """Open the one array in the file. Thumbnails and the levels of a pyramid do not count."""
    with reading(path, REMEDY), tifffile.TiffFile(path) as file:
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
        kept = [n for n, name in enumerate(series.axes) if series.shape[n] > 1 or name in "YX"]
        self.shape, self.stored_shape = tuple(series.shape[n] for n in kept), series.shape
        # Each unnamed axis needs a letter of its own.
        self.axes = "".join(series.axes[n] for n in kept).replace("QQ", "QI")
        self.places = dict(zip(self.axes, kept, strict=True))
        """Where each axis is in the stored shape."""
        self.is_ome = series.kind == "ome"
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
    if series.is_ome and rest == ["T"] and (axis is None or (named and axis == "first")):
        channels = "" if named else " --channel-axis first reads them as channels."
        raise CoarsefineError(
            f"{path} has {series.shape[series.axes.index('T')]} time points, and time is not "
            "depth. Save each in a file of its own, or add --channel-axis none to take time as a "
            f"third axis.{channels}"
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
