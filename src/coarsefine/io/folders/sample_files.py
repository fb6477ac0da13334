"""The channels and dtype into which a set of files is decoded, one sample a file."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.regions import WHOLE, LazySample, excerpts
from coarsefine.data.rows import Array, Slices, spaced_rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, NotFiniteError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.io import formats
from coarsefine.io.arrays.axes import axis_like, guess_channel_axis
from coarsefine.io.decoding import Decoded, decode_small
from coarsefine.io.description import Description
from coarsefine.io.formats import audio, images, npy, pictures
from coarsefine.io.formats.common import Header
from coarsefine.io.keys import key_of
from coarsefine.io.missing import as_nan

DECODED_BYTES = 2**29
"""Beyond so many bytes of small pictures, the rest are decoded when they are needed."""
ALPHA_CHECK_FILES, ALPHA_CHECK_CELLS = 16, 2**20
SOFT_EDGES, PICTURE = 0.05, 0.25
"""Shares of partly transparent cells: what the edges of a cut-out have, and what data has."""


@dataclass(frozen=True)
class Format:
    """What a set of sample files has in common, and how to decode each of them."""

    kind: str
    channels: int
    dtype: str
    axis: str | None
    """Where .npy files have their channels, or what the pages of TIFF files are."""
    grids: dict[Path, Grid]
    """Each file's size, as `decode` gives it."""
    rate: int | None = None
    """The sample rate of recordings, in Hz."""
    spacings: dict[Path, tuple[float, ...]] = field(default_factory=dict)
    """The edges of a cell, for each file that says how large they are."""
    channel_files: Mapping[Path, Sequence[Path]] = field(default_factory=dict)
    """Where each channel has a file of its own: all files of a sample, under its first."""
    tags: dict[Path, float] = field(default_factory=dict)
    """The value of missing cells, for each file that names one."""
    nodata: float | None = None
    """If it is set, that value and each file's tag are decoded as NaN."""
    stored_dtype: str | None = None
    """The files' own, if they are converted to hold NaN."""
    other_rates: frozenset[Path] = frozenset()
    """The recordings that are resampled to `rate`."""
    alpha: bool = False
    """Whether the band that is marked as transparency is the last channel."""
    exif: bool = True
    """Whether images are turned upright."""
    orientations: dict[Path, int] = field(default_factory=dict)
    """The EXIF orientation of each image that is not stored upright."""
    decoded: dict[Path, Decoded] = field(default_factory=dict, repr=False)
    """Small pictures that were decoded along with their headers."""

    @classmethod
    def common_to(
        cls,
        files: Sequence[Path],
        options: ReadOptions,
        like: Description | None,
        store: Store | None = None,
        channel_files: Mapping[Path, Sequence[Path]] | None = None,
    ) -> "Format":
        """Return the format of `files`, from their headers. One colour image makes all colour."""
        axis: str | None = options.channel_axis
        if formats.is_array(files[0]):
            first = npy.load(files[0])[None]
            if like is not None:
                axis = axis_like(first, like, axis)
            elif axis is None:
                axis = guess_channel_axis(first, np.zeros(1))
        elif like is not None and axis is None:
            is_flat = len(like.input_shape) == 3
            axis = "first" if is_flat and like.input_shape[0] > 1 else "none"
        channel_files = channel_files or {}
        each, decoded = _headers(files, channel_files, axis, store)
        headers, first_header = dict(zip(files, each, strict=True)), each[0]
        first_with = dict(zip(each[::-1], files[::-1], strict=True))
        for other in dict.fromkeys(each):
            file = first_with[other]
            _check_alike(files[0], first_header, file, other)
        if first_header.kind == "recording" and like is None:
            _warn_of_mono(headers)
        dtypes = {header.dtype for header in headers.values()}
        rate, others = _common_rate(headers, like)
        channels = max(header.channels for header in headers.values())
        alpha = not channel_files and _keeps_alpha(headers, options.alpha, axis, store or Store())
        tags = {file: float(h.nodata) for file, h in headers.items() if h.nodata is not None}
        found = cls(
            first_header.kind,
            channels + 1 if alpha else channels,
            first_header.dtype if len(dtypes) == 1 else "float32",
            axis,
            {file: header.grid for file, header in headers.items()} | others,
            rate,
            {f: h.spacing for f, h in headers.items() if h.spacing and h.kind != "recording"},
            channel_files,
            {} if options.nodata_tags is False else tags,
            other_rates=frozenset(others),
            alpha=alpha,
            orientations={f: h.orientation for f, h in headers.items() if h.orientation != 1},
            decoded=decoded,
        )
        fitting = found if like is None else found._conforming(like, files[0])
        return fitting.as_stored() if options.exif is False else fitting

    def with_missing_cells(self, nodata: float | None) -> "Format":
        """Return the format that decodes missing cells as NaN, if any are to be expected."""
        if nodata is None and not self.tags:
            return self
        dtype = as_nan(np.zeros(1, self.dtype)).dtype.name
        nodata = math.nan if nodata is None else nodata
        return replace(self, nodata=nodata, dtype=dtype, stored_dtype=self.dtype)

    def refuse_missing_cells(self) -> None:
        """Refuse files in which a no-data tag marks any cell. A tag of 0 may only be a default."""
        for file, tag in self.tags.items():
            if tag and np.isnan(self._marked(self.decode(file), file)).any():
                raise CoarsefineError(
                    f"{file} has missing cells, of the value {tag:g}, and restoration needs whole "
                    "samples. Fill or crop them, or remove the file."
                )

    @property
    def channel_axis(self) -> str | None:
        """The channel axis that a run records. It is None only for images."""
        return {"image": None, "array": self.axis}.get(self.kind, "first")

    @property
    def is_scan(self) -> bool:
        return formats.format_of(next(iter(self.grids))).holds_scans

    @property
    def settings(self) -> tuple[object, ...]:
        """All that decides a decoded sample, beside its file."""
        stored = self.kind, self.channels, self.dtype, self.axis
        return *stored, self.rate, self.nodata, self.alpha, self.exif, bool(self.tags)

    @property
    def choices(self) -> dict[str, object]:
        return {"alpha": self.alpha, "exif": self.exif}

    @property
    def cell_bytes(self) -> int:
        return self.channels * np.dtype(self.dtype).itemsize

    @property
    def largest_bytes(self) -> int:
        return self.cell_bytes * max(map(math.prod, set(self.grids.values())))

    def files_of(self, samples: Sequence[Path]) -> list[Path]:
        """Return every file of these samples."""
        if not self.channel_files:
            return [*samples]
        return [file for first in samples for file in self.channel_files[first]]

    def lazy_sample(self, path: Path) -> LazySample | None:
        """Return a file as a sample that is read region by region, if it needs no converting."""
        if len(self.channel_files.get(path, ())) > 1:
            return None
        if self.nodata is not None:
            stored = replace(self, nodata=None, dtype=str(self.stored_dtype)).lazy_sample(path)
            return stored and self._lazily_marked(stored, path)
        shape = (self.channels, *self.grids[path])
        sample = formats.lazy_sample(path, self.axis, self.alpha)
        fits = sample and (sample.shape, sample.dtype.name) == (shape, self.dtype)
        return sample if fits else None

    def decode(self, path: Path) -> Array:
        """Return (channels, *grid) at the file's own size. A .npy file is mapped, not read."""
        cells = self._decode(path)
        return cells if self.nodata is None else self._marked(cells, path)

    def _marked(self, cells: Array, path: Path) -> Array:
        stored = LazySample(cells.__getitem__, cells.shape, cells.dtype)
        return self._lazily_marked(stored, path)[WHOLE]

    def _lazily_marked(self, stored: LazySample, path: Path) -> LazySample:
        """Return a file's sample with NaN in its missing cells."""
        values = [value for value in (self.nodata, self.tags.get(path)) if value is not None]
        valid = pictures.internal_mask(path) if path in self.tags else None

        def read(parts: Slices) -> Array:
            cells = as_nan(stored.read(parts), *values)
            if valid is not None:
                cells[..., ~valid.read(parts[-2:])] = np.nan
            return cells

        return LazySample(read, stored.shape, as_nan(np.zeros(1, stored.dtype)).dtype)

    def _decode(self, path: Path) -> Array:
        if len(files := self.channel_files.get(path, ())) > 1:
            return np.concatenate(
                [self._read(file, grey=False) for file in files], dtype=self.dtype
            )
        cells = self._read(path, grey=self.channels == 1)
        if self.kind == "array":
            return cells
        if self.kind == "recording" and self.channels == 1:
            cells = cells.mean(0, keepdims=True)
        if path in self.other_rates:
            cells = audio.resampled(cells, self.grids[path][0])
        if len(cells) > self.channels:
            raise CoarsefineError(f"{path} is in colour, and the model takes grey. Convert it.")
        if len(cells) < self.channels:
            cells = cells.repeat(self.channels, 0)
        return cells.astype(self.dtype, copy=False)

    def checked(self, path: Path) -> Array:
        """Decode a file, and check the values of a .npy file too, which reads all of it."""
        cells = self.decode(path)
        if self.kind == "array" and self.nodata is None:
            check_values(cells, path)
        return cells

    def as_stored(self) -> "Format":
        """Return the format that leaves images as their pixels are stored."""
        turned = (file for file, tag in self.orientations.items() if tag in images.TRANSPOSED)
        swapped = {file: (*self.grids[file][:-2], *self.grids[file][:-3:-1]) for file in turned}
        return replace(self, exif=False, grids=self.grids | swapped)

    def oriented(self, cells: Array, path: Path) -> Array:
        """Return the upright `cells` of a sample or of its mask, turned back if that is wanted."""
        if self.exif or formats.suffix(path) not in pictures.SUFFIXES:
            return cells
        return images.as_stored(cells, formats.header(path, "none").orientation)

    def _read(self, path: Path, grey: bool) -> Array:
        if (known := self.decoded.get(path)) and not (grey and len(known.cells) > 1):
            return known.cells
        cells = self.oriented(formats.read(path, self.axis, grey, self.alpha), path)
        if self.nodata is None and self.kind != "array":
            check_values(cells, path)
        return cells

    def _conforming(self, like: Description, example: Path) -> "Format":
        """Return the format with a trained model's channels, or refuse files that do not fit."""
        channels, *grid = like.input_shape
        convertible = _is_convertible(self.kind, channels, self.channels)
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
        return replace(self, channels=channels)


