"""Decides how each entry of a batch follows a level, and which axes wrap around."""

import re
from collections.abc import Mapping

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
from coarsefine.tasks.tables import ENTRY_COLUMNS, may_be_table

FEW_LABELS = 32
"""Whole numbers on a grid are a label map if they have up to so many values."""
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
            shape = tuple(sample.tensors[place].shape[1:])
            has_target_grid = entry.role == "target" and shape[-dims:] == target_grid
            if asked is not None and asked not in ON_GRID:
                entry = entry._replace(kind=asked)
            elif has_target_grid or _is_on_grid(shape, sample, asked):
                entry = entry._replace(kind=asked or _kind_on_grid(tensor, entry, shape, batch))
                if not has_target_grid:
                    edges = zip(shape[-dims:], sample.grid, strict=True)
                    entry = entry._replace(ratio=tuple(own / full for own, full in edges))
            elif asked is not None or _may_be_map(shape, sample):
                raise _off_grid_error(entry, shape, sample.grid)
            else:
                entry = entry._replace(kind=_kind_off_grid(tensor, entry, shape, sample, recipe))
        if entry.has_coordinates:
            _check_coordinates(tensor, entry, dims)
        found.append(entry._replace(periodic=periodic))
    found = _with_objects(found, batch)
    noisy = entries_with_noise(samples, found)
    return tuple(
        entry._replace(kind="noise") if place in noisy and entry.name not in declared else entry
        for place, entry in enumerate(found)
    )


def _is_on_grid(shape: Grid, sample: Batch, declared: Kind | None) -> bool:
    """Return whether a value of `shape` ends in the grid of its sample.

    A step may also get a map of another size, if that is declared, or has channels and is a whole
    factor finer or coarser.
    """
    grid, edges = sample.grid, shape[-len(sample.grid) :]
    if edges == grid:
        return True
    if sample.form is None:
        return False
    if declared is not None:
        return len(shape) >= len(grid)
    return len(shape) > len(grid) and _is_in_proportion(edges, grid)


def _is_in_proportion(edges: Grid, grid: Grid) -> bool:
    """Return whether `edges` are those of a map that is a whole factor finer or coarser."""
    [ratio, *others] = {max(a / b, b / a) for a, b in zip(edges, grid, strict=True)}
    return len(grid) > 1 and min(edges) >= ENTRY_COLUMNS and not others and ratio.is_integer()


def _may_be_map(shape: Grid, sample: Batch) -> bool:
    """Return whether a value that is not on the grid looks like a map all the same."""
    map_axes, is_narrow = max(len(sample.grid), 2), may_be_table(shape, ENTRY_COLUMNS)
    if sample.form is not None:  # A step may get anything, so only channels make a map.
        return len(shape) > map_axes and not is_narrow
    return len(shape) >= map_axes and not (is_narrow and shape[-2] > shape[-1] + 1)


def _off_grid_error(entry: Entry, shape: Grid, grid: Grid) -> CoarsefineError:
    return CoarsefineError(
        f"The {entry.title} is {format_shape(shape)}, which is not on the grid of "
        f"{format_shape(grid)}, so it cannot follow a level. Resample it to that "
        f"grid, or have it passed on as it is with kinds={{{entry.name!r}: 'other'}}."
    )


def _kind_on_grid(values: Tensor, entry: Entry, shape: Grid, batch: Batch) -> Kind:
    """Return whether an undeclared entry on the grid is a field or a label map."""
    if len(shape) == 1:
        raise CoarsefineError(
            f"The {entry.title} is as long as the signal, so it may be a vector or lie along the "
            f"signal. {_how_to_declare(entry, 'other')}, 'field' or 'label map'."
        )
    if not is_integer(values):
        return "field"
    if len(values.unique()) <= FEW_LABELS:
        return "label map"
    if batch.form and (values.dtype, values.shape) == (batch.inputs.dtype, batch.inputs.shape):
        return "field"  # It is another view of the image.
    raise CoarsefineError(
        f"The {entry.title} holds many whole numbers, which may be values to average or labels "
        f"to keep. {_how_to_declare(entry, 'field')}, or 'label map'."
    )


def _kind_off_grid(
    values: Tensor, entry: Entry, shape: Grid, sample: Batch, recipe: Recipe
) -> Kind:
    """Return the kind of an undeclared entry that is no map. Coordinates must not pass unnoticed.

    A vector among plain inputs and targets is always passed on, so at worst it gets a warning.
    Anything else is refused if there is a doubt.
    """
    dims = len(sample.grid)
    is_table = may_be_table(shape, ENTRY_COLUMNS)
    is_named = len(shape) == 1 and NAMES_OF_COORDINATES.search(entry.name.lower()) is not None
    if not ((is_table or is_named) and dims <= shape[-1] <= ENTRY_COLUMNS):
        return "other"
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
    message = f"The {entry.title} {doubt} {_how_to_declare(entry, 'points')}, 'boxes' or 'other'."
    if not is_passed_on:
        raise CoarsefineError(message)
    warn(f"{message} Until then it is passed on unchanged.")
    return "other"


def _how_to_declare(entry: Entry, kind: Kind) -> str:
    return f"Say which it is, as in kinds={{{entry.name!r}: {kind!r}}}"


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
