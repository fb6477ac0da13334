"""From clean samples, or from pairs, to the inputs and targets of a restoration task."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from coarsefine.config.restoration import INTACT, RESTORATIONS, Restoration, given_options
from coarsefine.data.opening import open_samples
from coarsefine.data.rows import (
    Array,
    LazyArray,
    Rows,
    as_tensor,
    chunks,
    is_channels_last,
    mapped,
    spread_together,
)
from coarsefine.data.sources import as_rows, columns_of, is_array
from coarsefine.data.store import Store
from coarsefine.data.structure import as_batch
from coarsefine.data.transforms import transformed
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.tasks.restoration.corruption import Corruption


def make_pairs(
    task: Restoration, train: Any, val: Any, store: Store | None
) -> tuple[Any, Any, Corruption]:
    """Return `train` and `val`, in any form that `fit` takes, as pairs, and their corruption."""
    train = as_pairs(train)
    corruption = choose_corruption(task, *_excerpt(train, "train"))
    if val is not None:
        val = as_pairs(val)
        check_same_form(corruption, *_excerpt(val, "val"), "val")
        val = degraded(corruption, val, store)
    return degraded(corruption, train, store), val, corruption


def choose_corruption(
    task: Restoration, inputs: Array, targets: Array, values: Array | None = None
) -> Corruption:
    """Return the corruption, from some samples. Inputs that equal their targets are clean.

    `values` are a wider spread of the targets, for their range.
    """
    paired = _are_pairs(inputs, targets)
    if paired and (given := given_options(task)):
        raise CoarsefineError(
            f"{next(iter(given))} says how to corrupt clean samples, but the data has inputs of "
            "its own. Leave it out, or give only the clean samples."
        )
    options = dict(INTACT)
    if paired:
        _check_grids(task.kind, inputs.shape[2:], targets.shape[2:])
    else:
        options |= RESTORATIONS[task.kind] | given_options(task)
    if not paired and options | {"hole": INTACT["hole"]} == INTACT:
        raise CoarsefineError("Nothing would be corrupted. Raise noise, blur, missing or scale.")
    if min(targets.shape[2:]) < options["scale"] or max(targets.shape[2:]) < options["blur"]:
        raise CoarsefineError(
            f"Samples of {format_shape(targets.shape[2:])} need a lower scale or blur."
        )
    low, high = task.value_range or _value_range(targets if values is None else values)
    options = {name: type(INTACT[name])(value) for name, value in options.items()}
    return Corruption(task.kind, float(low), float(high), targets.dtype.name, paired, **options)


def check_same_form(corruption: Corruption, inputs: Array, targets: Array, name: str) -> None:
    """Raise unless the data has the training data's form: pairs, or only clean samples."""
    if _are_pairs(inputs, targets) != corruption.paired:
        found, trained = "pairs of inputs and targets", "only clean samples"
        if corruption.paired:
            found, trained = trained, found
        raise CoarsefineError(
            f"{name} holds {found}, but the training data holds {trained}. Give both in one form."
        )


def for_scoring(trained: Corruption, pair: tuple[Rows, Rows], name: str) -> tuple[Any, Corruption]:
    """Return the data to score a run on, and the corruption to apply to it.

    A model that learned from corrupted samples can also be scored on measured pairs.
    """
    inputs, targets = spread_together(pair)
    if _are_pairs(inputs, targets):
        return pair, replace(trained, paired=True, **INTACT)
    check_same_form(trained, inputs, targets, name)
    return degraded(trained, pair, None), trained


