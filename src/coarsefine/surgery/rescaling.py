"""Brings whatever a model takes or returns to another grid: its maps, its boxes and its points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.grids import coordinates
from coarsefine.grids.level import Grid
from coarsefine.runtime.torch_compat import map_with_keys

USUAL_KEYS = {"boxes": "boxes", "points": "points", "keypoints": "points"}
Coordinates = Sequence[Mapping[str, Any]]
"""The `key`, `kind`, `ndim` and `columns` of each entry of the data that has boxes or points."""


def coordinates_in(batch: Batch) -> list[dict[str, Any]]:
    return [
        {
            "key": entry.key,
            "kind": entry.kind,
            "ndim": x.ndim - entry.is_ragged,
            "columns": x.shape[-1],
        }
        for x, entry in zip(batch.tensors, batch.entries, strict=True)
        if entry.has_coordinates and (entry.role == "target" or batch.form is not None)
    ]


def rescaled(
    nested: Any,
    known: Coordinates,
    grids: Sequence[tuple[Grid, Grid]],
    move: Callable[[Tensor, Grid, Grid], Tensor],
) -> Any:
    """Return `nested` with its coordinates scaled, and `move` applied to its other tensors.

    `grids` has the old and the new grid: one pair, or one for each item of a list of samples.
    """

    def changed(keys: Sequence[Any], x: Tensor) -> Tensor:
        row = next((key for key in keys if isinstance(key, int)), 0) if len(grids) > 1 else 0
        old, new = grids[row]
        if (kind := _kind_of(keys, x, known)) is None:
            return move(x, old, new)
        in_cells = coordinates.mapped(x, kind, [b / a for a, b in zip(old, new, strict=True)])
        return torch.where(coordinates.are_shares(x), x, in_cells)

    return map_with_keys(changed, nested)


def why_outputs_cannot_scale(output: Any, batch: Batch) -> str | None:
    """Return why a model's output for a batch with boxes or points could not be scaled back."""
    if not (known := coordinates_in(batch)):
        return None
    found: list[Sequence[Any]] = []
    map_with_keys(lambda keys, x: found.extend([keys] if _kind_of(keys, x, known) else []), output)
    unnamed = [keys for keys in found if not _name(keys)]
    most = len(known) * (len(batch) if isinstance(output, list) else 1)
    if found and len(unnamed) <= most:
        return None
    return (
        "it is not clear which of its outputs are boxes or points. Have it return them in eval "
        "mode in a dict, under the key 'boxes' or 'points'"
    )


def _kind_of(keys: Sequence[Any], x: Tensor, known: Coordinates) -> str | None:
    """Return the kind of coordinates that a tensor holds, by its key, or else by its shape."""
    if not known or x.ndim < 2:  # A term of the loss may be named "boxes" too.
        return None
    if name := _name(keys):
        return (USUAL_KEYS | {one["key"]: one["kind"] for one in known}).get(name)
    alike = (one for one in known if (x.ndim, x.shape[-1:]) == (one["ndim"], (one["columns"],)))
    return next((one["kind"] for one in alike), None)


def _name(keys: Sequence[Any]) -> str | None:
    return next((key for key in reversed(keys) if isinstance(key, str)), None)