def check_values(cells: Array, path: Path) -> None:
    if cells.dtype.kind == "f" and not np.isfinite(cells).all():
        raise NotFiniteError(f"{path} holds NaN or infinity. Replace those values.")


def _is_convertible(kind: str, *channels: int) -> bool:
    """Return whether the difference is one of grey and colour, or of mono and stereo."""
    return set(channels) <= {"image": {1, 3}, "recording": {1, 2}}.get(kind, set())


def _keeps_alpha(
    headers: dict[Path, Header], asked: bool | None, axis: str | None, store: Store
) -> bool:
    """Return whether all files have a band that is marked as transparency, but holds a picture.

    Many programs mark any fourth band so. True transparency is nearly all opaque or clear, and
    leaves the picture to the other bands.
    """
    if asked is False or not all(header.has_alpha for header in headers.values()):
        return False
    if len({header.channels for header in headers.values()}) > 1:
        return False
    files = [*headers]
    some = [files[row] for row in spaced_rows(len(files), ALPHA_CHECK_FILES)]

    def partial_share(file: Path) -> float:
        """Return the share of the visible cells that are not opaque, or 1 if only they vary."""
        sample = formats.lazy_sample(file, axis, True) or formats.read(file, axis, alpha=True)
        parts = excerpts([sample], sample.ndim - 1, ALPHA_CHECK_CELLS)
        cells = np.concatenate([part.reshape(len(part), -1) for _, part in parts], 1)
        colours, band = cells[:-1], cells[-1]
        if band.min() == band.max():
            return 0.0
        if (colours == colours[:, :1]).all():
            return 1.0
        return float((band[band > 0] < np.iinfo(band.dtype).max).mean())

    if asked:
        return True
    key = key_of(some, "alpha", axis)
    share = store.remembered(key, lambda: float(np.mean([*map(partial_share, some)])))
    if share > PICTURE:
        warn(
            f"The transparency of {some[0]} and the rest holds a picture, and is read as a "
            "channel. --no-alpha drops it."
        )
    elif share > SOFT_EDGES:
        warn(f"The transparency of {some[0]} and the rest is dropped. If it is data, add --alpha.")
    return bool(share > PICTURE)


