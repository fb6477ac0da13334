"""Files of one sample each: images, volumes and recordings. `FORMATS` has an entry for each."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.io.formats import audio, common, dicom, npy, ome_zarr, pictures, tiff_place, volumes
from coarsefine.io.formats.common import Decoding, FileFormat, Header

FORMATS = (
    pictures.FORMAT,
    volumes.FORMAT,
    audio.FORMAT,
    npy.FORMAT,
    ome_zarr.FORMAT,
    dicom.FORMAT,
)
BY_SUFFIX = {one: entry for entry in FORMATS for one in entry.suffixes}
SUFFIXES = frozenset(BY_SUFFIX)


def suffix(path: Path) -> str:
    """Return the suffix in lower case. DICOM gets one even if its name has none."""
    if (named := common.suffix(path)) in SUFFIXES:
        return named
    if dicom.is_series(path):
        return volumes.SERIES
    return dicom.SUFFIXES[0] if dicom.is_file(path) else named


def format_of(path: Path) -> FileFormat:
    return BY_SUFFIX.get(suffix(path), ome_zarr.FORMAT)  # A label map within one has no suffix.


def is_zarr_image(path: Path) -> bool:
    """Return whether `path` is an OME-Zarr image or label map."""
    is_named = any(part.lower().endswith(".zarr") for part in path.parts[-4:])
    return is_named and ome_zarr.is_image(path)


is_series = dicom.is_series


def is_folder(path: Path) -> bool:
    """Return whether `path` is a folder, other than one that counts as a single sample's file."""
    return path.is_dir() and not is_zarr_image(path) and not dicom.is_series(path)


def data_files(path: Path) -> list[Path]:
    """Return the files that hold a sample's values, if its path is a folder or only a header."""
    entry = BY_SUFFIX.get(suffix(path))
    return entry.data_files(path) if entry and entry.data_files else []


def is_array(path: Path) -> bool:
    """Return whether this is a .npy file, which says nothing of its axes."""
    return suffix(path) in npy.FORMAT.suffixes


def stem(path: Path) -> str:
    """Return the name without a format's suffix. The dots in a name such as 1.2.840 start none."""
    named = common.suffix(path)
    return path.name[: -len(named)] if named in SUFFIXES else path.name


def with_suffix(path: Path, new: str) -> Path:
    return path.with_name(stem(path) + new)


def commonest(suffixes: Iterable[str]) -> tuple[str, ...]:
    """Return the suffixes of the format that has most of these. Others are strays."""
    counts = Counter(BY_SUFFIX[one].suffixes for one in suffixes if one in BY_SUFFIX)
    # Pictures that were made from DICOM files may lie beside them.
    counts.subtract({dicom.SUFFIXES: 1} if len(counts) > 1 else {})
    return max(counts, key=counts.__getitem__, default=pictures.FORMAT.suffixes)


def header(path: Path, axis: str | None) -> Header:
    return format_of(path).header(path, Decoding(axis))


def read(path: Path, axis: str | None, grey: bool = False, alpha: bool = False) -> Array:
    return format_of(path).read(path, Decoding(axis, grey, alpha))


def lazy_sample(path: Path, axis: str | None, alpha: bool = False) -> LazySample | None:
    return format_of(path).lazy_sample(path, Decoding(axis, alpha=alpha))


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
    tiff_place.check_aligned(sample, other, role)


def lossless_suffixes(source: Path, channels: int, dims: int, dtype: str) -> tuple[str, ...]:
    """Return the suffixes under which a result for `source` keeps every value, the best first."""
    entry = format_of(source)
    if entry.result_suffixes is None:
        return entry.suffixes
    return entry.result_suffixes(source, channels, dims, dtype)


def write(target: Path, cells: Array, source: Path) -> None:
    """Write a result for `source`, with what that file says about its place in space or time."""
    writer = format_of(source).write
    assert writer is not None  # A .npy file is written piece by piece.
    writer(target, cells, source)
