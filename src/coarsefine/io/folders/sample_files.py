"""The one form into which a set of files is decoded, one sample a file."""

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

OTHER_SPACING = 1.5


@dataclass(frozen=True)
class Format:
    kind: str
    channels: int
    dtype: str
    axis: str | None
    """Where .npy files have their channels, or what the pages of TIFF files are."""
    grids: dict[Path, Grid]
    """As the headers give them."""
    rate: int | None = None
    """Of recordings, in Hz."""

    @classmethod
    def common_to(
        cls, files: Sequence[Path], axis: str | None, like: Description | None
    ) -> "Format":
        """Reads headers only. One colour image makes all of them colour."""
        if formats.suffix(files[0]) in formats.ARRAYS:
            first = numpy_files.load(files[0])[None]
            axis = (
                axis_like(first, like, axis)
                if like
                else axis or guess_channel_axis(first, np.zeros(1))
            )
        elif like is not None and axis is None:
            is_flat = len(like.input_shape) == 3
            axis = "first" if is_flat and like.input_shape[0] > 1 else "none"
        headers = {file: _header(file, axis) for file in files}
        head = headers[files[0]]
        for file, other in headers.items():
            _check_alike(files[0], head, file, other)
        dtypes = {header.dtype for header in headers.values()}
        form = cls(
            head.kind,
            max(header.channels for header in headers.values()),
            head.dtype if len(dtypes) == 1 else "float32",
            axis,
            {file: header.grid for file, header in headers.items()},
            round(1 / head.spacing[0]) if head.spacing and head.kind == "recording" else None,
        )
        _warn_of_spacing(headers)
        return form if like is None else form._conforming(like, files[0])

    @property
    def channel_axis(self) -> str | None:
        """As a run records it. Only images have none."""
        return {"image": None, "array": self.axis}.get(self.kind, "first")

    def decode(self, path: Path) -> Array:
        """(channels, *grid) at the file's own size. A .npy file is mapped, and not read."""
        if self.kind == "array":
            return channels_first(numpy_files.load(path)[None], str(self.axis))[:][0]
        cells = formats.read(path, self.axis, grey=self.channels == 1)
        check_values(cells, path)
        if len(cells) > self.channels:
            raise CoarsefineError(f"{path} is in colour, and the model takes grey. Convert it.")
        return np.broadcast_to(cells, (self.channels, *cells.shape[1:])).astype(self.dtype)

    def checked(self, path: Path) -> Array:
        """As `decode`, for a caller that reads all of the file."""
        cells = self.decode(path)
        if self.kind == "array":
            check_values(cells, path)
        return cells

    def grid_of(self, path: Path) -> Grid:
        """The size that `decode` gives."""
        if formats.suffix(path) in formats.TIFFS and self.kind == "image":
            return self.decode(path).shape[1:]
        turned = self.kind == "image" and images.is_turned(path)
        return self.grids[path][:: -1 if turned else 1]

    def _conforming(self, like: Description, example: Path) -> "Format":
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


def _check_alike(first: Path, ours: Header, file: Path, theirs: Header) -> None:
    if theirs.kind != ours.kind:
        raise CoarsefineError(
            f"{file} is of another kind ({theirs.kind}) than {first} ({ours.kind}). Keep one kind."
        )
    convertible = ours.kind == "image" and {ours.channels, theirs.channels} <= {1, 3}
    if len(theirs.grid) != len(ours.grid) or not (convertible or ours.channels == theirs.channels):
        raise CoarsefineError(
            f"{file} is {format_shape((theirs.channels, *theirs.grid))}, but {first} is "
            f"{format_shape((ours.channels, *ours.grid))}. Give all files the same channels and "
            "number of axes."
        )
    # A NIfTI file's type is only how it stores its values.
    if theirs.dtype != ours.dtype and ours.kind != "NIfTI volume":
        raise CoarsefineError(
            f"{first} holds {ours.dtype} values and {file} holds {theirs.dtype}, so their scales "
            "may differ. Save all files at one bit depth."
        )
    if ours.kind == "recording" and ours.spacing != theirs.spacing:
        rates = [round(1 / (header.spacing or (1,))[0]) for header in (ours, theirs)]
        raise CoarsefineError(
            f"{first} was recorded at {rates[0]} Hz and {file} at {rates[1]} Hz. Resample all "
            "files to one rate."
        )


def _warn_of_spacing(headers: dict[Path, Header]) -> None:
    (first, head), *_ = headers.items()
    for file, other in headers.items():
        pairs = list(zip(head.spacing or (), other.spacing or (), strict=True))
        if any(max(pair) > OTHER_SPACING * min(pair) for pair in pairs):
            ours, theirs = (
                "×".join(f"{x:.3g}" for x in edges) for edges in zip(*pairs, strict=True)
            )
            warn(
                f"The cells of {first} are {ours}, and those of {file} {theirs}. Neither is "
                "resampled."
            )
            return
