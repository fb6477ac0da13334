"""Reads samples that have a mask each. `mask_layouts` finds their files."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.allocator import Allocator
from coarsefine.data.columns import SampleList
from coarsefine.data.disk_cache import Make
from coarsefine.data.regions import Sample, decimated, excerpts
from coarsefine.data.rows import Array, as_tensor, spaced_rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.io import formats
from coarsefine.io.catalogue import PADDING, Catalogue, Part, Split
from coarsefine.io.decoding import all_or_none, decode_all, packed, unpacked
from coarsefine.io.description import Description
from coarsefine.io.folders import case_channels, decathlon
from coarsefine.io.folders.case_folders import case_of_each
from coarsefine.io.folders.mask_layouts import case_folder, find_masks
from coarsefine.io.folders.masks import MaskCoding
from coarsefine.io.folders.orientation import oriented_like_partners
from coarsefine.io.folders.paired_folders import Pairs
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.stacking import Stacking
from coarsefine.io.formats import pictures
from coarsefine.io.keys import key_of
from coarsefine.io.paths import warn_of_unread
from coarsefine.io.preprocessing import pad_or_crop
from coarsefine.tasks.label_values import VOID

LOOKED_AT_MASKS, LOOKED_AT_CELLS = 256, 2**25
"""Of masks that stay in their files, how much is searched for their highest labels."""


def find(
    root: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not (found := find_masks(root, options, like.task.name if like else options.task, store)):
        return None
    splits, channel_files = found.splits, found.channel_files
    all_pairs = [pair for pairs in splits.values() for pair in pairs]
    images, masks = ([pair[side] for pair in all_pairs] for side in (0, 1))
    if formats.is_folder(root):
        channels = [file for files in channel_files.values() for file in files]
        warn_of_unread(root, [*images, *masks, *channels, *found.unused])

    labels = decathlon.read_labels(root) if options.dataset_json else decathlon.Labels()
    if options.own_scale is None:
        options = options.filled_in({"unit_channels": decathlon.unit_channels(root)})
    form = Format.common_to(images, options, like, store, channel_files)
    form = oriented_like_partners(form, all_pairs, options, store)
    stacking = Stacking.common_to(form, options, like, store, has_masks=True)
    coding = MaskCoding.common_to(masks, like, store)
    reader = _Reader(stacking, coding, store, options.ignore_index is None and like is None)

    def part(pairs: Pairs) -> Part:
        return Part(
            len(pairs),
            lambda rows: reader.split([pairs[row] for row in rows]),
            files=[image for image, _ in pairs],
            decoded=form.decoded,
            cases=case_of_each([case_folder(image) for image, _ in pairs]),
        )

    catalogue = Catalogue(
        "images and masks",
        {split: part(pairs) for split, pairs in splits.items()},
        "segment",
        coding.colours or labels.names,
        ignore_index=_tagged_label(masks[0])
        if labels.ignore_index is None
        else labels.ignore_index,
        channel_files=bool(channel_files) and not found.channel_names,
        choices={"masks_beside": found.are_beside},
    )
    return stacking.described(case_channels.recorded(catalogue, found.channel_names))


def _tagged_label(mask: Path) -> int | None:
    """Return a mask's no-data value. Tools set 0 and 255 by default, so those tell nothing."""
    is_tiff = formats.suffix(mask) in pictures.TIFFS
    tag = float(formats.header(mask, "none").nodata or 0) if is_tiff else 0.0
    return int(tag) if tag.is_integer() and abs(tag) < 2**31 and tag not in (0, VOID) else None


