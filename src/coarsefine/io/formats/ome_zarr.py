"""OME-Zarr images (up to version 0.5): a folder that is one sample, with named axes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.regions import WHOLE, LazySample, spread_blocks, transposed
from coarsefine.data.rows import Array, Slices, as_tensor
from coarsefine.errors import CoarsefineError
from coarsefine.grids.resample import resample
from coarsefine.grids.windows import box
from coarsefine.io.formats import tiff
from coarsefine.io.formats.common import Decoding, FileFormat, Header, check_cells, extra, reading
from coarsefine.runtime.files import atomic_write

REMEDY = "Copy it again, or save it as OME-Zarr 0.4 or 0.5."
MILLIMETRES = {
    "meter": 1e3,
    "centimeter": 10,
    "millimeter": 1,
    "micrometer": 1e-3,
    "nanometer": 1e-6,
}
AXIS_TYPES = {"c": "channel", "z": "space", "y": "space", "x": "space"}
COMPARED_CELLS, LARGEST_ERROR = 2**14, 0.1
"""A stored level is used if it differs from block means by under this share of what they drop."""


def is_image(path: Path) -> bool:
    """Return whether a folder is one OME-Zarr image or label map."""
    return _mentions(path, "multiscales") or _mentions(path, "bioformats2raw.layout")


def label_maps(path: Path) -> list[Path]:
    """Return the label maps that an image has within it."""
    return sorted(filter(is_image, (_image_group(path) / "labels").glob("*/")))


def _mentions(folder: Path, attribute: str) -> bool:
    files = (folder / name for name in (".zattrs", "zarr.json"))
    return any(file.is_file() and f'"{attribute}"'.encode() in file.read_bytes() for file in files)


def _image_group(path: Path) -> Path:
    """Return the folder of the image itself. bioformats2raw numbers its images from 0."""
    if _mentions(path, "multiscales"):
        return path
    if _mentions(path, "plate") or is_image(path / "1"):
        raise CoarsefineError(
            f"{path} holds several images. Convert one at a time, with bioformats2raw's --series "
            "and --no-hcs, or copy each image's folder out under a name that ends in .zarr."
        )
    return path / "0"


def header(path: Path) -> Header:
    [sample], spacing = _levels(path, most=1)
    return Header("OME-Zarr", sample.shape[0], sample.shape[1:], sample.dtype.name, spacing)


def lazy_sample(path: Path) -> LazySample:
    """Return the finest level, with the stored coarser ones that are block means of it."""
    finest, *others = _levels(path)[0]
    return replace(finest, coarser=partial(_block_means, finest, others))


def _levels(
    path: Path, most: int | None = None
) -> tuple[list[LazySample], tuple[float, ...] | None]:
    """Return the levels as (channels, *grid), and the finest one's spacing if it has a unit."""
    with reading(path, REMEDY):
        group = extra("zarr", path).open_group(_image_group(path), mode="r")
        [pyramid, *_] = group.attrs.get("ome", group.attrs)["multiscales"]
        # Before version 0.4 an axis was only a letter, and before 0.3 there were always these five.
        axes: list[Any] = [
            {"name": x} if isinstance(x, str) else x for x in pyramid.get("axes", "tczyx")
        ]
        stored = pyramid["datasets"][:most]
        arrays = [group[level["path"]] for level in stored]
        shape = arrays[0].shape
        if arrays[0].dtype.kind not in "biuf" or len(axes) != len(shape):
            raise ValueError(f"it holds {arrays[0].dtype} on {len(shape)} axes")
        kinds = [axis.get("type", AXIS_TYPES.get(axis["name"])) for axis in axes]
        scale = np.ones(len(shape))
        for owner in (pyramid, stored[0]):
            for change in owner.get("coordinateTransformations", []):
                scale *= change.get("scale", 1)
    for axis, kind, edge in zip(axes, kinds, shape, strict=True):
        if kind not in ("space", "channel") and edge > 1:
            raise CoarsefineError(
                f"{path} has {edge} points on its axis {axis['name']}, and time is not depth. Save "
                "each as an image of its own."
            )
    space = [n for n, kind in enumerate(kinds) if kind == "space" and shape[n] > 1]
    order = [kinds.index("channel") if "channel" in kinds else None, *space]
    levels = [
        LazySample(partial(_read, path, x), x.shape, x.dtype.newbyteorder("=")) for x in arrays
    ]
    units = [MILLIMETRES.get(axes[n].get("unit"), 0) for n in space]
    spacing = tuple((scale[space] * units).tolist()) if all(units) else None
    return [transposed(level, order) for level in levels], spacing


def _read(path: Path, array: Any, parts: Slices) -> Array:
    with reading(path, REMEDY):
        return np.asarray(array[parts], array.dtype.newbyteorder("="))


def _block_means(finest: LazySample, levels: list[LazySample]) -> list[LazySample]:
    """Return those of `levels` that are block means. Many writers pick single cells instead."""
    kept = []
    for level in levels:
        ratio = np.divide(finest.shape[1:], level.shape[1:]).round().astype(int)
        whole = np.minimum(level.shape[1:], finest.shape[1:] // ratio)
        [place] = spread_blocks(tuple(whole.tolist()), COMPARED_CELLS)[:1]
        stored = level[place].astype(np.float32)
        starts = np.array([part.start for part in place[1:]])
        fine = finest[box((starts * ratio).tolist(), (ratio * np.array(stored.shape[1:])).tolist())]
        values = as_tensor(fine).float()
        means = resample(values, stored.shape[1:], "mean")
        dropped = float((values - resample(means, fine.shape[1:], "decimate")).square().mean())
        rounding = 0 if level.dtype.kind == "f" else 0.5
        if (
            dropped
            and np.square(stored - means.numpy()).mean() <= LARGEST_ERROR * dropped + rounding
        ):
            kept.append(level)
    return kept


def _read_whole(path: Path, decoding: Decoding) -> Array:
    sample = lazy_sample(path)
    check_cells(path, sample.shape[1:])
    return sample[WHOLE]


def _write(target: Path, cells: Array, source: Path) -> None:
    """Write a TIFF file whose cells cover the same space as those of `source`."""
    found, sizes = header(source), {}
    if found.spacing:
        edges = np.multiply(found.spacing, found.grid) / cells.shape[1:]
        sizes = dict(zip("XYZ", edges[::-1].tolist(), strict=False))
    with atomic_write(target) as file:
        tiff.write(file, cells, [], sizes)


FORMAT = FileFormat(
    (".zarr",),
    header=lambda path, _: header(path),
    read=_read_whole,
    write=_write,
    lazy_sample=lambda path, _: lazy_sample(path),
    result_suffixes=lambda *_: (".tif", ".tiff"),
)
