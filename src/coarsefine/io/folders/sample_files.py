"""The channels and dtype into which a set of files is decoded, one sample a file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.kept import Key
from coarsefine.data.regions import LazySample
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.io import formats
from coarsefine.io.arrays import numpy_files
from coarsefine.io.arrays.axes import axis_like, channels_first, guess_channel_axis
from coarsefine.io.description import Description
from coarsefine.io.formats import nifti
from coarsefine.io.formats.common import Header


@dataclass(frozen=True)
class Format:
    """What a set of sample files has in common, and how to decode each of them."""

    kind: str
    channels: int
    dtype: str
    axis: str | None
    """Where .npy files have their channels, or what the pages of TIFF files are."""
    grids: dict[Path, Grid]
    """Each file's size, as its header gives it."""
    rate: int | None = None
    """The sample rate of recordings, in Hz."""
    spacings: dict[Path, tuple[float, ...]] = field(default_factory=dict)
    """The edges of a cell, for each file that says how large they are."""
    channel_files: Mapping[Path, Sequence[Path]] = field(default_factory=dict)
    """Where each channel has a file of its own: all files of a sample, under its first."""

    @classmethod
    def common_to(
        cls,
        files: Sequence[Path],
        axis: str | None,
        like: Description | None,
        store: Store | None = None,
        channel_files: Mapping[Path, Sequence[Path]] | None = None,
    ) -> "Format":
        """Return the format of `files`, from their headers. One colour image makes all colour."""
        if formats.suffix(files[0]) in formats.ARRAYS:
            first = numpy_files.load(files[0])[None]
            if like is not None:
                axis = axis_like(first, like, axis)
            elif axis is None:
                axis = guess_channel_axis(first, np.zeros(1))
        elif like is not None and axis is None:
            is_flat = len(like.input_shape) == 3
            axis = "first" if is_flat and like.input_shape[0] > 1 else "none"
        channel_files = channel_files or {}
        groups = [channel_files.get(file, [file]) for file in files]
        headers = dict(zip(files, _headers(groups, axis, store), strict=True))
        first_header = headers[files[0]]
        for file, other in headers.items():
            _check_alike(files[0], first_header, file, other)
        dtypes = {header.dtype for header in headers.values()}
        found = cls(
            first_header.kind,
            max(header.channels for header in headers.values()),
            first_header.dtype if len(dtypes) == 1 else "float32",
            axis,
            {file: header.grid for file, header in headers.items()},
            round(1 / first_header.spacing[0])
            if first_header.spacing and first_header.kind == "recording"
            else None,
            {f: h.spacing for f, h in headers.items() if h.spacing and h.kind != "recording"},
            channel_files,
        )
        return found if like is None else found._conforming(like, files[0])

    @property
    def channel_axis(self) -> str | None:
        """The channel axis that a run records. It is None only for images."""
        return {"image": None, "array": self.axis}.get(self.kind, "first")

    @property
    def settings(self) -> tuple[object, ...]:
        """All that decides a decoded sample, beside its file."""
        return self.kind, self.channels, self.dtype, self.axis

    @property
    def cell_bytes(self) -> int:
        return self.channels * np.dtype(self.dtype).itemsize

    @property
    def largest_bytes(self) -> int:
        return self.cell_bytes * max(map(math.prod, self.grids.values()))

    def files_of(self, samples: Sequence[Path]) -> list[Path]:
        """Return every file of these samples."""
        return [file for first in samples for file in self.channel_files.get(first, [first])]

    def lazy_sample(self, path: Path) -> LazySample | None:
        """Return a file as a sample that is read region by region, if it needs no converting."""
        if len(self.channel_files.get(path, ())) > 1:
            return None
        shape = (self.channels, *self.grids[path])
        if self.kind == "array":  # It is mapped for each read, which holds no file open.
            return LazySample(
                lambda at: np.array(self.decode(path)[at]), shape, np.dtype(self.dtype)
            )
        sample = formats.lazy_sample(path, self.axis)
        fits = sample and (sample.shape, sample.dtype.name) == (shape, self.dtype)
        return sample if fits else None

    def decode(self, path: Path) -> Array:
        """Return (channels, *grid) at the file's own size. A .npy file is mapped, not read."""
        if len(files := self.channel_files.get(path, ())) > 1:
            return np.concatenate(
                [self._read(file, grey=False) for file in files], dtype=self.dtype
            )
        cells = self._read(path, grey=self.channels == 1)
        if self.kind == "array":
            return cells
        if len(cells) > self.channels:
            raise CoarsefineError(f"{path} is in colour, and the model takes grey. Convert it.")
        if len(cells) < self.channels:
            cells = cells.repeat(self.channels, 0)
        return cells.astype(self.dtype, copy=False)

    def checked(self, path: Path) -> Array:
        """Decode a file, and check the values of a .npy file too, which reads all of it."""
        cells = self.decode(path)
        if self.kind == "array":
            check_values(cells, path)
        return cells

    def grid_of(self, path: Path) -> Grid:
        """Return the size that `decode` gives."""
        if self.kind in ("image", "TIFF stack") and formats.is_transposed(path):
            *depth, height, width = self.grids[path]
            return (*depth, width, height)
        return self.grids[path]

    def _read(self, path: Path, grey: bool) -> Array:
        if self.kind == "array":
            return channels_first(numpy_files.load(path)[None], str(self.axis))[:][0]
        cells = formats.read(path, self.axis, grey)
        check_values(cells, path)
        return cells

    def _conforming(self, like: Description, example: Path) -> "Format":
        """Return the format with a trained model's channels, or refuse files that do not fit."""
        channels, *grid = like.input_shape
        convertible = self.kind == "image" and {channels, self.channels} <= {1, 3}
        if len(grid) != len(self.grids[example]) or not (convertible or channels == self.channels):
            raise CoarsefineError(
                f"The model takes samples of {format_shape(like.input_shape)}, but {example} holds "
                f"{format_shape((self.channels, *self.grids[example]))}. Give it files like those "
                "it was trained on."
            )
        if (
            self.kind == "image"
            and not like.own_scale
            and like.image_dtype not in (None, self.dtype)
        ):
            raise CoarsefineError(
                f"{example} holds {self.dtype} values, but the model was trained on "
                f"{like.image_dtype} images. Save it at that bit depth."
            )
        if self.rate and like.rate not in (None, self.rate):
            raise CoarsefineError(
                f"{example} was recorded at {self.rate} Hz, but the model was trained at "
                f"{like.rate} Hz. Resample it."
            )
        return replace(self, channels=channels)


