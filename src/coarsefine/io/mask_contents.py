"""Which value of a label map is the background, and whether its values number objects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from coarsefine.data.columns import original_samples, some_samples
from coarsefine.data.regions import BLOCK_CELLS, spread_blocks
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.errors import CoarsefineError, warn
from coarsefine.grids.windows import Box, box_of
from coarsefine.io.catalogue import Split
from coarsefine.tasks.label_values import VOID

LOOKED_AT_MASKS, LOOKED_AT_CELLS = 32, 2**25
MOSTLY, SURROUNDS = 0.75, 0.75
"""The background has this share of the cells, or half of them and this share of the borders."""
SMALL = 0.25
"""An object's bounding box has less than this share of its mask's cells."""
FEWEST_CELLS = 3
"""Smaller spots are shades along edges."""
WANDERING = 0.1
"""The place of the object with some number varies by more than this share of an edge."""
TELLING = 0.5
"""Labels are classes if they explain this share of the variance in size or in brightness."""
MANY, ALIKE = 4, 0.8
"""So many spots in a mask are objects, however numbered, if their log sizes vary so little."""


class _Spot(NamedTuple):
    """The cells of one label in one mask."""

    mask: int
    label: int
    centre: Array
    box: float
    """The share of the mask that its bounding box covers."""
    log_size: float
    brightness: float


def numbers_objects(split: Split, ignored: int | None) -> bool:
    """Return whether the masks seem to give each object a number, rather than each class.

    Objects are small, and nothing about one tells its number: not its place, size or brightness.
    """
    spots = [*_spots(split, VOID if ignored is None else ignored)]
    if not spots or np.median([spot.box for spot in spots]) >= SMALL:
        return False
    if np.median([spot.log_size for spot in spots]) < math.log(FEWEST_CELLS):
        return False
    by_label, by_mask = defaultdict(list), defaultdict(list)
    for spot in spots:
        by_label[spot.label].append(spot)
        by_mask[spot.mask].append(spot.label)
    if sum(len(labels) > 1 for labels in by_mask.values()) < 2:
        return False
    if not (recurring := [same for same in by_label.values() if len(same) > 1]):
        return len(spots) >= 2 * MANY
    wandering = np.median([np.std([spot.centre for spot in same], 0).max() for same in recurring])
    sizes = [[spot.log_size for spot in same] for same in recurring]
    brightness = [[spot.brightness for spot in same] for same in recurring]
    if wandering < WANDERING or max(map(_explained_share, (sizes, brightness))) > TELLING:
        return False
    # Cropping or filtering may have taken a few numbers out of a count.
    are_counted = np.mean([max(labels) <= 1.25 * len(labels) + 0.75 for labels in by_mask.values()])
    are_many = np.median([*map(len, by_mask.values())]) >= MANY
    return bool(are_counted >= 0.9 or (are_many and np.std(np.concatenate(sizes)) < ALIKE))


def _spots(split: Split, ignored: int) -> Iterator[_Spot]:
    for number, (row, place, mask) in enumerate(_some_masks(split)):
        cells = np.nonzero((mask > 0) & (mask != ignored))
        order = mask[cells].argsort(kind="stable")
        labels, starts, sizes = np.unique(mask[cells][order], return_index=True, return_counts=True)
        if not len(labels):
            continue
        points = np.stack(cells, 1)[order] / mask.shape
        low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
        [inputs] = some_samples(split[0], np.array([row]))
        picture = np.squeeze(np.nan_to_num(inputs[box_of(place[-(inputs.ndim - 1) :])]).mean(0))
        values = picture[cells][order] if picture.shape == mask.shape else np.zeros(len(points))
        means = np.add.reduceat(values, starts) / sizes
        columns = labels.tolist(), (low + high) / 2, (high - low).prod(1), np.log(sizes), means
        yield from (_Spot(number, *fields) for fields in zip(*columns, strict=True))


def _explained_share(groups: list[list[float]]) -> float:
    """Return the share of the values' variance that lies between their groups."""
    total = np.var(np.concatenate(groups), ddof=1)
    within = np.average([np.var(x, ddof=1) for x in groups], weights=[len(x) - 1 for x in groups])
    return float(1 - within / total) if total > 1e-12 else 0.0


def inferred_background(split: Split, names: Sequence[str], ignored: int) -> int | None:
    """Return the class that Dice is to leave out, or None if no class looks like a background."""
    for number, name in enumerate(names):
        if name.lower() == "background":
            return number
    cells, borders = Counter[int](), Counter[int]()
    for _, _, mask in _some_masks(split):
        faces = [mask.take([0, -1], axis).ravel() for axis in range(mask.ndim)]
        for counts, values in (cells, mask), (borders, np.concatenate(faces)):
            labels, found = np.unique(values[values != ignored], return_counts=True)
            counts.update(dict(zip(labels.astype(int).tolist(), found.tolist(), strict=True)))
    usual = next((names.index(name) for name in ("#000000", "0", "#ffffff") if name in names), None)
    if usual is None and not names[0].startswith("#"):
        usual = 0
    for commonest, count in cells.most_common(1):
        surrounds = borders[commonest] >= SURROUNDS * borders.total()
        share = count / cells.total()
        if commonest != usual and (share > MOSTLY or (share > 0.5 and surrounds)):
            warn(
                f"The class {names[commonest]} has {share:.0%} of the cells, so it is taken for "
                "the background, which Dice leaves out. --background names another."
            )
            return commonest
    return usual


def named_background(given: int | str, names: Sequence[str]) -> int | None:
    """Return the class that the option `background` means."""
    if (text := str(given)) in names:
        return names.index(text)
    if text.lower() == "none":
        return None
    with suppress(ValueError):
        colour = ImageColor.getrgb(f"rgb({text})" if "," in text else text)[:3]
        is_grey = len(set(colour)) == 1 and names[0].isdigit()
        return names.index(str(colour[0]) if is_grey else "#" + bytes(colour).hex())
    if text.isdigit() and int(text) < len(names) and not names[0].isdigit():
        return int(text)
    raise CoarsefineError(
        f"--background is {given}, but the masks' classes are {', '.join(names[:20])}. Give one of "
        "those, or none."
    )


def _some_masks(split: Split) -> Iterator[tuple[int, Box, Array]]:
    """Yield a few rows, each with a block and the mask there, without axes of length one.

    The block is all of a mask that is not very large.
    """
    masks, cells = original_samples(split[1]), 0
    for row in spaced_rows(len(masks), LOOKED_AT_MASKS).tolist():
        place = spread_blocks(masks[row].shape, BLOCK_CELLS)[0]
        yield row, place, (mask := np.atleast_1d(np.squeeze(masks[row][place])))
        if (cells := cells + mask.size) > LOOKED_AT_CELLS:
            return
