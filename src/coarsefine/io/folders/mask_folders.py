"""Samples with a mask each: [SPLIT/]images/ and masks/, or images/SPLIT/ and masks/SPLIT/."""

from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, as_tensor
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.io import formats
from coarsefine.io.catalogue import PADDING, Catalogue, Part
from coarsefine.io.description import Description
from coarsefine.io.folders.masks import MaskCoding
from coarsefine.io.folders.paired_folders import Pairs, find_folder_pairs, pair_files
from coarsefine.io.folders.stacking import Stacking, pad_or_crop
from coarsefine.io.formats import nifti
from coarsefine.io.paths import digest_files, subfolders, warn_of_unread
from coarsefine.tasks.task import VOID

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr", "volumes")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "labelstr", "segmentations")


def find(
    root: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    folders = find_folder_pairs(root, IMAGE_FOLDERS, MASK_FOLDERS) if root.is_dir() else None
    if not folders:
        return None
    splits = {split: pair_files(*pair) for split, pair in folders.items()}
    all_pairs = [pair for pairs in splits.values() for pair in pairs]
    warn_of_unread(root, (file for pair in all_pairs for file in pair))
    stacking = Stacking.common_to([image for image, _ in all_pairs], options, like)
    coding = MaskCoding.common_to([mask for _, mask in all_pairs], like)
    mask_by_max: dict[int | None, Path] = {}  # An example of each `_max_label` seen so far.

    def part(pairs: Pairs) -> Part:
        def decode(chosen: Pairs) -> tuple[Array, Array]:
            images, sizes = stacking.stack([image for image, _ in chosen], store)
            masks = store.allocate((len(chosen), *images.shape[2:]), np.uint8)
            for row, (pair, size) in enumerate(zip(chosen, sizes, strict=True)):
                cells = _fitted(_read_mask(*pair, size, coding), images.shape[2:], stacking.resizes)
                masks = store.widened(masks, row, cells.dtype)
                masks[row] = cells
                mask_by_max.setdefault(_max_label(cells), pair[1])
            if options.ignore_index is None and like is None:
                _refuse_two_foregrounds(mask_by_max)
            return images, masks

        def load(rows: Array) -> tuple[Array, Array]:
            images, masks = store.share_arrays(lambda: decode([pairs[row] for row in rows]))
            return images, masks

        return Part(len(pairs), load, lambda: digest_files([image for image, _ in pairs]))

    parts = {split: part(pairs) for split, pairs in splits.items()}
    return stacking.described(Catalogue("images and masks", parts, "segment", coding.colours))


def has_masks(root: Path) -> bool:
    """Return whether there is a folder of masks in `root` or one level below."""
    folders = (sub for folder in (root, *subfolders(root)) for sub in subfolders(folder))
    return any(folder.name.lower() in MASK_FOLDERS for folder in folders)


def _max_label(mask: Array) -> int | None:
    """Return a mask's highest value, or None if that is 255 and there are classes below it."""
    highest = int(mask.max())
    return None if highest == VOID and ((mask > 0) & (mask < VOID)).any() else highest


def _refuse_two_foregrounds(mask_by_max: dict[int | None, Path]) -> None:
    """Refuse a mix of 0/1 and 0/255 masks, in which 255 would pass for unlabelled."""
    if {1, VOID} <= mask_by_max.keys() <= {0, 1, VOID}:
        one, other = mask_by_max[1], mask_by_max[VOID]
        raise CoarsefineError(
            f"{one} holds 0 and 1, and {other} holds 0 and 255. Save all masks alike, or add "
            "--ignore-index 255 if that means unlabelled."
        )


def _read_mask(image: Path, path: Path, size: Grid, coding: MaskCoding) -> Array:
    """Return the labels in `path`, after checking that they line up with their image."""
    if (cells := coding.decode(path)).shape != size:
        raise CoarsefineError(
            f"The mask {path} is {format_shape(cells.shape)}, but its image {image} is "
            f"{format_shape(size)}. Give each mask the size of its image."
        )
    if formats.suffix(image) in formats.VOLUMES or formats.suffix(path) in formats.VOLUMES:
        if formats.FAMILIES[formats.suffix(image)] != formats.FAMILIES[formats.suffix(path)]:
            raise CoarsefineError(
                f"Only one of {image} and {path} is NIfTI, so their axes may differ. Save both so."
            )
        nifti.check_aligned(image, path)
    return cells


def _fitted(cells: Array, grid: Grid, resizes: bool) -> Array:
    """Return a mask on `grid`, resized or padded as its image is."""
    if resizes or cells.shape == grid:
        return resample(as_tensor(cells), grid, "decimate").numpy()
    return pad_or_crop(cells.astype(np.promote_types(cells.dtype, np.int16)), grid, PADDING)
