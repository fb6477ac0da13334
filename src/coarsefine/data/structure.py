"""Inputs and targets that are tuples or dicts, as the flat list of tensors that a `Batch` holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry, Role
from coarsefine.data.rows import as_numbers
from coarsefine.errors import CoarsefineError


class Picked(tuple[Any, ...]):
    """The values under several keys, which are separate entries whatever their shapes."""


class Columns(NamedTuple):
    """Something for each entry of a batch, in its order."""

    values: tuple[Any, ...]
    entries: tuple[Entry, ...]


def flattened(inputs: Any, targets: Any, has_parts: tuple[bool, bool], origin: str) -> Columns:
    """Return the parts of both in one list. The input that has the grid comes first."""
    columns: list[tuple[Any, Entry]] = []
    roles: tuple[Role, Role] = "input", "target"
    for role, given, is_divided in zip(roles, (inputs, targets), has_parts, strict=True):
        named: dict[Any, Any] = {None: given}
        if is_divided:
            named = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
        if not named or (isinstance(given, Mapping) and not all(type(k) is str for k in named)):
            raise CoarsefineError(f"The {role}s of {origin} must have entries, with text for keys.")
        parts = [(value, Entry(role, "other", key)) for key, value in named.items()]
        if role == "input":
            first = max(range(len(parts)), key=lambda n: _size(parts[n][0]))
            value, entry = parts.pop(first)
            parts.insert(0, (value, entry._replace(kind="field")))
        columns += parts
    return Columns(*zip(*columns, strict=True))


def as_batch(item: Any, origin: str, batched: bool) -> Batch:
    """Return a sample, or if `batched` a batch, from the user's code."""
    if isinstance(item, Batch):
        return item
    pair = checked_pair(item, origin)
    columns = flattened(*pair, (has_parts(pair[0], batched), has_parts(pair[1], batched)), origin)
    parts = zip(*columns, strict=True)
    tensors = (as_numbers(value, f"The {entry.title} of {origin}") for value, entry in parts)
    return Batch(tuple(tensors), columns.entries)


def has_parts(value: Any, batched: bool) -> bool:
    """Return whether an input or target is several tensors, and not one written as a list."""
    if isinstance(value, Mapping):
        return True
    if not isinstance(value, tuple | list):
        return False
    shapes = {tuple(getattr(part, "shape", ())) for part in value}
    if isinstance(value, Picked) or (isinstance(value, tuple) and _is_label_with_weight(value)):
        return True
    # A loader turns tuples into lists.
    return len(shapes) > 1 or (any(shapes) and (batched or isinstance(value, tuple)))


def _is_label_with_weight(parts: tuple[Any, ...]) -> bool:
    """Return whether whole and real numbers are mixed. Numbers of one kind make a vector."""
    kinds = {
        part.is_floating_point()
        if isinstance(part, Tensor)
        else isinstance(part, float | np.floating)
        for part in parts
    }
    return len(kinds) > 1


def checked_pair(item: Any, origin: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        raise CoarsefineError(
            f"{origin} is a mapping of {', '.join(map(str, item))}. Say which are the inputs and "
            "the targets, as in keys=('image', 'label')."
        )
    if not isinstance(item, tuple | list) or len(item) != 2:
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise CoarsefineError(
            f"{origin} is a {type(item).__name__}{size}. It must be a pair, (input, target), of "
            "which either may be a tuple or a dict of tensors. Other data needs the option step."
        )
    return item[0], item[1]


def check_same_entries(
    found: Sequence[Entry], wanted: Sequence[Entry], names: tuple[str, str]
) -> None:
    ours, theirs = ([entry.title for entry in entries] for entries in (found, wanted))
    if ours != theirs:
        raise CoarsefineError(
            f"{names[0]} has the {', '.join(ours)}, but {names[1]} the {', '.join(theirs)}. Give "
            "both the same entries, in the same order."
        )


def is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and bool(getattr(value[0], "shape", ()))


def _size(value: Any) -> tuple[int, int]:
    shape = getattr(value, "shape", ())
    if is_list_of_arrays(value):
        shape = (len(value), *value[0].shape)
    return len(shape), math.prod(shape)