def asked_axis(options: ReadOptions, files: Sequence[Path]) -> str | None:
    """Return the option `channel_axis`. What a run records of it holds only for .npy files."""
    is_array = formats.suffix(files[0]) in formats.ARRAYS
    return options.channel_axis if is_array or not options.axis_is_stored else None


def check_values(cells: Array, path: Path) -> None:
    if cells.dtype.kind == "f" and not np.isfinite(cells).all():
        raise CoarsefineError(f"{path} holds NaN or infinity. Replace those values.")


def _headers(groups: list[Sequence[Path]], axis: str | None, store: Store | None) -> list[Header]:
    """Return the header of each group of channel files. A store remembers them."""

    def find() -> list[Header]:
        return [_joined_header(files, axis) for files in groups]

    if store is None or store.kept is None:
        return find()
    key = Key.of_files([file for files in groups for file in files], "headers", (axis, len(groups)))
    return [
        Header(kind, channels, tuple(grid), dtype, spacing and tuple(spacing))
        for kind, channels, grid, dtype, spacing in store.remembered(
            key, lambda: [astuple(header) for header in find()]
        )
    ]


def _joined_header(files: Sequence[Path], axis: str | None) -> Header:
    first, *others = (_header(file, axis) for file in files)
    for file, other in zip(files[1:], others, strict=True):
        if (other.kind, other.grid) != (first.kind, first.grid):
            raise CoarsefineError(
                f"{file} is {format_shape(other.grid)}, but {files[0]} is "
                f"{format_shape(first.grid)}. Give all channels of a case one grid."
            )
        if first.kind == "NIfTI volume":
            nifti.check_aligned(files[0], file, "channel")
        dtype = first.dtype if other.dtype == first.dtype else "float32"
        first = replace(first, channels=first.channels + other.channels, dtype=dtype)
    return first


def _header(path: Path, axis: str | None) -> Header:
    if formats.suffix(path) not in formats.ARRAYS:
        return formats.header(path, axis)
    array = channels_first(numpy_files.load(path)[None], axis or "none")
    return Header("array", array.shape[1], array.shape[2:], array.dtype.name)


def _check_alike(first: Path, expected: Header, file: Path, actual: Header) -> None:
    if actual.kind != expected.kind:
        raise CoarsefineError(
            f"{file} is of another kind ({actual.kind}) than {first} ({expected.kind}). "
            "Keep one kind."
        )
    convertible = expected.kind == "image" and {expected.channels, actual.channels} <= {1, 3}
    channels_fit = convertible or expected.channels == actual.channels
    if len(actual.grid) != len(expected.grid) or not channels_fit:
        raise CoarsefineError(
            f"{file} is {format_shape((actual.channels, *actual.grid))}, but {first} is "
            f"{format_shape((expected.channels, *expected.grid))}. Give all files the same "
            "channels and number of axes."
        )
    # A NIfTI file's type is only how it stores its values.
    if actual.dtype != expected.dtype and expected.kind != "NIfTI volume":
        raise CoarsefineError(
            f"{first} holds {expected.dtype} values and {file} holds {actual.dtype}, so their "
            "scales may differ. Save all files at one bit depth."
        )
    if expected.kind == "recording" and expected.spacing != actual.spacing:
        rates = [round(1 / (header.spacing or (1,))[0]) for header in (expected, actual)]
        raise CoarsefineError(
            f"{first} was recorded at {rates[0]} Hz and {file} at {rates[1]} Hz. Resample all "
            "files to one rate."
        )
