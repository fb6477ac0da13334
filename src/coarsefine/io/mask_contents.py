"""Which value of a label map is the background, and whether its values number objects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from PIL import ImageColor

from coarsefine.data.columns import original_samples
from coarsefine.data.regions import BLOCK_CELLS, spread_blocks
from coarsefine.data.rows import Array, spaced_rows
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.catalogue import Split
from coarsefine.tasks.task import VOID

LOOKED_AT_MASKS, LOOKED_AT_CELLS = 32, 2**25
SURROUNDS = 0.75
"""A class with most of the cells is the background if it has this share of the masks' borders."""
SMALL = 0.25
"""An object's bounding box has less than this share of its mask's cells."""
MANY_SPOTS, WANDERING = 8, 0.15
"""So many spots are objects if each one's place varies by this share of an edge between masks."""
MANY_OBJECTS = 32


def numbers_objects(split: Split, ignored: int | None) -> bool:
    """Return whether the masks seem to give each object a number, rather than each class."""
    sizes, places, per_mask = [], defaultdict(list), []
    for mask in _some_masks(split):
        cells = np.nonzero((mask > 0) & (mask != (VOID if ignored is None else ignored)))
        order = mask[cells].argsort(kind="stable")
        labels, starts = np.unique(mask[cells][order], return_index=True)
        if len(labels):
            points = np.stack(cells, 1)[order] / mask.shape
            low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
            sizes += (high - low).prod(1).tolist()
            per_mask.append(labels)
            for label, centre in zip(labels.tolist(), (low + high) / 2, strict=True):
                places[label].append(centre)
    if not sizes or np.median(sizes) >= SMALL:
        return False
    counts = [len(labels) for labels in per_mask if labels[-1] == len(labels)]
    if len(counts) >= 0.9 * len(per_mask):  # Each mask counts from one, without gaps.
        wandering = np.median([np.std(centres, 0).max() for centres in places.values()])
        return len(set(counts)) > 2 or (min(counts) >= MANY_SPOTS and float(wandering) > WANDERING)
    seldom_recur = np.median([len(centres) for centres in places.values()]) <= 2
    return len(places) >= MANY_OBJECTS or (len(places) >= MANY_OBJECTS / 2 and bool(seldom_recur))


def inferred_background(split: Split, names: Sequence[str], ignored: int) -> int | None:
    """Return the class that Dice is to leave out, or None if no class looks like a background."""
    for number, name in enumerate(names):
        if name.lower() == "background":
            return number
    cells, borders = Counter[int](), Counter[int]()
    for mask in _some_masks(split):
        faces = [mask.take([0, -1], axis).ravel() for axis in range(mask.ndim)]
        for counts, values in (cells, mask), (borders, np.concatenate(faces)):
            labels, found = np.unique(values[values != ignored], return_counts=True)
            counts.update(dict(zip(labels.astype(int).tolist(), found.tolist(), strict=True)))
    usual = next((names.index(name) for name in ("#000000", "0", "#ffffff") if name in names), None)
    if usual is None and not names[0].startswith("#"):
        usual = 0
    for commonest, count in cells.most_common(1):
        surrounds = borders[commonest] >= SURROUNDS * borders.total()
        if count > cells.total() / 2 and surrounds and commonest != usual:
            warn(
                f"The class {names[commonest]} surrounds the others, so it is taken for the "
                "background, which Dice leaves out. --background names another."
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
        return names.index("#" + bytes(ImageColor.getrgb(text)[:3]).hex())
    if text.isdigit() and int(text) < len(names) and not names[0].isdigit():
        return int(text)
    raise CoarsefineError(
        f"--background is {given}, but the masks' classes are {', '.join(names[:20])}. Give one of "
        "those, or none."
    )


def _some_masks(split: Split) -> Iterator[Array]:
    """Yield a few masks without their axes of length one. Of a very large one, yield a block."""
    masks = original_samples(split[1])
    cells = 0
    for row in spaced_rows(len(masks), LOOKED_AT_MASKS).tolist():
        grid = masks[row].shape
        mask = np.atleast_1d(np.squeeze(masks[row][spread_blocks(grid, BLOCK_CELLS)[0]]))
        yield mask
        if (cells := cells + math.prod(mask.shape)) > LOOKED_AT_CELLS:
            return
