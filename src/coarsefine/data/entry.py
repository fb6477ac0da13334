"""What each tensor of a batch is, which decides how it follows a level."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from coarsefine.data.forms import Form, Path
from coarsefine.data.rows import Array
from coarsefine.grids import coordinates
from coarsefine.grids.level import EntryRule, Grid, Level
from coarsefine.grids.windows import Region, windows

Role = Literal["input", "target"]
Kind = Literal["field", "label map", "noise", "boxes", "points", "shapes", "other"]
"""A field is averaged onto a coarser grid. Cells are picked from a label map, and from a field that
holds noise, which averaging would weaken. Boxes and points are scaled, and "shapes" are those of
the ragged entry before them."""
ON_GRID = ("field", "label map", "noise")


class Entry(NamedTuple):
    """The description of one tensor."""

    role: Role
    kind: Kind
    key: int | str | None = None
    """Its place in the user's tuple or dict, or None if it is the only one of its role."""
    ratio: tuple[float, ...] | None = None
    """Its edges over the first input's. None is that grid for an input, else the first target's."""
    periodic: tuple[int, ...] = ()
    """The spatial axes that wrap around."""
    is_ragged: bool = False
    """Whether it is padded with zeros, and the next entry has each sample's own shape."""
    objects: int | None = None
    """The place of the boxes or points for each of which it has a row, as their labels do."""
    path: Path = ()
    """Where it is in the batch that a `step` gets."""
    form: Form | None = None
    """On the first entry: the structure of that batch."""
    nominal: Grid | None = None
    """On the first entry, if that is ragged: the grid that it counts as. A level scales each
    sample as it does that grid."""

    @property
    def on_grid(self) -> bool:
        return self.kind in ON_GRID

    @property
    def has_coordinates(self) -> bool:
        return self.kind in coordinates.CORNERS

    @property
    def name(self) -> str:
        """As the option `kinds` has it."""
        return self.key if isinstance(self.key, str) else f"{self.role}s[{self.key or 0}]"

    @property
    def title(self) -> str:
        """For messages."""
        return self.role if self.key is None else f"{self.role} {self.key!r}"

    def grid_at(self, level: Level) -> Grid | None:
        """Return its grid at `level`, or None if it stays as it is."""
        if not self.on_grid:
            return None
        if self.ratio is not None:
            return tuple(max(1, round(n * r)) for n, r in zip(level.grid, self.ratio, strict=True))
        return level.grid if self.role == "input" else level.target_grid


def rules_at(level: Level, entries: Sequence[Entry]) -> list[EntryRule]:
    """Return how each entry is restricted to `level`.

    Label maps alternate between cells. But they stay aligned with whatever is decimated: the fields
    of a level with that rule, noise, and label maps among the inputs.
    """
    decimates = level.rule == "decimate" or any(
        entry.kind == "noise" or (entry.kind == "label map" and entry.role == "input")
        for entry in entries
    )
    picking: EntryRule = "decimate" if decimates else "alternate"
    return [level.rule if entry.kind == "field" else picking for entry in entries]


def windows_at(
    level: Level, positions: Array | None, count: int, entries: Sequence[Entry]
) -> list[Region] | None:
    """Return each sample's window, if `level` has one. With no `positions` they are centred."""
    if level.window is None:
        return None
    if positions is None:
        positions = np.full((count, len(level.grid)), 0.5)
    if level.target_grid is None:  # A window must cover whole cells of the coarsest entry.
        level = replace(level, target_grid=min(e.grid_at(level) or level.grid for e in entries))
    return windows(level, positions, entries[0].periodic)


def pair_entries(target: Kind = "other") -> tuple[Entry, ...]:
    """Return the entries of a batch with one input and one target."""
    return Entry("input", "field"), Entry("target", target)
