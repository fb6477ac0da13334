"""For restoration: a folder of clean files, or two of pairs, cut into patches of one size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.allocator import Allocator
from coarsefine.data.patch_size import for_each_axis
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.grids.windows import Region, tiles
from coarsefine.io.arrays import hdf5_files, numpy_files
from coarsefine.io.arrays.naming import RESTORATION_KEYS, by_split
from coarsefine.io.catalogue import Catalogue, Part
from coarsefine.io.decoding import decode_all
from coarsefine.io.description import Description
from coarsefine.io.folders.orientation import oriented_like_partners
from coarsefine.io.folders.paired_folders import Pairs
from coarsefine.io.folders.restoration_files import clean_or_paired, refuse_as_classes
from coarsefine.io.folders.sample_files import Format, check_values
from coarsefine.io.folders.spacings import warn_of_mixed_spacings
from coarsefine.io.keys import key_of
from coarsefine.io.paths import warn_of_unread

DEFAULT_EDGE = 128
MIN_EDGE = 16
MAX_UNCUT_EDGE = 256
"""Files that are all of one size, and no larger than this, are not cut."""
SIGNAL_FACTOR = 32
"""Signals get patches that much longer."""


def find(
    root: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not root.is_dir():
        return None
    if options.restoration is None:
        if options.task is None and like is None:
            refuse_as_classes(root)
        return None
    if hdf5_files.holds(root) or by_split(
        numpy_files.named_arrays(root), options.input_key, RESTORATION_KEYS
    ):
        return None
    if not (splits := clean_or_paired(root, options)):
        return None
    all_pairs = [pair for pairs in splits.values() for pair in pairs]
    warn_of_unread(root, (file for pair in all_pairs for file in pair))
    paired = all_pairs[0][0] != all_pairs[0][1]
    inputs = [file for file, _ in all_pairs]
    input_format = Format.common_to(inputs, options, like, store)
    if paired:
        input_format = oriented_like_partners(input_format, all_pairs, options, store)
        options = replace(options, exif=input_format.exif)
    if like is None:
        input_format.refuse_missing_cells()
    warn_of_mixed_spacings(input_format)
    targets = [file for _, file in all_pairs]
    target_format = input_format
    if paired:
        if like is not None and like.corruption is not None:
            dtype = like.corruption.dtype if like.image_dtype else None
            like = replace(like, input_shape=like.target_shape, image_dtype=dtype, rate=None)
        target_format = Format.common_to(targets, options, like, store)
    grids = {file: target_format.grids[file] for file in targets}
    scale = _scale(all_pairs, input_format, grids, options) if paired else 1
    patch = tuple(
        max(scale, edge - edge % scale) for edge in _patch_size(grids, options.patch_edges, like)
    )

    def part(pairs: Pairs) -> Part:
        def load(rows: Array) -> tuple[Array, Array]:
            given, clean = ([pairs[row][side] for row in rows] for side in (0, 1))
            regions = [tiles(grids[file], patch, scale) for file in clean]

            def stacked(files: list[Path], form: Format, ratio: int) -> Array:
                key = key_of(files, "patches", (form.settings, patch, scale, ratio))
                size = sum(map(len, regions)) * math.prod(patch) * form.cell_bytes
                make = partial(_stacked, files, form, regions, [edge // ratio for edge in patch])
                return store.cached_arrays(key, size, make)[0]

            targets = stacked(clean, target_format, 1)
            return stacked(given, input_format, scale) if paired else targets, targets

        return Part(len(pairs), load, files=[file for file, _ in pairs])

    files = "pairs of files" if paired else "clean files"
    layout = f"{len(all_pairs):,} {files}, in patches of {format_shape(patch)}"
    parts = {split: part(pairs) for split, pairs in splits.items()}
    return Catalogue(
        layout,
        parts,
        channel_axis=input_format.channel_axis,
        rate=input_format.rate,
        patch=list(patch),
        choices=input_format.choices | {"alpha": input_format.alpha or target_format.alpha},
    )


def _scale(pairs: Pairs, file_format: Format, grids: dict[Path, Grid], options: ReadOptions) -> int:
    """Return how many times finer than its input every target is."""
    enlarges = options.task == "super-resolve"
    scale = 1
    for number, (file, target) in enumerate(pairs):
        grid, target_grid = file_format.grids[file], grids[target]
        if enlarges and number == 0:
            scale = max(1, round(target_grid[0] / grid[0]))
        if tuple(edge * scale for edge in grid) != target_grid:
            rule = (
                f"All targets must be one whole multiple of their inputs' size, here {scale}."
                if enlarges
                else "Give both one size, or use --task super-resolve."
            )
            raise CoarsefineError(
                f"{file} is {format_shape(grid)}, but {target} is {format_shape(target_grid)}. "
                f"{rule}"
            )
    return scale


def _patch_size(
    grids: dict[Path, Grid], asked: Sequence[int] | None, like: Description | None
) -> Grid:
    """Return the size of the patches, which fit into the smallest file."""
    sizes = np.array(list(grids.values()))
    dims = sizes.shape[1]
    least = sizes.min(0)
    factor = SIGNAL_FACTOR if dims == 1 else 1
    asked = asked and for_each_axis(asked, dims)
    if like is not None:
        return tuple(np.minimum(like.target_shape[1:], least).tolist())
    if asked is None and (sizes == least).all() and least.max() <= MAX_UNCUT_EDGE * factor:
        return tuple(least.tolist())
    usual = np.minimum(DEFAULT_EDGE * factor, np.median(sizes, 0).astype(int))
    wanted = usual if asked is None else np.array(asked)
    file = list(grids)[(sizes / wanted).min(1).argmin()]
    if (least < (np.minimum(MIN_EDGE, usual) if asked is None else wanted)).any():
        raise CoarsefineError(
            f"{file} is {format_shape(grids[file])}, smaller than a patch of "
            f"{format_shape(wanted)}. Remove it, or lower --patch."
        )
    if (least < wanted / 2).any():
        warn(
            f"{file} is only {format_shape(grids[file])}, so all patches are small. Consider "
            "removing it."
        )
    return tuple(np.minimum(wanted, least).tolist())


def _stacked(
    files: list[Path],
    file_format: Format,
    regions: list[list[Region]],
    size: Sequence[int],
    allocator: Allocator,
) -> list[Array]:
    """Return the `regions` of each file, which have `size` cells there."""
    shape = (sum(map(len, regions)), file_format.channels, *size)
    stack = allocator.allocate(shape, file_format.dtype, channels_last=True)
    rows = iter(stack)
    decoded = decode_all(file_format.decode, files, file_format.largest_bytes)
    for file, cells, of_file in zip(files, decoded, regions, strict=True):
        for region, row in zip(of_file, rows, strict=False):
            row[...] = region.crop(cells)
            check_values(row, file)
    return [stack]
