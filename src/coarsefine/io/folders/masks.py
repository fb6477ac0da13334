"""Masks as class numbers, whether their files hold numbers, palette indices or colours."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coarsefine.data.regions import WHOLE, LazySample, transposed
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.description import Description
from coarsefine.io.formats import images, npy, pictures
from coarsefine.io.keys import key_of
from coarsefine.tasks.label_values import VOID

ROUNDING = 0.1
"""How far a stored scale may have moved a label."""
MAX_COLOURS = 200
RAREST_COLOUR = 1e-5
"""A share of all cells. Many colours that are rarer still come from smoothed edges."""


@dataclass(frozen=True)
class MaskCoding:
    """How the masks of a data set store their classes."""

    colours: list[str] | None
    """Each class's colour, as #rrggbb, if the masks are in colour."""

    @classmethod
    def common_to(
        cls, files: Sequence[Path], like: Description | None, store: Store
    ) -> "MaskCoding":
        """Return the coding of `files`. The colours of a trained run are kept."""
        if like is not None and (known := colours_of(like)):
            return cls(known)
        key = key_of(files, "colours")
        return cls(store.remembered(key, lambda: cls._of_files(files).colours))

    @classmethod
    def _of_files(cls, files: Sequence[Path]) -> "MaskCoding":
        coloured = next(filter(_is_in_colour, files), None) or _with_other_palette(files)
        if coloured is None:
            return cls(None)
        counts: Counter[int] = Counter()
        for file in files:
            codes = _rgb_codes(file, coloured)
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
                counts[int(code)] += int(count)
            if len(counts) > MAX_COLOURS:
                break
        rare = len([count for count in counts.values() if count < RAREST_COLOUR * counts.total()])
        if len(counts) > MAX_COLOURS or rare > len(counts) / 2:
            raise CoarsefineError(
                f"The masks, such as {coloured}, are in colour, with {len(counts)} or more shades. "
                "Their edges were probably smoothed. Save them with one flat colour a class."
            )
        return cls([f"#{code:06x}" for code in sorted(counts)])

    def lazy_sample(self, path: Path) -> LazySample | None:
        """Return a mask that is read region by region, if its file holds plain class numbers."""
        if formats.is_array(path):
            cells = _read(path, colours=False)
            read = lambda parts: np.array(_read(path, colours=False)[parts])  # noqa: E731
            sample: LazySample | None = LazySample(read, cells.shape, cells.dtype)
        else:
            sample = None if pictures.internal_mask(path) else formats.lazy_sample(path, "none")
        if sample is None or self.colours or sample.shape[0] > 1 or sample.dtype.kind not in "biu":
            return None
        return transposed(sample, range(1, sample.ndim))

    def decode(self, path: Path) -> Array:
        """Return the labels on the file's own grid."""
        if self.colours is not None:
            known = np.array([int(name[1:], 16) for name in self.colours])
            codes = _rgb_codes(path, None)
            labels = np.searchsorted(known, codes).clip(max=len(known) - 1)
            if (unknown := codes[known[labels] != codes]).size:
                raise CoarsefineError(
                    f"The mask {path} has the colour #{unknown[0]:06x}, which the run never saw. "
                    f"It knows {', '.join(self.colours[:20])}."
                )
            return labels.astype(np.uint8)
        cells = _read(path, colours=False)
        if cells.dtype.kind == "f":
            cells = _whole_numbers(cells, path)
        if valid := pictures.internal_mask(path):
            cells = np.where(valid[WHOLE], cells, np.uint8(VOID))
        if (cells != cells[:1]).any():
            raise CoarsefineError(
                f"The mask {path} has {len(cells)} channels. Save it with one, of class numbers."
            )
        return cells[0].astype(np.uint8 if 0 <= cells.min() <= cells.max() <= 255 else np.int32)


def colours_of(data: Description) -> list[str] | None:
    """Return the colours of a run's masks, if they had any."""
    names = data.class_names if data.task.kind == "segment" else None
    return names if names and are_colours(names) else None


def are_colours(names: Sequence[str]) -> bool:
    return all(re.fullmatch("#[0-9a-f]{6}", name) for name in names)


def labels_to_rgb(labels: Array, colours: Sequence[str]) -> Array:
    """Return class numbers as an RGB image of (3, *grid)."""
    palette = np.array([list(bytes.fromhex(name[1:])) for name in colours], np.uint8)
    return np.moveaxis(palette[labels], -1, 0)


def _whole_numbers(cells: Array, path: Path) -> Array:
    """Return labels that were stored as floats, perhaps through a scale. NaN is unlabelled."""
    cells = np.where(np.abs(cells) < 2**31, cells, VOID)
    if (cells == cells.round()).all():
        return cells
    values = np.unique(cells)
    is_near = np.abs(values - values.round()).max() < ROUNDING
    if not is_near or len(np.unique(values.round())) < len(values):
        shown = ", ".join(f"{value:.4g}" for value in values[:4])
        raise CoarsefineError(
            f"The mask {path} holds fractions, such as {shown}. Save it as class numbers."
        )
    return cells.round()


def _read(path: Path, colours: bool) -> Array:
    if formats.is_array(path):
        return np.squeeze(npy.load(path))[None]
    if pictures.is_ordinary(path):
        return images.read_labels(path, colours)
    return formats.read(path, "none")


def _is_in_colour(path: Path) -> bool:
    if formats.suffix(path) not in pictures.SUFFIXES:
        return False
    header = formats.header(path, "none")
    if (header.channels, header.dtype) != (3, "uint8"):
        return False
    cells = _read(path, colours=False)
    return bool((cells != cells[:1]).any())


def _with_other_palette(files: Sequence[Path]) -> Path | None:
    """Return the first file whose indices stand for other colours than an earlier one's."""
    colours: dict[int, tuple[int, ...]] = {}
    for file in files:
        if pictures.is_ordinary(file):
            for index, colour in images.used_palette(file):
                if colours.setdefault(index, colour) != colour:
                    return file
    return None


def _rgb_codes(path: Path, coloured: Path | None) -> Array:
    """Return each cell's colour as 0xrrggbb. `coloured` is a mask known to be in colour."""
    cells = _read(path, colours=True).astype(np.int32)
    if len(cells) == 1 and coloured is not None and ((cells > 0) & (cells < 255)).any():
        raise CoarsefineError(
            f"The mask {coloured} is in colour, but {path} holds class numbers. Save all alike."
        )
    red, green, blue = cells.repeat(3, 0) if len(cells) == 1 else cells[:3]
    return red << 16 | green << 8 | blue
