"""Reads single samples of a dataset, and finds out whether they read the same every time."""

from typing import Any

import numpy as np
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import spaced_rows
from coarsefine.data.structure import as_batch, check_same_entries, checked_pair
from coarsefine.errors import (
    CoarsefineError,
    DamagedSampleError,
    DifferingShapesError,
    describe,
    format_shape,
)
from coarsefine.runtime.clock import now
from coarsefine.runtime.seeds import generator_states

# A dataset counts as repeatable after this many samples have read the same twice. A slow one is
# given the benefit of the doubt after the smaller number, once the seconds have passed.
REREADS, FEWEST_REREADS, REREAD_SECONDS = 256, 48, 2.0
KNOWN_BYTES = 2**28
ONE_SHAPE = "Resize or crop all samples to one shape, or for label maps and fields set patch."
FOR_OBJECTS = f"For boxes or points, give a step of your own. {ONE_SHAPE}"
AS_LISTS = "Pass a DataLoader with collate_fn=lambda samples: tuple(zip(*samples))."


def read_raw(dataset: Any, row: int, name: str) -> Any:
    """Return one sample as the dataset gives it."""
    try:
        return dataset[row]
    except CoarsefineError:
        raise
    except Exception as error:
        raise DamagedSampleError(
            f"Reading {name}[{row}] failed: {describe(error)}. Repair or remove that sample."
        ) from error


def read_pair(dataset: Any, row: int, name: str) -> tuple[Any, Any]:
    """Return the input and the target of one sample, as the dataset gives them."""
    return checked_pair(read_raw(dataset, row, name), f"{name}[{row}]")


def read_item(dataset: Any, row: int, name: str, like: Batch | None = None) -> Batch:
    """Return one sample, with no axis for samples, in the entries and shapes of `like`."""
    item = as_batch(read_raw(dataset, row, name), f"{name}[{row}]", batched=False)
    if like is None:
        return item
    check_same_entries(item.entries, like.entries, (f"{name}[{row}]", f"{name}[0]"))
    for entry, found, wanted in zip(item.entries, item.tensors, like.tensors, strict=True):
        if found.shape != wanted.shape and not entry.is_ragged:
            is_of_objects = isinstance(entry.key, str) and found.ndim <= 2 < item.inputs.ndim
            raise DifferingShapesError(
                f"The {entry.title} of {name}[{row}] is {format_shape(found.shape)}, but that of "
                f"{name}[0] is {format_shape(wanted.shape)}. "
                + (AS_LISTS if like.form else FOR_OBJECTS if is_of_objects else ONE_SHAPE)
            )
    return item


def is_repeatable(
    dataset: Any,
    name: str,
    fewest: int = FEWEST_REREADS,
    one_shape: bool = False,
    known: dict[int, Batch] | None = None,
) -> bool:
    """Return whether reading a sample draws no random number and gives the same in every epoch.

    With `one_shape`, raise if those that are read differ in shape. As many as memory allows are
    put into `known`, so that they need not be read again.
    """
    inner = dataset
    while inner is not None:  # A subset, or any other wrapper, names what it wraps so.
        if hasattr(inner, "set_epoch") or hasattr(inner, "epoch"):
            return False
        inner = getattr(inner, "dataset", None)
    like, known, room = None, {} if known is None else known, KNOWN_BYTES
    start, states = now(), generator_states()
    for done, row in enumerate(np.resize(spaced_rows(len(dataset), REREADS), REREADS).tolist()):
        once = known[row] if row in known else read_item(dataset, row, name).clone()
        again = read_item(dataset, row, name, like)
        if (room := room - once.nbytes) > 0:
            known[row] = once
        if one_shape and like is None:
            like = again
        if generator_states() != states or not all(map(_identical, once.tensors, again.tensors)):
            return False
        if done >= fewest and now() - start > REREAD_SECONDS:
            break
    return True


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
