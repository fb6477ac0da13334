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

MOST_PADDING = 8
"""The common grid may have this many times the cells of the median file."""
SCALED_FILES, OTHER_SCALE = 32, 5


def framed(cells: Array, grid: Grid, fill: float = 0) -> Array:
    """Padded or cropped: a signal at its end, and anything else around its middle.

    Framing the result to the size of `cells` undoes the padding.
    """
    own = cells.shape[-len(grid) :]
    if own == grid:
        return cells
    result = np.full((*cells.shape[: -len(grid)], *grid), fill, cells.dtype)

    def part(edges: Grid, others: Grid) -> tuple[slice, ...]:
        margins = [max(0, a - b) // 2 * (len(grid) > 1) for a, b in zip(edges, others, strict=True)]
        return tuple(
            slice(m, m + min(a, b)) for m, a, b in zip(margins, edges, others, strict=True)
        )

    lead = (slice(None),) * (cells.ndim - len(grid))
    result[lead + part(grid, own)] = cells[lead + part(own, grid)]
    return result


@dataclass(frozen=True)
class Stacking:
    form: Format
    grid: Grid | None
    """None leaves each file at its own size."""
    own_scale: bool
    """Whether each file is standardised by itself."""

    @classmethod
    def common_to(
        cls, files: Sequence[Path], options: ReadOptions, like: Description | None
    ) -> "Stacking":
        form = Format.common_to(files, options.channel_axis, like)
        dims, grid = len(form.grids[files[0]]), None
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
        if self.own_scale:
            axes, cells = tuple(range(1, cells.ndim)), cells.astype(np.float32)
            spread = cells.std(axes, keepdims=True)
            cells = (cells - cells.mean(axes, keepdims=True)) / np.where(spread > 0, spread, 1)
        if self.grid is None or not self.resizes:
            return cells if self.grid is None else framed(cells, self.grid)
        values: Array = resample(as_tensor(cells)[None], self.grid)[0].numpy()
        rounded = values.dtype.kind != cells.dtype.kind
        return values.round().astype(cells.dtype) if rounded else values

    def stack(self, files: Sequence[Path], store: Store) -> tuple[Array, list[Grid]]:
        """The samples, and the size that each had in its file."""
        first = next(iter(self.form.grids))
        like = self.fitted(self.form.decode(first))
        shape, dtype = like.shape, like.dtype.newbyteorder("=")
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
        """A split whose files each have a class or a vector."""

        def load(rows: Array) -> tuple[Array, Array]:
            chosen = [files[row] for row in rows]
            [inputs] = store.share_arrays(lambda: self.stack(chosen, store)[:1])
            return inputs, targets[rows]

        labels = targets if classes else None
        return Part(len(files), load, lambda: digest_files(files), labels, named=classes)

    def described(self, catalogue: Catalogue) -> Catalogue:
        catalogue = replace(catalogue, channel_axis=self.form.channel_axis, rate=self.form.rate)
        return replace(catalogue, own_scale=self.own_scale, padded=self.pads)

    def _warn_of_cropping(self) -> None:
        if self.resizes or (grid := self.grid) is None:
            return
        if larger := [f for f, own in self.form.grids.items() if np.greater(own, grid).any()]:
            warn(f"{len(larger):,} files are cropped to {format_shape(grid)}, such as {larger[0]}.")


def _enclosing(grids: dict[Path, Grid], like: Description | None) -> Grid:
    sizes = np.array(list(grids.values()))
    if like is not None:
        return tuple(np.maximum(sizes.max(0), like.input_shape[1:]).tolist())
    grid, usual = tuple(sizes.max(0).tolist()), np.median(sizes, 0).astype(int).tolist()
    if math.prod(grid) > MOST_PADDING * math.prod(usual):
        file = max(grids, key=lambda path: math.prod(grids[path]))
        raise CoarsefineError(
            f"{file} is {format_shape(grids[file])}, and most files are near "
            f"{format_shape(usual)}, so padding all to one size would mostly add zeros. Crop or "
            f"pad with --size {' '.join(map(str, usual))}."
        )
    return grid


def _scales_differ(form: Format, files: Sequence[Path]) -> bool:
    """MRI has no unit, so one scanner's values can be a thousand times another's."""
    some = [files[row] for row in spaced_rows(len(files), SCALED_FILES)]
    spreads = {file: spread for file in some if (spread := float(form.decode(file).std()))}
    if not spreads or max(spreads.values()) < OTHER_SCALE * min(spreads.values()):
        return False
    low, high = (pick(spreads, key=spreads.__getitem__) for pick in (min, max))
    warn(
        f"The values of {high} spread {spreads[high] / spreads[low]:,.0f} times as far as those of "
        f"{low}, so each file is standardised by itself. --no-own-scale turns that off."
    )
    return True
