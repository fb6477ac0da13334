"""Decides how each further input and target follows a level, and which axes wrap around."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch, Entry, Kind
from coarsefine.errors import CoarsefineError, check_choice, format_shape
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import is_integer
from coarsefine.tasks.base import Task

FEW_LABELS = 32
"""Whole numbers on a grid are a label map if they have up to so many values."""


def entries_of(batch: Batch, task: Task, recipe: Recipe) -> tuple[Entry, ...]:
    """Return the entries of a stored batch, with their kinds."""
    declared: Mapping[str, Kind] = recipe.kinds or {}
    first = batch.entries[0], batch.entries[batch.input_count]
    for name in declared:
        further = [entry.name for entry in batch.entries if entry not in first]
        check_choice(
            "A key of kinds, which is for all but the first input and target,", name, further
        )
    dims, found = len(batch.grid), []
    target_grid = tuple(batch.targets.shape[-dims:]) if task.spatial else None
    periodic = _periodic_axes(recipe.periodic, dims)
    for tensor, entry in zip(batch.tensors, batch.entries, strict=True):
        if entry == first[1]:
            entry = entry._replace(kind=task.target_kind)
        elif entry != first[0]:
            grids = [batch.grid] if entry.role == "input" else [batch.grid, target_grid]
            kind = _kind(tensor, entry, grids, declared.get(entry.name))
            entry = entry._replace(kind=kind, on_input_grid=tensor.shape[-dims:] != target_grid)
        found.append(entry._replace(periodic=periodic))
    return tuple(found)


def _kind(
    tensor: Tensor, entry: Entry, grids: Sequence[Grid | None], declared: Kind | None
) -> Kind:
    shape, dims = tuple(tensor.shape[1:]), len(grids[0] or ())
    is_on_grid = shape[-dims:] in grids
    if declared == "other" or (declared is None and len(shape) < max(dims, 2) and not is_on_grid):
        return "other"
    how = f"Say which it is, as in kinds={{{entry.name!r}: 'other'}}"
    if not is_on_grid:
        raise CoarsefineError(
            f"The {entry.title} is {format_shape(shape)}, which is not on the grid of "
            f"{format_shape(grids[0] or ())}, so it cannot follow a level. Resample it to that "
            f"grid, or have it passed on as it is with kinds={{{entry.name!r}: 'other'}}."
        )
    if declared is not None:
        return declared
    if len(shape) == 1:
        raise CoarsefineError(
            f"The {entry.title} is as long as the signal, so it may be a vector or lie along the "
            f"signal. {how}, 'field' or 'label map'."
        )
    if not is_integer(tensor):
        return "field"
    if len(tensor.unique()) > FEW_LABELS:
        raise CoarsefineError(
            f"The {entry.title} holds many whole numbers, which may be values to average or labels "
            f"to keep. {how.replace('other', 'field')}, or 'label map'."
        )
    return "label map"


def _periodic_axes(option: bool | Sequence[int] | None, dims: int) -> tuple[int, ...]:
    if not option or isinstance(option, bool):
        return tuple(range(dims)) if option else ()
    if any(not -dims <= axis < dims for axis in option):
        raise CoarsefineError(
            f"periodic is {list(option)}, but the spatial axes are 0 to {dims - 1}. Correct it."
        )
    return tuple(sorted({axis % dims for axis in option}))
