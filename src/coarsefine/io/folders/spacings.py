"""The size of a cell in space, to which files with other cells are resampled."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coarsefine.errors import CoarsefineError, warn
from coarsefine.grids.level import Grid
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.formats.common import check_cells

Spacing = tuple[float, ...]
SAME = 1.02
"""An axis whose cells differ from those wanted by a smaller factor is left as it is."""
FAR_APART = 1.5


def chosen_spacing(form: Format, asked: Sequence[float] | None) -> Spacing | None:
    """Return the option `spacing` for each axis, or else the files' median, if all have one."""
    lacking = next((file for file in form.grids if file not in form.spacings), None)
    if asked is None:
        return None if lacking else tuple(np.median([*form.spacings.values()], 0).tolist())
    if lacking:
        raise CoarsefineError(
            f"{lacking} does not say how large its cells are, so --spacing cannot resample it. "
            "Leave that out, or save the samples as NIfTI or OME-TIFF."
        )
    dims = len(next(iter(form.grids.values())))
    if len(asked) not in (1, dims):
        raise CoarsefineError(f"spacing must be one number or {dims}; got {len(asked)}.")
    return tuple(asked) * (dims // len(asked))


def resampled_grids(form: Format, spacing: Spacing | None) -> dict[Path, Grid]:
    """Return the grid at `spacing` of each file that has other cells, and warn of those."""
    found = {}
    for file, own in form.spacings.items() if spacing else ():
        ratios = np.divide(own, spacing or ())
        ratios[(ratios < SAME) & (ratios > 1 / SAME)] = 1
        grid = tuple(np.maximum(1, (ratios * form.grids[file]).round()).astype(int).tolist())
        if grid != form.grids[file]:
            check_cells(f"{file}, at the spacing {_text(spacing or ())},", grid)
            found[file] = grid
    if found:
        file = next(iter(found))
        warn(
            f"{len(found):,} of {len(form.grids):,} files are resampled to cells of "
            f"{_text(spacing or ())}, such as {file} from {_text(form.spacings[file])}."
        )
    return found


def warn_of_mixed_spacings(form: Format, remedy: str = "") -> None:
    """Warn of files with very different cells, where they are not resampled."""
    for file, own in form.spacings.items():
        first, usual = next(iter(form.spacings.items()))
        if any(max(pair) > FAR_APART * min(pair) for pair in zip(own, usual, strict=True)):
            warn(
                f"The cells of {first} are {_text(usual)}, and those of {file} {_text(own)}. "
                f"Neither is resampled.{remedy}"
            )
            return


def _text(spacing: Spacing) -> str:
    return "×".join(f"{edge:.3g}" for edge in spacing)
