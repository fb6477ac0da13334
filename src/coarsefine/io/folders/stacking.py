"""Files of differing sizes, brought to one grid. Images are resized, and all else is padded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, as_tensor, spaced_rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.io.catalogue import Catalogue, Part
from coarsefine.io.description import Description
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.paths import digest_files

MAX_PADDING = 8
"""The common grid may have this many times the cells of the median file."""
SCALE_CHECK_FILES = 32
MAX_SCALE_RATIO = 5


def pad_or_crop(cells: Array, grid: Grid, fill: float = 0) -> Array:
    """Pad or crop `cells` to `grid`: a signal at its end, and anything else around its middle.

    Framing the result to the size of `cells` undoes the padding.
    """
    size = cells.shape[-len(grid) :]
    if size == grid:
        return cells
    result = np.full((*cells.shape[: -len(grid)], *grid), fill, cells.dtype)
    overlap = np.minimum(size, grid).tolist()

    def window(edges: Grid) -> tuple[slice, ...]:
        if len(edges) == 1:
            return (slice(overlap[0]),)
        starts = [(edge - length) // 2 for edge, length in zip(edges, overlap, strict=True)]
        return tuple(slice(at, at + length) for at, length in zip(starts, overlap, strict=True))

    channels = (slice(None),) * (cells.ndim - len(grid))
    result[channels + window(grid)] = cells[channels + window(size)]
    return result


@dataclass(frozen=True)
class Stacking:
    """How a set of files becomes one array: their format, common grid and scaling."""

    form: Format
    grid: Grid | None
    """None leaves each file at its own size."""
    own_scale: bool
    """Whether each file is standardised by itself."""

    @classmethod
    def common_to(
        cls, files: Sequence[Path], options: ReadOptions, like: Description | None
    ) -> "Stacking":
        """Return the stacking that suits `files`, or the trained model that `like` describes."""
        form = Format.common_to(files, options.channel_axis, like)
        dims = len(form.grids[files[0]])
        grid = None
        if (size := options.size) is not None:
            if len(size) not in (1, dims):
                raise CoarsefineError(f"size must be one edge or {dims}; got {len(size)}.")
            grid = tuple(size) * (dims // len(size))
        if like is not None and not like.task.spatial:
            grid = tuple(like.input_shape[1:])
        elif form.kind != "image" and (like is not None or grid is None):
            grid = _enclosing(form.grids, like)
        own_scale = like.own_scale if like else options.own_scale
        if own_scale is None:
            own_scale = form.kind == "NIfTI volume" and _scales_differ(form, files)
        stacking = cls(form, grid, own_scale)
        stacking._warn_of_cropping()
        return stacking

    @property
    def resizes(self) -> bool:
        return self.form.kind == "image"

    @property
    def pads(self) -> bool:
        return not self.resizes and set(self.form.grids.values()) != {self.grid}

    def fitted(self, cells: Array) -> Array:
        """Return one sample on the common grid, standardised by itself if `own_scale` is set."""
        if self.own_scale:
            cells = cells.astype(np.float32)
            axes = tuple(range(1, cells.ndim))
            std = cells.std(axes, keepdims=True)
            cells = (cells - cells.mean(axes, keepdims=True)) / np.where(std > 0, std, 1)
        if self.grid is None:
            return cells
        if not self.resizes:
            return pad_or_crop(cells, self.grid)
        values: Array = resample(as_tensor(cells)[None], self.grid)[0].numpy()
        rounded = values.dtype.kind != cells.dtype.kind
        return values.round().astype(cells.dtype) if rounded else values

    def stack(self, files: Sequence[Path], store: Store) -> tuple[Array, list[Grid]]:
        """Return the samples as one array, and the size that each had in its file."""
        first = next(iter(self.form.grids))
        example = self.fitted(self.form.decode(first))
        shape, dtype = example.shape, example.dtype.newbyteorder("=")
        stacked = store.allocate((len(files), *shape), dtype, channels_last=len(shape) > 2)
        sizes = []
        for row, path in enumerate(files):
            cells = self.form.checked(path)
            sizes.append(cells.shape[1:])
            if (cells := self.fitted(cells)).shape != shape:
                raise CoarsefineError(
                    f"{path} is {format_shape(cells.shape[1:])}, but {first} is "
                    f"{format_shape(shape[1:])}. Resize all images as they are read, with --size "
                    f"{shape[1]} {shape[2]}."
                )
            stacked[row] = cells
        return stacked, sizes

    def part(self, files: Sequence[Path], targets: Array, store: Store, classes: bool) -> Part:
        """Return a split whose files each have a class or a vector."""

        def load(rows: Array) -> tuple[Array, Array]:
            chosen = [files[row] for row in rows]
            [inputs] = store.share_arrays(lambda: self.stack(chosen, store)[:1])
            return inputs, targets[rows]

        labels = targets if classes else None
        return Part(len(files), load, lambda: digest_files(files), labels, has_classes=classes)

    def described(self, catalogue: Catalogue) -> Catalogue:
        """Return `catalogue` with the facts of how its files are read."""
        catalogue = replace(catalogue, channel_axis=self.form.channel_axis, rate=self.form.rate)
        return replace(catalogue, own_scale=self.own_scale, padded=self.pads)

    def _warn_of_cropping(self) -> None:
        if self.resizes or (grid := self.grid) is None:
            return
        if larger := [f for f, size in self.form.grids.items() if np.greater(size, grid).any()]:
            warn(f"{len(larger):,} files are cropped to {format_shape(grid)}, such as {larger[0]}.")


def _enclosing(grids: dict[Path, Grid], like: Description | None) -> Grid:
    """Return the smallest grid that holds every file, and a trained model's input."""
    sizes = np.array(list(grids.values()))
    if like is not None:
        return tuple(np.maximum(sizes.max(0), like.input_shape[1:]).tolist())
    grid = tuple(sizes.max(0).tolist())
    usual = np.median(sizes, 0).astype(int).tolist()
    if math.prod(grid) > MAX_PADDING * math.prod(usual):
        file = max(grids, key=lambda path: math.prod(grids[path]))
        raise CoarsefineError(
            f"{file} is {format_shape(grids[file])}, and most files are near "
            f"{format_shape(usual)}, so padding all to one size would mostly add zeros. Crop or "
            f"pad with --size {' '.join(map(str, usual))}."
        )
    return grid


def _scales_differ(form: Format, files: Sequence[Path]) -> bool:
    """Return whether the files' values are on very different scales, and warn if so.

    MRI has no unit, so one scanner's values can be a thousand times another's.
    """
    some = [files[row] for row in spaced_rows(len(files), SCALE_CHECK_FILES)]
    stds = {file: std for file in some if (std := float(form.decode(file).std()))}
    if not stds or max(stds.values()) < MAX_SCALE_RATIO * min(stds.values()):
        return False
    low, high = min(stds, key=stds.__getitem__), max(stds, key=stds.__getitem__)
    warn(
        f"The values of {high} spread {stds[high] / stds[low]:,.0f} times as far as those of "
        f"{low}, so each file is standardised by itself. --no-own-scale turns that off."
    )
    return True
