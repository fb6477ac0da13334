"""Whether to standardise each file by itself. MRI has no unit and may need that, but CT has one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coarsefine.data.rows import spaced_rows
from coarsefine.data.store import Store
from coarsefine.errors import warn
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.keys import key_of

CHECKED_FILES = 32
MAX_SCALE_RATIO = 5
AIR, LEAST_AIR = (-1100, -900), 0.02
"""A channel is in Hounsfield units if this share of some file's cells has the value of air."""


def choose_scaling(
    form: Format, unit_channels: Sequence[int] | None, store: Store
) -> tuple[bool, list[int]]:
    """Return whether to standardise each file by itself, and which channels to spare.

    That is done if the files' values are on very different scales. `unit_channels` are those that
    the data declares to be in physical units, if it says so.
    """
    if not form.is_scan:
        return False, []
    files = list(form.grids)
    some = [files[row] for row in spaced_rows(len(files), CHECKED_FILES)]
    key = key_of(form.files_of(some), "scales", form.settings)
    found = np.array(store.remembered(key, lambda: [_statistics(form, file) for file in some]))
    stds, has_air = found[:, 0], found[:, 1].any(0)
    spared = sorted({*(unit_channels or ()), *np.flatnonzero(has_air).tolist()})
    for channel in (channel for channel in range(form.channels) if channel not in spared):
        spreads = {file: std for file, std in zip(some, stds[:, channel], strict=True) if std}
        if spreads and max(spreads.values()) >= MAX_SCALE_RATIO * min(spreads.values()):
            low, high = min(spreads, key=spreads.__getitem__), max(spreads, key=spreads.__getitem__)
            apart = ", apart from its CT channels" if spared else ""
            warn(
                f"The values of {high} spread {spreads[high] / spreads[low]:,.0f} times as far as "
                f"those of {low}, so each file is standardised by itself{apart}. --no-own-scale "
                "turns that off."
            )
            return True, spared
    return False, []


def _statistics(form: Format, file: Path) -> list[list[float]]:
    """Return each channel's deviation, and whether it shows air as CT does."""
    cells = np.nan_to_num(form.decode(file)).reshape(form.channels, -1)
    air = ((cells > AIR[0]) & (cells < AIR[1])).mean(1)
    # Values that merely spread over that range have as many cells just above it.
    above = ((cells >= AIR[1] + 200) & (cells < AIR[1] + 400)).mean(1)
    return [cells.std(1).tolist(), ((air > LEAST_AIR) & (air > 2 * above)).tolist()]
