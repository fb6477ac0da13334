"""The channels and dtype into which a set of files is decoded, one sample a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.io import formats
from coarsefine.io.arrays import numpy_files
from coarsefine.io.arrays.axes import axis_like, channels_first, guess_channel_axis
from coarsefine.io.description import Description
from coarsefine.io.formats import images
from coarsefine.io.formats.common import Header

MAX_SPACING_RATIO = 1.5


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

    @classmethod
    def common_to(
        cls, files: Sequence[Path], axis: str | None, like: Description | None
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
        headers = {file: _header(file, axis) for file in files}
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
        )
        _warn_of_spacing(headers)
        return found if like is None else found._conforming(like, files[0])

    @property
    def channel_axis(self) -> str | None:
        """The channel axis that a run records. It is None only for images."""
        return {"image": None, "array": self.axis}.get(self.kind, "first")

    def decode(self, path: Path) -> Array:
        """Return (channels, *grid) at the file's own size. A .npy file is mapped, not read."""
        if self.kind == "array":
            return channels_first(numpy_files.load(path)[None], str(self.axis))[:][0]
        cells = formats.read(path, self.axis, grey=self.channels == 1)
        check_values(cells, path)
        if len(cells) > self.channels:
            raise CoarsefineError(f"{path} is in colour, and the model takes grey. Convert it.")
        return np.broadcast_to(cells, (self.channels, *cells.shape[1:])).astype(self.dtype)

    def checked(self, path: Path) -> Array:
        """Decode a file, and check the values of a .npy file too, which reads all of it."""
        cells = self.decode(path)
        if self.kind == "array":
            check_values(cells, path)
        return cells

    def grid_of(self, path: Path) -> Grid:
        """Return the size that `decode` gives."""
        if formats.suffix(path) in formats.TIFFS and self.kind == "image":
            return self.decode(path).shape[1:]
        if self.kind == "image" and images.is_transposed(path):
            return self.grids[path][::-1]
        return self.grids[path]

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


def check_values(cells: Array, path: Path) -> None:
    if cells.dtype.kind == "f" and not np.isfinite(cells).all():
        raise CoarsefineError(f"{path} holds NaN or infinity. Replace those values.")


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


def _warn_of_spacing(headers: dict[Path, Header]) -> None:
    first, first_header = next(iter(headers.items()))
    for file, other in headers.items():
        pairs = list(zip(first_header.spacing or (), other.spacing or (), strict=True))
        if any(max(pair) > MAX_SPACING_RATIO * min(pair) for pair in pairs):
            spacing, other_spacing = (
                "×".join(f"{x:.3g}" for x in edges) for edges in zip(*pairs, strict=True)
            )
            warn(
                f"The cells of {first} are {spacing}, and those of {file} {other_spacing}. "
                "Neither is resampled."
            )
            return