def _common_rate(
    headers: dict[Path, Header], like: Description | None
) -> tuple[int | None, dict[Path, Grid]]:
    """Return the rate of most recordings, or a run's, and the length at it of each other one."""
    rates = {
        f: round(1 / h.spacing[0])
        for f, h in headers.items()
        if h.spacing and h.kind == "recording"
    }
    if not rates:
        return None, {}
    counts = Counter(rates.values())
    rate = like.rate if like and like.rate else max(sorted(counts)[::-1], key=counts.__getitem__)
    others: dict[Path, Grid] = {
        file: (max(1, round(headers[file].grid[0] * rate / own)),)
        for file, own in rates.items()
        if own != rate
    }
    if example := next(iter(others), None):
        found = f"{example} was recorded at {rates[example]} Hz"
        if like is not None and like.task.spatial:
            raise CoarsefineError(f"{found}, but the model was trained at {rate} Hz. Resample it.")
        more = f", as are {len(others) - 1:,} more files" if len(others) > 1 else ""
        warn(f"{found}. It is resampled to {rate} Hz{more}.")
    return rate, others


def _warn_of_mono(headers: dict[Path, Header]) -> None:
    mono = [file for file, header in headers.items() if header.channels == 1]
    if 0 < len(mono) < len(headers):
        warn(f"{len(mono):,} mono recordings, such as {mono[0]}, are read as stereo like the rest.")