def degraded(corruption: Corruption, data: Any, store: Store | None) -> Any:
    """Return clean `data` with its inputs blurred or coarsened."""
    if corruption.paired or not corruption.degrades:
        return data
    if isinstance(data, tuple) and isinstance(data[0], list):
        data = list(zip(*data, strict=True))
    if not isinstance(data, tuple):
        return transformed(data, _Degrade(corruption))
    _, targets = columns_of(data, "the clean samples").values
    clean = mapped(as_rows(targets, "clean samples"), partial(_trimmed, scale=corruption.scale))

    def degrade(x: Array) -> Array:
        return corruption.degrade(as_tensor(np.array(x))).numpy().astype(x.dtype.newbyteorder("="))

    if isinstance(clean, LazyArray):
        return mapped(clean, degrade), clean

    def make() -> list[Array]:
        like = degrade(clean[:1])
        shape = (len(clean), *like.shape[1:])
        inputs = (store or Store()).allocate(shape, like.dtype, is_channels_last(clean))
        done = 0
        for chunk in chunks(clean):
            inputs[done : done + len(chunk)] = degrade(chunk)
            done += len(chunk)
        return [inputs]

    return (store.share_arrays(make) if store else make())[0], clean


def _are_pairs(inputs: Array, targets: Array) -> bool:
    if inputs.ndim != targets.ndim:
        raise CoarsefineError(
            f"An input is {format_shape(inputs.shape[1:])} and its target "
            f"{format_shape(targets.shape[1:])}. To restore, give clean samples alone, or pairs "
            "that both have channels and a grid."
        )
    return not np.array_equal(inputs, targets)


def _check_grids(kind: str, given: tuple[int, ...], clean: tuple[int, ...]) -> None:
    whole = not any(fine % coarse for coarse, fine in zip(given, clean, strict=True))
    if given != clean and not (kind == "super-resolve" and whole):
        raise CoarsefineError(
            f"The inputs are {format_shape(given)}, but the targets are {format_shape(clean)}. "
            "Give both one size, or for the task super-resolve, targets of a whole multiple of "
            "the inputs' size."
        )


def _value_range(clean: Array) -> tuple[float, float]:
    low, high = float(clean.min()), float(clean.max())
    if clean.dtype == np.uint8:
        return 0, 255
    if low == high:
        raise CoarsefineError(f"Every clean value is {low:g}. Check the data.")
    return (0, 1) if low >= 0 and 0.5 < high <= 1 else (low, high)


def _trimmed(x: Any, scale: int) -> Any:
    """Return a batch cropped so that its edges divide by `scale`."""
    return x[(..., *(slice(edge - edge % scale) for edge in x.shape[2:]))]


def _excerpt(data: Any, name: str) -> tuple[Array, Array]:
    """Return the inputs and targets of a few samples, leaving the random state as it is."""
    with generators_preserved():
        reseed(0, "posing")
        inputs, *targets = open_samples(data, name, None).excerpt()
    if len(targets) > 1:
        raise CoarsefineError(
            f"A restoration has one input and one target, but {name} has {len(targets) + 1} "
            "parts. Leave task out, and give corrupted inputs or corrupt them in augment."
        )
    return inputs, targets[0]


def as_pairs(data: Any) -> Any:
    """Return `data` with clean samples as their own targets. Pairs stay as they are."""
    if is_array(data):
        return data, data
    if isinstance(data, tuple | list) and data and is_array(data[0]) and len(data) <= 2:
        return data[0], data[-1]
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], list | tuple | dict):
        return data  # A list of inputs or several arrays of them, and the targets.
    return transformed(data, _item_as_pair)


def _item_as_pair(item: Any, batched: bool) -> Any:
    if isinstance(item, tuple | list):
        return (item[0], item[0]) if len(item) == 1 else item
    return item, item


@dataclass(frozen=True)
class _Degrade:
    corruption: Corruption

    def __call__(self, item: Any, batched: bool) -> tuple[Tensor, Tensor]:
        clean = as_batch(item, "a clean sample", batched).targets
        clean = _trimmed(clean if batched else clean[None], self.corruption.scale)
        inputs = self.corruption.degrade(clean)
        return (inputs, clean) if batched else (inputs[0], clean[0])
