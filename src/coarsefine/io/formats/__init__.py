"""Files of one sample each: images, volumes and recordings. `FORMATS` has an entry for each."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.io.formats import audio, nifti, npy, ome_zarr, pictures
from coarsefine.io.formats.common import Decoding, FileFormat, Header, suffix

__all__ = ["suffix"]

FORMATS = (pictures.FORMAT, nifti.FORMAT, audio.FORMAT, npy.FORMAT, ome_zarr.FORMAT)
BY_SUFFIX = {one: entry for entry in FORMATS for one in entry.suffixes}
SUFFIXES = frozenset(BY_SUFFIX)


def format_of(path: Path) -> FileFormat:
    return ome_zarr.FORMAT if is_zarr_image(path) else BY_SUFFIX[suffix(path)]


def is_zarr_image(path: Path) -> bool:
    """Return whether `path` is a folder that counts as one file: an OME-Zarr image or label map."""
    is_named = any(suffix(folder) == ".zarr" for folder in (path, path.parent.parent))
    return is_named and ome_zarr.is_image(path)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr_image(path)


def is_array(path: Path) -> bool:
    """Return whether this is a .npy file, which says nothing of its axes."""
    return suffix(path) in npy.FORMAT.suffixes


def with_suffix(path: Path, new: str) -> Path:
    return path.with_name(path.name[: len(path.name) - len(suffix(path))] + new)


def commonest(files: Iterable[Path]) -> tuple[str, ...]:
    """Return the suffixes of the format that most of `files` have. Others are strays."""
    counts = Counter(BY_SUFFIX[one].suffixes for one in map(suffix, files) if one in BY_SUFFIX)
    return max(counts, key=counts.__getitem__, default=pictures.FORMAT.suffixes)


def header(path: Path, axis: str | None) -> Header:
    return format_of(path).header(path, Decoding(axis))


def read(path: Path, axis: str | None, grey: bool = False, alpha: bool = False) -> Array:
    return format_of(path).read(path, Decoding(axis, grey, alpha))


def lazy_sample(path: Path, axis: str | None, alpha: bool = False) -> LazySample | None:
    return format_of(path).lazy_sample(path, Decoding(axis, alpha=alpha))


def orientation(path: Path) -> int:
    tag = format_of(path).orientation(path)
    return tag if 1 <= tag <= 8 else 1  # Some cameras write 0.


def check_aligned(sample: Path, other: Path, role: str) -> None:
    """Refuse a mask or a further channel that lies elsewhere in space than its sample."""
    ours, theirs = format_of(sample), format_of(other)
    if ours is not theirs and (ours.check_aligned or theirs.check_aligned):
        raise CoarsefineError(
            f"Only one of {sample} and {other} says where it lies in space, so their axes may "
            "differ. Save both in one format."
        )
    if ours.check_aligned is not None:
        ours.check_aligned(sample, other, role)


def lossless_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    """Return the suffixes under which a result for `source` keeps every value, the best first."""
    entry = format_of(source)
    if entry.result_suffixes is None:
        return entry.suffixes
    return entry.result_suffixes(source, channels, dims, dtype)


def write(target: Path, cells: Array, source: Path) -> None:
    """Write a result for `source`, with what that file says about its place in space or time."""
    writer = BY_SUFFIX[suffix(target)].write
    assert writer is not None  # `lossless_suffixes` names no other.
    writer(target, cells, source)
