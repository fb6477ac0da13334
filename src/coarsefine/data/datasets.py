"""Datasets that are read afresh for each batch, so that their random augmentation works."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array, as_tensor
from coarsefine.data.samples import IndexedSamples
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.grids.level import Level


def as_tensors(item: Any, origin: str) -> tuple[Tensor, ...]:
    """Return a sample or batch from the user's code as tensors: its input and its target."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise CoarsefineError(
            f"{origin} is a {type(item).__name__}{size}. It must be a pair: (input, target)."
        )
    inputs = _as_numbers(item[0], f"The input of {origin}")
    return inputs, _as_numbers(item[1], f"The target of {origin}")


def _as_numbers(value: Any, origin: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        try:
            return as_tensor(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            pass
    raise CoarsefineError(
        f"{origin} is a {type(value).__name__}. Convert it to a tensor or an array of numbers."
    )


def read_item(
    dataset: Any, row: int, name: str, like: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    """Return one sample of a dataset, which must have the shapes of `like`."""
    try:
        item = dataset[row]
    except Exception as error:
        raise CoarsefineError(
            f"Reading {name}[{row}] failed: {describe(error)}. Repair or remove that sample."
        ) from error
    pair = as_tensors(item, f"{name}[{row}]")
    for part, found, wanted in zip(("input", "target"), pair, like or pair, strict=True):
        if found.shape != wanted.shape:
            raise CoarsefineError(
                f"The {part} of {name}[{row}] is {format_shape(found.shape)}, but that of "
                f"{name}[0] is {format_shape(wanted.shape)}. Resize or crop all samples to one "
                "shape."
            )
    return pair


class DatasetSamples(IndexedSamples):
    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__()
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        self._first = read_item(dataset, 0, name)

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        items = [read_item(self.dataset, int(row), self.name, self._first) for row in rows]
        batch = Batch(tuple(map(torch.stack, zip(*items, strict=True))), self.entries)
        with self.resampling:
            return batch if level is None else batch.at(level, positions)
