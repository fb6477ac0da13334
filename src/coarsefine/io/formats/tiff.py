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
from coarsefine.grids.level import Grid
from coarsefine.io.formats import images, tiff_place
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
    if not _is_tiff(path):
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
        tag = images.known_orientation(series.keyframe.tags.valueof(images.ORIENTATION))
        grid = tuple(sizes[name] for name in depth + ("XY" if tag in images.TRANSPOSED else "YX"))
        check_cells(path, grid)
        kind, has_alpha = "TIFF stack" if depth else "image", channels < sizes.get(channel, 1)
        return Header(kind, channels, grid, series.dtype.name, has_alpha=has_alpha, orientation=tag)


def read(path: Path, axis: str | None, alpha: bool = False) -> Array:
    channels = _channels(path, axis, alpha)
    with _series(path) as series:
        channel, depth = _channel_and_depth_axes(series, path, axis)
        cells = series.asarray().transpose([series.axes.index(a) for a in f"{channel}{depth}YX"])
        orientation = series.keyframe.tags.valueof(images.ORIENTATION, 1)
    return images.upright(cells[:channels] if channel else cells[None], int(orientation))


def with_tags(found: Header, path: Path) -> Header:
    """Return a header with what the file says of missing cells and of the size of a cell."""
    if not _is_tiff(path):
        return found
    with _series(path) as series:
        text = series.file.pages.first.tags.valueof(GDAL_NODATA)
        if text is None and series.mask is not None:
            text = "nan"
        nodata = None if text is None else str(float(str(text).replace(",", ".")))
        sizes, axes = tiff_place.cell_sizes(series.file), "ZYX"[-len(found.grid) :]
        spacing = tuple(sizes[axis] for axis in axes if axis in sizes and axis in series.axes)
    return found._replace(nodata=nodata, spacing=spacing if len(spacing) == len(axes) else None)


def internal_mask(path: Path) -> LazySample | None:
    """Return GDAL's mask of the cells that have values, if the file has one."""
    if not _is_tiff(path):
        return None
    with _series(path) as series:
        if (mask := series.mask) is None:
            return None
        return LazySample(partial(_read_mask, path), mask.shape, mask.dtype)


def _read_mask(path: Path, parts: Slices) -> Array:
    with _series(path) as series:
        if math.prod(series.mask.shape) <= LARGE:
            return np.asarray(series.mask.asarray()[parts])
        return np.asarray(extra("zarr", path).open(series.mask.aszarr(), mode="r")[parts])


def has_place(path: Path) -> bool:
    """Return whether the file has coordinates or a size of cell, which a result is to keep."""
    return _is_tiff(path) and any(place(path, (1, 1)))


def place(path: Path, grid: Grid) -> tuple[list[tiff_place.Tag], dict[str, float]]:
    """Return the GeoTIFF tags and the size of a cell, for the same space on `grid`."""
    if not _is_tiff(path):
        return [], {}
    with _series(path) as series:
        own = dict(zip(series.axes, series.shape, strict=True))
        edges = dict(zip("XYZ", grid[::-1], strict=False))
        ratios = {axis: edge / own[axis] for axis, edge in edges.items() if axis in own}
        sizes = tiff_place.cell_sizes(series.file)
        tags = tiff_place.geo_tags(series.file, (ratios["Y"], ratios["X"]))
    return tags, {axis: sizes[axis] / ratio for axis, ratio in ratios.items() if axis in sizes}


def _is_tiff(path: Path) -> bool:
    """Return whether the content is TIFF, whatever the name says."""
    with reading(path, "Check that it exists and may be read."), path.open("rb") as file:
        return file.read(4) in MAGIC


def lazy_sample(path: Path, axis: str | None, alpha: bool = False) -> LazySample | None:
    """Return a tiled or large file as a sample of which only the wanted tiles are decoded.

    Return None if it is to be decoded whole: it is small, is no plain array, or zarr is missing.
    """
    if not _is_tiff(path) or find_spec("zarr") is None:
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
        store = _images(file)[0].aszarr(level=0)
    return extra("zarr", path).open(store, mode="r")


def write(
    file: IO[bytes], cells: Array, geo_tags: list[tiff_place.Tag], cell_sizes: dict[str, float]
) -> None:
    """Write (channels, *grid), as OME-TIFF if there are `cell_sizes`."""
    axes = "CZYX" if cells.ndim == 4 else "CYX"
    options: dict[str, Any] = {"photometric": "minisblack"}
    if cells.ndim == 3 and len(cells) == 3:
        cells, axes, options = np.moveaxis(cells, 0, -1), "YXS", {"photometric": "rgb"}
    elif cells.ndim == 3 and len(cells) > 1 and geo_tags:  # GDAL takes pages for separate images.
        axes, options["planarconfig"] = "SYX", "separate"
    metadata = {"axes": axes, **tiff_place.ome_metadata(cell_sizes)}
    tifffile.imwrite(
        file, cells, ome=bool(cell_sizes), metadata=metadata, extratags=geo_tags, **options
    )


@contextmanager
def _series(path: Path) -> Iterator[Any]:
    """Open the one array in the file."""
    with reading(path, REMEDY), tifffile.TiffFile(path) as file:
        first, *others = _images(file)
        if others:
            raise CoarsefineError(
                f"{path} holds {1 + len(others)} separate images, such as "
                f"{format_shape(first.shape)} and {format_shape(others[0].shape)}. Save them as "
                "one stack, or each in a file of its own."
            )
        yield _Squeezed(first, file)


def _images(file: Any) -> list[Any]:
    """Return a file's series, without thumbnails, the levels of a pyramid and GDAL's masks."""
    whole = [one for one in file.series if not (one.keyframe.is_reduced or one.keyframe.is_mask)]
    return whole or list(file.series)


class _Squeezed:
    """A series without its axes of length one."""

    def __init__(self, series: Any, file: Any) -> None:
        kept = [n for n, name in enumerate(series.axes) if series.shape[n] > 1 or name in "YX"]
        self.shape, self.stored_shape = tuple(series.shape[n] for n in kept), series.shape
        # Each unnamed axis needs a letter of its own.
        self.axes = "".join(series.axes[n] for n in kept).replace("QQ", "QI")
        self.places = dict(zip(self.axes, kept, strict=True))
        """Where each axis is in the stored shape."""
        masks = (one.keyframe for one in file.series if one.keyframe.is_mask)
        self.file, self.mask = file, next((m for m in masks if not m.is_reduced), None)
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
