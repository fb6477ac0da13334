"""For restoration: a folder of clean files, or two of pairs, cut into patches of one size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Grid
from coarsefine.grids.windows import box
from coarsefine.io.arrays import hdf5_files, numpy_files
from coarsefine.io.arrays.naming import RESTORATION_KEYS, by_split
from coarsefine.io.catalogue import Catalogue, Part
from coarsefine.io.description import Description
from coarsefine.io.folders.partners import Pairs
from coarsefine.io.folders.sample_files import Format, check_values
from coarsefine.io.folders.sides import clean_or_paired, refuse_as_classes
from coarsefine.io.paths import digest_files, warn_of_unread

PATCH, LARGEST_WHOLE, SMALLEST = 128, 256, 16
SIGNAL_FACTOR = 32
"""Signals get patches that much longer."""
SLIVER = 0.125
"""A remainder under this share of a patch gets no patch of its own."""


def find(
    root: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not root.is_dir():
        return None
    if options.restoration is None:
        if options.task is None and like is None:
            refuse_as_classes(root)
        return None
    if hdf5_files.holds_hdf5(root) or by_split(
        numpy_files.named_arrays(root), options.input_key, RESTORATION_KEYS
    ):
        return None
    if not (splits := clean_or_paired(root, options)):
        return None
    every = [pair for pairs in splits.values() for pair in pairs]
    warn_of_unread(root, (file for pair in every for file in pair))
    paired = every[0][0] != every[0][1]
    forms = [Format.common_to([file for file, _ in every], options.channel_axis, like)] * 2
    if paired:
        if like is not None and like.corruption is not None:
            depth = like.image_dtype and like.corruption.dtype
            like = replace(like, input_shape=like.target_shape, image_dtype=depth, rate=None)
        forms[1] = Format.common_to([file for _, file in every], options.channel_axis, like)
    grids = {file: forms[1].grid_of(file) for _, file in every}
    scale = _scale(every, forms[0], grids, options) if paired else 1
    patch = tuple(max(scale, edge - edge % scale) for edge in _patch(grids, options.patch, like))

    def part(pairs: Pairs) -> Part:
        def decode(chosen: Pairs) -> list[Array]:
            corners = [_corners(grids[file], patch, scale) for _, file in chosen]
            sides = [(1, 1), (0, scale)] if paired else [(1, 1)]
            return [
                _stacked([pair[side] for pair in chosen], forms[side], corners, patch, ratio, store)
                for side, ratio in sides
            ]

        def load(rows: Array) -> tuple[Array, Array]:
            stacks = store.share_arrays(lambda: decode([pairs[row] for row in rows]))
            return stacks[-1], stacks[0]

        return Part(len(pairs), load, lambda: digest_files([file for file, _ in pairs]))

    files = "pairs of files" if paired else "clean files"
    layout = f"{len(every):,} {files}, in patches of {format_shape(patch)}"
    parts = {split: part(pairs) for split, pairs in splits.items()}
    return Catalogue(layout, parts, channel_axis=forms[0].channel_axis, rate=forms[0].rate)


def _scale(pairs: Pairs, form: Format, grids: dict[Path, Grid], options: ReadOptions) -> int:
    """How many times finer than its input every target is."""
    enlarges, scale = options.task == "super-resolve", 0
    for file, target in pairs:
        ours, theirs = form.grid_of(file), grids[target]
        scale = scale or (max(1, round(theirs[0] / ours[0])) if enlarges else 1)
        if tuple(edge * scale for edge in ours) != theirs:
            rule = (
                f"All targets must be one whole multiple of their inputs' size, here {scale}."
                if enlarges
                else "Give both one size, or use --task super-resolve."
            )
            raise CoarsefineError(
                f"{file} is {format_shape(ours)}, but {target} is {format_shape(theirs)}. {rule}"
            )
    return scale


def _patch(grids: dict[Path, Grid], asked: Sequence[int] | None, like: Description | None) -> Grid:
    sizes = np.array(list(grids.values()))
    dims, least = sizes.shape[1], sizes.min(0)
    factor = SIGNAL_FACTOR if dims == 1 else 1
    if asked is not None and len(asked) not in (1, dims):
        raise CoarsefineError(f"patch must be one edge or {dims}; got {len(asked)}.")
    if like is not None:
        return tuple(np.minimum(like.target_shape[1:], least).tolist())
    if asked is None and (sizes == least).all() and least.max() <= LARGEST_WHOLE * factor:
        return tuple(least.tolist())
    usual = np.minimum(PATCH * factor, np.median(sizes, 0).astype(int))
    wanted = usual if asked is None else np.broadcast_to(asked, dims)
    file = list(grids)[(sizes / wanted).min(1).argmin()]
    if (least < (np.minimum(SMALLEST, usual) if asked is None else wanted)).any():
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


def _corners(grid: Grid, patch: Grid, scale: int) -> list[Grid]:
    """Patches that are spread evenly and overlap as they must, on whole cells of the input."""
    lines = [
        np.linspace(0, (edge - size) // scale, math.ceil(edge / size - SLIVER)).round().astype(int)
        for edge, size in zip(grid, patch, strict=True)
    ]
    return list(product(*((scale * line).tolist() for line in lines)))


def _stacked(
    files: list[Path],
    form: Format,
    corners: list[list[Grid]],
    patch: Grid,
    ratio: int,
    store: Store,
) -> Array:
    """The patches of `files`, whose grid is `ratio` times coarser than that of the corners."""
    size = [edge // ratio for edge in patch]
    shape = (sum(map(len, corners)), form.channels, *size)
    stack = store.allocate(shape, form.dtype, channels_last=True)
    rows = iter(stack)
    for file, own in zip(files, corners, strict=True):
        cells = form.decode(file)
        for corner, row in zip(own, rows, strict=False):
            row[...] = cells[box((at // ratio for at in corner), size)]
            check_values(row, file)
    return stack
