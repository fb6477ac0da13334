"""Whether images are turned upright, where an image and its partner have different EXIF tags.

Some labelling tools show an image upright and others as it is stored, and none says so in the mask.
"""

from pathlib import Path

from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.grids.level import Grid
from coarsefine.io import formats
from coarsefine.io.decoding import decode_all
from coarsefine.io.folders.paired_folders import Pairs
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.formats import images
from coarsefine.io.keys import key_of


def oriented_like_partners(
    form: Format, pairs: Pairs, options: ReadOptions, store: Store
) -> Format:
    """Return the format in which each pair's two files line up, as far as their shapes tell."""
    if options.exif is not None or form.kind not in ("image", "TIFF stack"):
        return form
    key = key_of([file for pair in pairs for file in pair], "orientations")
    found = store.remembered(key, lambda: [*decode_all(_fit, pairs, form.largest_bytes)])
    if "upright" in found and "as stored" not in found:
        return form
    if "as stored" in found and "upright" not in found:
        return form.as_stored()
    for (image, partner), fit in zip(pairs, found, strict=True):
        if fit != "alike":
            raise CoarsefineError(
                f"{image} and {partner} have different EXIF orientations, and their shapes do not "
                "tell how they line up. Add --exif if they do when both are turned upright, or "
                "--no-exif if they do as their pixels are stored."
            )
    return form


def _fit(pair: tuple[Path, Path]) -> str:
    """Return "alike" for equal tags, or how the shapes agree: "upright", "as stored", "either"."""
    headers = [formats.header(file, "none") for file in pair]
    tags = [header.orientation for header in headers]
    if tags[0] == tags[1]:
        return "alike"
    swaps = [tag in images.TRANSPOSED for tag in tags]
    first, second = (_is_tall(header.grid) for header in headers)
    if swaps[0] == swaps[1] or first is None or second is None:
        return "either"
    return "upright" if first == second else "as stored"


def _is_tall(grid: Grid) -> bool | None:
    """Return whether a grid is taller than wide, or None for a square."""
    height, width = (1, 1, *(edge for edge in grid if edge > 1))[-2:]
    return None if height == width else bool(height > width)