@dataclass(frozen=True)
class _Reader:
    stacking: Stacking
    coding: MaskCoding
    store: Store
    refuses_two_foregrounds: bool
    _mask_by_max: dict[int, Path] = field(default_factory=dict)
    """An example of each `_max_label` in the splits that have been read."""

    def split(self, pairs: Pairs) -> Split:
        images = [image for image, _ in pairs]
        if not self.stacking.patches:
            return self.stacking.stack(images, self.store), self._stacked_masks(pairs)
        inputs, masks = self.stacking.each_sample(images, self.store), self._each_mask(pairs)
        labels = [decimated(mask, x.shape[1:]) for x, mask in zip(inputs, masks, strict=True)]
        names = [str(image) for image in images]
        return SampleList(inputs, names), SampleList(labels, names, masks)

    def _stacked_masks(self, pairs: Pairs) -> Array:
        stacking = self.stacking

        def make(allocator: Allocator) -> list[Array]:
            masks, highest = None, list[int]()
            for row, cells in enumerate(self._decoded(pairs, highest)):
                cells = _fitted(cells, stacking.resampled.get(pairs[row][0], cells.shape), True)
                cells = _fitted(cells, stacking.grid or cells.shape, stacking.resizes)
                if masks is None:
                    masks = allocator.allocate((len(pairs), *cells.shape), np.uint8)
                masks = allocator.widened(masks, row, cells.dtype)
                masks[row] = cells
            assert masks is not None
            return [masks, np.array(highest)]

        size = len(pairs) * math.prod(stacking.grid_of(pairs[0][0]))
        return self._cached(pairs, "masks", size, make)[0]

    def _each_mask(self, pairs: Pairs) -> Sequence[Sample]:
        """Return each mask on its own grid: still in its file, or else decoded and cached."""
        grids = self.stacking.form.grids
        if lazy := all_or_none(self.coding.lazy_sample(mask) for _, mask in pairs):
            for (image, path), mask in zip(pairs, lazy, strict=True):
                self._check(image, path, mask.shape)
            rows = spaced_rows(len(pairs), LOOKED_AT_MASKS).tolist()
            blocks = excerpts([lazy[row] for row in rows], lazy[0].ndim, LOOKED_AT_CELLS)
            self._check_foregrounds((pairs[rows[n]][1], _max_label(block)) for n, block in blocks)
            return lazy
        cells = sum(math.prod(grids[image]) for image, _ in pairs)

        def make(allocator: Allocator) -> list[Array]:
            highest: list[int] = []
            masks = packed(allocator, self._decoded(pairs, highest), cells, np.uint8)
            return [*masks, np.array(highest)]

        return unpacked(*self._cached(pairs, "masks of cases", cells, make))

    def _cached(self, pairs: Pairs, what: str, size: int, make: Make) -> list[Array]:
        """Return the arrays from `make` but for its last, which has each mask's `_max_label`."""
        files = [file for pair in pairs for file in pair]
        key = key_of(files, what, (self.stacking.settings, self.coding))
        *arrays, highest = self.store.cached_arrays(key, size, make)
        self._check_foregrounds(zip((mask for _, mask in pairs), highest.tolist(), strict=True))
        return arrays

    def _check_foregrounds(self, highest: Iterable[tuple[Path, int]]) -> None:
        for path, label in highest:
            self._mask_by_max.setdefault(label, path)
        mask_of = self._mask_by_max
        # In a mix of 0/1 and 0/255 masks, 255 would pass for unlabelled.
        is_mixed = {1, VOID} <= mask_of.keys() <= {0, 1, VOID}
        if is_mixed and self.refuses_two_foregrounds:
            raise CoarsefineError(
                f"{mask_of[1]} holds 0 and 1, and {mask_of[VOID]} holds 0 and 255. Save all masks "
                "alike, or add --ignore-index 255 if that means unlabelled."
            )

    def _decoded(self, pairs: Pairs, highest: list[int]) -> Iterator[Array]:
        """Yield each mask, and add its `_max_label` to `highest`."""

        def decode(pair: tuple[Path, Path]) -> Array:
            cells = self.stacking.form.oriented(self.coding.decode(pair[1]), pair[1])
            self._check(*pair, cells.shape)
            return cells

        for cells in decode_all(decode, pairs, self.stacking.form.largest_bytes):
            highest.append(_max_label(cells))
            yield cells

    def _check(self, image: Path, mask: Path, grid: Grid) -> None:
        """Refuse a mask on `grid` that does not line up with its image."""
        if grid != (size := self.stacking.form.grids[image]):
            raise CoarsefineError(
                f"The mask {mask} is {format_shape(grid)}, but its image {image} is "
                f"{format_shape(size)}. Give each mask the size of its image."
            )
        formats.check_aligned(image, mask, "mask")


def _max_label(mask: Array) -> int:
    """Return a mask's highest value, or -1 if that is 255 and there are classes below it."""
    highest = int(mask.max())
    return -1 if highest == VOID and ((mask > 0) & (mask < VOID)).any() else highest


def _fitted(cells: Array, grid: Grid, resizes: bool) -> Array:
    """Return a mask on `grid`, resized or padded as its image is."""
    if resizes or cells.shape == grid:
        return resample(as_tensor(cells), grid, "decimate").numpy()
    return pad_or_crop(cells.astype(np.promote_types(cells.dtype, np.int16)), grid, PADDING)
