"""Tells a table, with a row for each box, point or other object, from a small map."""

from coarsefine.grids.level import Grid

TARGET_COLUMNS = 4
"""The most columns of a first target, which as a table is regressed and not taken for a field."""
ENTRY_COLUMNS = 8
"""The most columns of any further entry, whose rows may hold more than coordinates."""


def may_be_table(shape: Grid, most_columns: int) -> bool:
    """Return whether one sample's value has rows, and few enough columns."""
    return len(shape) > 1 and shape[-1] <= most_columns


def is_target_table(shape: Grid, grid: Grid, has_model: bool) -> bool:
    """Return whether a first target is a table. A coarse map has channels and one stride."""
    if not may_be_table(shape, TARGET_COLUMNS) or grid[-1] < 4 * shape[-1]:
        return False
    if has_model and len(shape) == 2:
        return True
    strides = [edge / own for edge, own in zip(grid, shape[-len(grid) :], strict=True)]
    return max(strides) > 1.5 * min(strides)