def _headers(
    files: Sequence[Path],
    channel_files: Mapping[Path, Sequence[Path]],
    axis: str | None,
    store: Store | None,
) -> tuple[list[Header], dict[Path, Decoded]]:
    """Return each sample's header, and any small pictures that were decoded to find theirs.

    A store remembers the headers. Files that are alike share one.
    """
    decoded: dict[Path, Decoded] = {}

    def find() -> tuple[list[Header], list[int]]:
        are_pictures = formats.format_of(files[0]) is pictures.FORMAT and not channel_files
        if are_pictures and store is not None and store.machine.is_leader:
            decoded.update(decode_small(files, min(DECODED_BYTES, store.free_bytes // 2)))
        header_of_shape = cache(lambda shape: Header("image", shape[0], shape[1:], "uint8"))
        headers = [
            header_of_shape(known.cells.shape)
            if (known := decoded.get(file))
            else _joined_header(channel_files.get(file, [file]), axis)
            for file in files
        ]
        numbers: dict[Header, int] = {}
        rows = [numbers.setdefault(header, len(numbers)) for header in headers]
        return [*numbers], rows

    distinct: Sequence[Sequence[Any]]
    if store is None or store.disk is None:
        distinct, rows = find()
    else:
        every = [*chain(*channel_files.values())] if channel_files else files
        key = key_of(every, "distinct headers", (axis, len(files)))
        distinct, rows = store.remembered(key, find)
    headers = [
        Header(kind, channels, tuple(grid), dtype, spacing and tuple(spacing), *rest)
        for kind, channels, grid, dtype, spacing, *rest in distinct
    ]
    return [headers[row] for row in rows], decoded


def _joined_header(files: Sequence[Path], axis: str | None) -> Header:
    first, *others = (formats.header(file, axis) for file in files)
    for file, other in zip(files[1:], others, strict=True):
        if (other.kind, other.grid) != (first.kind, first.grid):
            raise CoarsefineError(
                f"{file} is {format_shape(other.grid)}, but {files[0]} is "
                f"{format_shape(first.grid)}. Give all channels of a case one grid."
            )
        formats.check_aligned(files[0], file, "channel")
        dtype = first.dtype if other.dtype == first.dtype else "float32"
        first = first._replace(channels=first.channels + other.channels, dtype=dtype)
    return first


def _check_alike(first: Path, expected: Header, file: Path, actual: Header) -> None:
    if actual.kind != expected.kind:
        raise CoarsefineError(
            f"{file} is of another kind ({actual.kind}) than {first} ({expected.kind}). "
            "Keep one kind."
        )
    convertible = _is_convertible(expected.kind, expected.channels, actual.channels)
    channels_fit = convertible or expected.channels == actual.channels
    if len(actual.grid) != len(expected.grid) or not channels_fit:
        raise CoarsefineError(
            f"{file} is {format_shape((actual.channels, *actual.grid))}, but {first} is "
            f"{format_shape((expected.channels, *expected.grid))}. Give all files the same "
            "channels and number of axes."
        )
    if actual.dtype != expected.dtype and not formats.format_of(first).holds_scans:
        raise CoarsefineError(
            f"{first} holds {expected.dtype} values and {file} holds {actual.dtype}, so their "
            "scales may differ. Save all files at one bit depth."
        )
