"""Files of one sample each: images, volumes and recordings. One module reads each format."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from PIL import Image

from coarsefine.data.regions import WHOLE, LazySample
from coarsefine.data.rows import Array
from coarsefine.io.formats import audio, images, nifti, ome_zarr, tiff
from coarsefine.io.formats.common import Header, check_cells
from coarsefine.runtime.files import atomic_write

TIFFS = (".tif", ".tiff")
IMAGES = (".png", *TIFFS, ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".ppm", ".pgm")
VOLUMES, SOUNDS, ARRAYS = (".nii.gz", ".nii"), (".wav", ".flac"), (".npy",)
ZARRS = (".zarr",)
FAMILIES = {one: family for family in (IMAGES, VOLUMES, SOUNDS, ARRAYS, ZARRS) for one in family}
SUFFIXES = frozenset(FAMILIES)


def suffix(path: Path) -> str:
    """Return the suffix in lower case. .nii.gz counts as one."""
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def is_zarr_image(path: Path) -> bool:
    """Return whether `path` is a folder that counts as one file: an OME-Zarr image or label map."""
    is_named = any(suffix(folder) in ZARRS for folder in (path, path.parent.parent))
    return is_named and ome_zarr.is_image(path)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr_image(path)


def with_suffix(path: Path, new: str) -> Path:
    return path.with_name(path.name[: len(path.name) - len(suffix(path))] + new)


def commonest(files: Iterable[Path]) -> tuple[str, ...]:
    """Return the suffixes of the format that most of `files` have. Others are strays."""
    counts = Counter(filter(None, (FAMILIES.get(suffix(file)) for file in files)))
    return max(counts, key=counts.__getitem__, default=IMAGES)


def header(path: Path, axis: str | None) -> Header:
    """Return a file's header. With `axis` "first", a TIFF's pages are channels, not slices."""
    if is_zarr_image(path):
        return ome_zarr.header(path)
    if suffix(path) in VOLUMES:
        return nifti.header(path)
    if suffix(path) in SOUNDS:
        return audio.header(path)
    found = tiff.header(path, axis) if is_scientific(path) else images.header(path)
    return replace(found, nodata=tiff.nodata(path)) if suffix(path) in TIFFS else found


def read(path: Path, axis: str | None, grey: bool = False, alpha: bool = False) -> Array:
    """Return a file's values, channels first and upright.

    With `grey`, an 8-bit colour image is converted. With `alpha`, transparency is a last channel.
    """
    if is_zarr_image(path):
        sample = ome_zarr.lazy_sample(path)
        check_cells(path, sample.shape[1:])
        return sample[WHOLE]
    if suffix(path) in VOLUMES:
        return nifti.read(path)
    if suffix(path) in SOUNDS:
        return audio.read(path)
    return tiff.read(path, axis, alpha) if is_scientific(path) else images.read(path, grey, alpha)


def lazy_sample(path: Path, axis: str | None, alpha: bool = False) -> LazySample | None:
    """Return a file as a sample that is read region by region, if its format allows that."""
    if is_zarr_image(path):
        return ome_zarr.lazy_sample(path)
    return tiff.lazy_sample(path, axis, alpha) if suffix(path) in TIFFS else None


def is_transposed(path: Path) -> bool:
    """Return whether reading an image swaps the height and the width that its header gives."""
    if is_scientific(path):
        return tiff.orientation(path) in images.TRANSPOSED
    return images.is_transposed(path)


def orientation(path: Path) -> int:
    """Return the EXIF orientation that `read` applies. It is 1 for a file that is not turned."""
    if suffix(path) not in IMAGES:
        return 1
    return tiff.orientation(path) if is_scientific(path) else images.orientation(path)


def is_scientific(path: Path) -> bool:
    """Return whether this is a TIFF file that Pillow cannot read in full."""
    return suffix(path) in TIFFS and tiff.is_scientific(path)


def lossless_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    """Return the suffixes under which a result for `source` keeps every value, the best first."""
    if suffix(source) in ZARRS:
        return TIFFS
    if (family := FAMILIES[suffix(source)]) != IMAGES:
        return (suffix(source),) if family == SOUNDS else family
    is_picture = dims == 2 and (channels, dtype) in ((1, "uint8"), (1, "uint16"), (3, "uint8"))
    return (".png", *TIFFS) if is_picture else TIFFS


def write(target: Path, cells: Array, source: Path) -> None:
    """Write a result for `source`, with what that file says about its place in space or time."""
    if suffix(target) in VOLUMES:
        return nifti.write(target, cells, source)
    if suffix(target) in SOUNDS:
        return audio.write(target, cells, source)
    with atomic_write(target) as file:
        if suffix(target) in TIFFS:
            return tiff.write(file, cells)
        picture = cells[0] if len(cells) == 1 else cells.transpose(1, 2, 0)
        return Image.fromarray(picture).save(file, "PNG")
