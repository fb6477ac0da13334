"""From files to samples. To share one grid, images are scaled, and all else is padded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.allocator import Allocator
from coarsefine.data.patch_size import WHOLE_CELLS
from coarsefine.data.regions import LazySample, Sample
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.io.catalogue import Catalogue, Part
from coarsefine.io.decoding import all_or_none, decode_all, packed, unpacked
from coarsefine.io.description import Description
from coarsefine.io.folders.common_grid import enclosing_grid, fitting_note, median_grid
from coarsefine.io.folders.intensities import choose_scaling
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.spacings import (
    Spacing,
    chosen_spacing,
    resampled_grids,
    warn_of_mixed_spacings,
)
from coarsefine.io.keys import key_of
from coarsefine.io.missing import finite_or_none, nodata_of
from coarsefine.io.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Stacking(Preprocessing):
    """How a set of files becomes samples: their format and spacing, and their preprocessing."""

    form: Format
    spacing: Spacing | None
    resampled: dict[Path, Grid]
    """The grid at `spacing` of each file that has other cells."""
    patches: bool
    """Whether the files stay apart as cases, from which patches are cut."""

    @classmethod
    def common_to(
        cls,
        form: Format,
        options: ReadOptions,
        like: Description | None,
        store: Store | None = None,
        has_masks: bool = False,
    ) -> "Stacking":
        """Return the stacking that suits the files, or the trained model that `like` describes."""
        if not (like and like.corruption):
            form = form.with_missing_cells(nodata_of(options, like))
        dims = len(next(iter(form.grids.values())))
        grid = None
        if (size := options.size) is not None:
            if len(size) not in (1, dims):
                raise CoarsefineError(f"size must be one edge or {dims}; got {len(size)}.")
            grid = tuple(size) * (dims // len(size))
        spacing = _spacing(form, options, like)
        resampled = resampled_grids(form, spacing)
        grids = form.grids | resampled
        patches = like.patches if like else has_masks and _wants_patches(grids, options)
        if patches and size is not None and form.kind != "image":
            raise CoarsefineError(
                "With --patch, volumes and recordings keep their own sizes. Leave --size out."
            )
        # Images whose cells have a known size keep it, as volumes do.
        resizes = form.kind == "image" and (patches or spacing is None or size is not None)
        keeps_aspect = _keeps_aspect(form, options, has_masks)
        if like is not None:
            resizes = form.kind == "image" and not (like.pads and like.image_dtype)
            keeps_aspect = like.keeps_aspect
        if like is not None and not like.task.spatial:
            grid = tuple(like.input_shape[1:])
        elif not resizes and not patches and like is not None:
            grid = tuple(np.max([*grids.values(), like.input_shape[1:]], 0).tolist())
        elif not resizes and not patches and grid is None:
            grid = enclosing_grid(grids.values())
        elif resizes and grid is None and like is None and not has_masks:
            grid = median_grid(grids.values()) if len(set(grids.values())) > 1 else None
        elif grid is None and has_masks and not patches and len(set(grids.values())) > 1:
            raise CoarsefineError(
                "The images differ in size, and the run was trained on whole images of one size. "
                "Score those of each size by themselves, or train with --patch."
            )
        if keeps_aspect is None:
            is_too_large = grid is not None and np.greater([*grids.values()], grid).any()
            keeps_aspect = size is None and grid is not None and (resizes or bool(is_too_large))
        own_scale, in_units = like.own_scale if like else options.own_scale, options.unit_channels
        if own_scale is None:
            own_scale, in_units = choose_scaling(form, in_units, store or Store())
        stacking = cls(
            grid=grid,
            resizes=resizes,
            keeps_aspect=keeps_aspect,
            own_scale=own_scale,
            unit_channels=in_units or (),
            form=form,
            spacing=spacing,
            resampled=resampled,
            patches=patches,
        )
        stacking._warn_of_cropping()
        return stacking

    @property
    def pads(self) -> bool:
        if self.resizes or self.grid is None:
            return False
        return set((self.form.grids | self.resampled).values()) != {self.grid}

    @property
    def settings(self) -> tuple[object, ...]:
        """All that decides a sample, beside its file."""
        fitting = self.grid, self.resizes, self.keeps_aspect, self.spacing
        return self.form.settings, fitting, self.own_scale, [*self.unit_channels]

    def grid_of(self, path: Path) -> Grid:
        """Return the size of a file's sample."""
        return self.grid or self.resampled.get(path) or self.form.grids[path]

    def fitted(self, cells: Array, path: Path) -> Array:
        """Return a file's cells at the common spacing and on the common grid, and scaled."""
        return self.apply(cells, self.resampled.get(path))

    def lazy_sample(self, path: Path) -> LazySample | None:
        """Return a file as a sample that is read region by region, if it is used as it is."""
        if self.changes_samples or path in self.resampled:
            return None
        return self.form.lazy_sample(path)

    def decoded(self, files: Sequence[Path]) -> Iterator[Array]:
        """Yield each file's sample, decoding several at once."""
        form = self.form
        if 2 * len(form.decoded) > len(form.grids) and not (
            self.changes_samples or self.resampled or form.nodata is not None
        ):
            ready = map(form.decoded.get, files)
            return (
                known.cells if known and len(known.cells) == form.channels else form.checked(file)
                for file, known in zip(files, ready, strict=True)
            )
        return decode_all(
            lambda path: self.fitted(self.form.checked(path), path), files, self.form.largest_bytes
        )

    def stack(self, files: Sequence[Path], store: Store) -> Array:
        """Return the samples as one array, which is cached for later runs."""
        first = next(iter(self.form.grids))

        def make(allocator: Allocator) -> list[Array]:
            example = self.fitted(self.form.decode(first), first)
            shape, dtype = example.shape, example.dtype.newbyteorder("=")
            stacked = allocator.allocate((len(files), *shape), dtype, channels_last=len(shape) > 2)
            for row, cells in enumerate(self.decoded(files)):
                stacked = allocator.widened(stacked, row, cells.dtype)
                stacked[row] = cells
            return [stacked]

        key = key_of(self.form.files_of(files), "samples", (self.settings, first))
        return store.cached_arrays(key, self._bytes_of(files), make)[0]

    def each_sample(self, files: Sequence[Path], store: Store) -> Sequence[Sample]:
        """Return the samples one by one: still in their files, or else decoded and cached."""
        if lazy := all_or_none(map(self.lazy_sample, files)):
            return lazy
        values = self.form.channels * sum(math.prod(self.grid_of(file)) for file in files)
        key = key_of(self.form.files_of(files), "cases", self.settings)

        def make(allocator: Allocator) -> list[Array]:
            dtype = "float32" if self.own_scale else self.form.dtype
            return packed(allocator, self.decoded(files), values, dtype)

        return unpacked(*store.cached_arrays(key, self._bytes_of(files), make))

    def part(self, files: Sequence[Path], targets: Array, store: Store, classes: bool) -> Part:
        """Return a split whose files each have a class or a vector."""

        def load(rows: Array) -> tuple[Array, Array]:
            return self.stack([files[row] for row in rows], store), targets[rows]

        part = Part(len(files), load, files=files, decoded=self.form.decoded)
        if classes:
            return replace(part, labels=targets, has_classes=True)
        return replace(part, vectors=targets)

    def described(self, catalogue: Catalogue) -> Catalogue:
        """Return `catalogue` with the facts of how its files are read."""
        form, fitting, notes = self.form, None, [*catalogue.notes]
        if not self.patches and (self.grid is not None or self.resizes):
            names = ("letterbox", "shrink") if self.keeps_aspect else ("resize", "pad")
            fitting = names[0] if self.resizes else names[1]
        if fitting and self.grid:
            grids = (form.grids | self.resampled).values()
            notes += filter(None, [fitting_note(grids, self.grid, fitting)])
        choices = {"unit_channels": [*self.unit_channels], "resample": self.spacing is not None}
        tag, *other_tags = {form.tags.get(file) for file in form.grids}
        has_one_tag = form.nodata is not None and not other_tags
        return replace(
            catalogue,
            channel_axis=form.channel_axis,
            image_dtype=form.stored_dtype,
            rate=form.rate,
            own_scale=self.own_scale,
            patches=self.patches,
            spacing=list(self.spacing) if self.spacing else None,
            fitting=fitting,
            padded=self.pads,
            missing=form.nodata is not None,
            nodata=finite_or_none(tag) if has_one_tag else None,
            choices=catalogue.choices | form.choices | choices,
            notes=notes,
        )

    def _bytes_of(self, files: Sequence[Path]) -> int:
        cell = 4 * self.form.channels if self.own_scale else self.form.cell_bytes
        if self.grid is not None or not self.patches:
            return cell * len(files) * math.prod(self.grid_of(files[0]))
        return cell * sum(math.prod(self.grid_of(file)) for file in files)

    def _warn_of_cropping(self) -> None:
        if self.resizes or self.keeps_aspect or (grid := self.grid) is None:
            return
        grids = self.form.grids | self.resampled
        if larger := [f for f, size in grids.items() if np.greater(size, grid).any()]:
            warn(f"{len(larger):,} files are cropped to {format_shape(grid)}, such as {larger[0]}.")


def _wants_patches(grids: dict[Path, Grid], options: ReadOptions) -> bool:
    if options.patch is not None or options.size is not None:
        return options.patch is not None
    shapes = set(grids.values())
    return len(shapes) > 1 or math.prod(shapes.pop()) > WHOLE_CELLS


def _spacing(form: Format, options: ReadOptions, like: Description | None) -> Spacing | None:
    if like is not None:
        return tuple(like.spacing) if like.spacing else None
    if options.size is not None and options.spacing is None and form.spacings:
        # The size counts each file's own cells.
        warn_of_mixed_spacings(form, " --spacing would do that.")
        return next(iter(found)) if len(found := set(form.spacings.values())) == 1 else None
    if options.resample is False and options.spacing is None:
        return None
    return chosen_spacing(form, options.spacing)


def _keeps_aspect(form: Format, options: ReadOptions, has_masks: bool) -> bool | None:
    """Return the option `keep_aspect`, which is off where it cannot apply."""
    if not (has_masks or form.kind == "recording"):
        return options.keep_aspect
    if options.keep_aspect:
        raise CoarsefineError(
            "--keep-aspect is for images and volumes that each have a class or a vector. Leave it "
            "out. Samples with masks keep their own size if --size is left out too."
        )
    return False
