"""Decides how each entry of a batch follows a level, and which axes wrap around."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from coarsefine.config.checks import axes_of
from coarsefine.config.training import Recipe
from coarsefine.data.augment import Augment
from coarsefine.data.batch import Batch
from coarsefine.data.entry import ON_GRID, Entry, Kind
from coarsefine.errors import CoarsefineError, check_choice, format_shape, warn
from coarsefine.grids.coordinates import CORNERS, are_shares, box_edges
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import is_integer
from coarsefine.tasks.base import Task
from coarsefine.tasks.noise import entries_with_noise

FEW_LABELS = 32
"""Whole numbers on a grid are a label map if they have up to so many values."""
MOST_COLUMNS = 8
"""An entry whose last axis is no longer is a table, such as of boxes, unless it is on the grid."""
NAMES_OF_COORDINATES = re.compile("box|point|landmark|corner")


def entries_of(batch: Batch, task: Task, recipe: Recipe) -> tuple[Entry, ...]:
    """Return the entries of a stored batch, with their kinds."""
    declared: Mapping[str, Kind] = recipe.kinds or {}
    for name in declared:
        check_choice("A key of kinds", name, list(dict.fromkeys(e.name for e in batch.entries)))
    dims, samples, found = len(batch.grid), batch.samples(), []
    first_target = batch.input_count if batch.form is None else None
    target_grid = tuple(batch.targets.shape[-dims:]) if task.spatial else None
    periodic = axes_of("periodic", recipe.periodic, dims)
    for place, (tensor, entry) in enumerate(zip(batch.tensors, batch.entries, strict=True)):
        asked = declared.get(entry.name)
        if place == 0:
            check_choice(
                f"The kind of {entry.name}, which has the grid,", asked or "field", ON_GRID
            )
            entry = entry._replace(kind=asked or "field")
        elif place == first_target:
            is_finer = asked in CORNERS or (asked == "noise" and task.has_fields)
            entry = entry._replace(kind=asked if asked and is_finer else task.target_kind)
        elif entry.kind != "shapes":
            sample = max(samples, key=lambda one: one.tensors[place].numel())
            grids = [sample.grid] if entry.role == "input" else [sample.grid, target_grid]
            shape = tuple(sample.tensors[place].shape[1:])
            entry = entry._replace(kind=_kind(batch, tensor, entry, shape, grids, asked))
            if asked is None and entry.kind == "other" and _may_be_coordinates(entry, shape, dims):
                entry = entry._replace(
                    kind=_kind_of_coordinates(tensor, entry, shape, sample, recipe)
                )
            if entry.on_grid and (entry.role == "input" or shape[-dims:] != target_grid):
                edges = zip(shape[-dims:], sample.grid, strict=True)
                entry = entry._replace(ratio=tuple(own / full for own, full in edges))
        if entry.has_coordinates:
            _check_coordinates(tensor, entry, dims)
        found.append(entry._replace(periodic=periodic))
    found = _with_objects(found, batch)
    noisy = entries_with_noise(samples, found)
    return tuple(
        entry._replace(kind="noise") if place in noisy and entry.name not in declared else entry
        for place, entry in enumerate(found)
    )


def _kind(
    batch: Batch,
    tensor: Tensor,
    entry: Entry,
    shape: Grid,
    grids: Sequence[Grid | None],
    declared: Kind | None,
) -> Kind:
    """Return the kind of a further entry, of which one sample has `shape`."""
    grid = grids[0] or ()
    is_on_grid = shape[-len(grid) :] in grids
    if batch.form is not None and len(shape) >= len(grid) + (declared not in ON_GRID):
        is_on_grid |= declared in ON_GRID or _is_in_proportion(shape[-len(grid) :], grid)
    if declared is not None and declared not in ON_GRID:
        return declared
    how = f"Say which it is, as in kinds={{{entry.name!r}: 'other'}}"
    if not is_on_grid and declared is None:
        is_narrow = len(shape) > 1 and shape[-1] <= MOST_COLUMNS
        if is_narrow and (batch.form is not None or shape[-2] > shape[-1] + 1):
            return "other"
        if len(shape) < max(len(grid), 2) + (batch.form is not None):
            return "other"
    if not is_on_grid:
        raise CoarsefineError(
            f"The {entry.title} is {format_shape(shape)}, which is not on the grid of "
            f"{format_shape(grid)}, so it cannot follow a level. Resample it to that "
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
    if len(tensor.unique()) <= FEW_LABELS:
        return "label map"
    if batch.form and (tensor.dtype, tensor.shape) == (batch.inputs.dtype, batch.inputs.shape):
        return "field"  # It is another view of the image.
    raise CoarsefineError(
        f"The {entry.title} holds many whole numbers, which may be values to average or labels "
        f"to keep. {how.replace('other', 'field')}, or 'label map'."
    )


def _is_in_proportion(edges: Grid, grid: Grid) -> bool:
    """Return whether `edges` are those of a map that is a whole factor finer or coarser."""
    [ratio, *others] = {max(a / b, b / a) for a, b in zip(edges, grid, strict=True)}
    return len(grid) > 1 and min(edges) >= MOST_COLUMNS and not others and ratio.is_integer()


def _may_be_coordinates(entry: Entry, shape: Grid, dims: int) -> bool:
    is_named = NAMES_OF_COORDINATES.search(entry.name.lower()) is not None
    return len(shape) > (0 if is_named else 1) and dims <= shape[-1] <= MOST_COLUMNS


def _kind_of_coordinates(
    values: Tensor, entry: Entry, shape: Grid, sample: Batch, recipe: Recipe
) -> Kind:
    """Return the kind of what may be coordinates, which must not pass unnoticed.

    A vector among plain inputs and targets is always passed on, so at worst it gets a warning.
    Anything else is refused if there is a doubt.
    """
    dims = len(sample.grid)
    is_table = len(shape) > 1
    is_passed_on = not is_table and sample.form is None
    if values.any() and are_shares(values):
        if not isinstance(recipe.augment, Augment):
            return "other"
        doubt = (
            "may be coordinates in shares of the edge, which Augment would not move with the "
            "image. Multiply those by the width and the height."
        )
    elif entry.name == "boxes" and shape[-1] == 2 * dims and not is_passed_on:
        return "boxes"
    else:
        doubt = f"has {shape[-1]} columns, which may be coordinates in cells."
    message = (
        f"The {entry.title} {doubt} Say which it is, as in kinds={{{entry.name!r}: 'points'}}, or "
        "'boxes', or 'other'."
    )
    if not is_passed_on:
        raise CoarsefineError(message)
    warn(f"{message} Until then it is passed on unchanged.")
    return "other"


def _with_objects(entries: list[Entry], batch: Batch) -> list[Entry]:
    """Tie to ragged boxes, or else points, the entries beside them that have a row for each."""
    texts = {s.place for s in batch.form.slots if s.given_as == "text"} if batch.form else set()
    ragged = [n for n, entry in enumerate(entries) if entry.is_ragged and n and n not in texts]
    leaders = [n for n in ragged if entries[n].has_coordinates and batch.tensors[n].ndim == 3]
    found = list(entries)
    for leader in sorted(leaders, key=lambda n: entries[n].kind == "boxes"):
        for place in (n for n in ragged if entries[n].path[:-1] == entries[leader].path[:-1]):
            if batch.tensors[place + 1][:, 0].equal(batch.tensors[leader + 1][:, 0]):
                found[place] = found[place]._replace(objects=leader)
    return found


def _check_coordinates(values: Tensor, entry: Entry, dims: int) -> None:
    columns = CORNERS[entry.kind] * dims
    if values.ndim < 2 + entry.is_ragged or values.shape[-1] < columns:
        raise CoarsefineError(
            f"The {entry.title} is {format_shape(values.shape[1:])}, but {entry.kind} need "
            f"{columns} columns on their last axis, with x first. Reshape it."
        )
    values = values.float().nan_to_num(0)
    if values.any() and values[..., :columns].abs().max() <= 1:
        raise CoarsefineError(
            f"The {entry.title} never exceeds 1, but {entry.kind} are given in cells. Multiply it "
            "by the sample's width and height."
        )
    if entry.kind == "boxes" and (box_edges(values, dims) < 0).any():
        raise CoarsefineError(
            f"The {entry.title} has a box whose second corner lies before its first. Convert the "
            "boxes to x1, y1, x2, y2 in cells."
        )
