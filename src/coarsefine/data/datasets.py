"""Datasets that are read afresh for each batch, so that their random augmentation works."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import SHORT_VECTOR, Array, as_tensor, spaced_rows
from coarsefine.data.samples import IndexedSamples
from coarsefine.errors import CoarsefineError, DifferingShapesError, describe, format_shape
from coarsefine.grids.level import Level

CHECKED_SHAPES = 8
ONE_SHAPE = "Resize or crop all samples to one shape, or for label maps and fields set patch."


def _checked_pair(item: Any, origin: str) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise CoarsefineError(
            f"{origin} is a {type(item).__name__}{size}. It must be a pair: (input, target)."
        )
    return item[0], item[1]


def as_tensors(item: Any, origin: str) -> tuple[Tensor, ...]:
    """Return a sample or batch from the user's code as tensors: its input and its target."""
    inputs, targets = _checked_pair(item, origin)
    inputs = _as_numbers(inputs, f"The input of {origin}")
    return inputs, _as_numbers(targets, f"The target of {origin}")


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


def read_pair(dataset: Any, row: int, name: str) -> tuple[Any, Any]:
    """Return the input and the target of one sample, as the dataset gives them."""
    try:
        item = dataset[row]
    except Exception as error:
        raise CoarsefineError(
            f"Reading {name}[{row}] failed: {describe(error)}. Repair or remove that sample."
        ) from error
    return _checked_pair(item, f"{name}[{row}]")


def read_item(
    dataset: Any, row: int, name: str, like: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    """Return one sample of a dataset as tensors, which must have the shapes of `like`."""
    pair = as_tensors(read_pair(dataset, row, name), f"{name}[{row}]")
    for part, found, wanted in zip(("input", "target"), pair, like or pair, strict=True):
        if found.shape != wanted.shape:
            raise DifferingShapesError(
                f"The {part} of {name}[{row}] is {format_shape(found.shape)}, but that of "
                f"{name}[0] is {format_shape(wanted.shape)}. {ONE_SHAPE}"
            )
    return pair


class DatasetSamples(IndexedSamples):
    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__()
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        self._first = read_item(dataset, 0, name)

    def check_one_shape(self) -> None:
        if self._first[1].numel() > SHORT_VECTOR:  # Only then are patches a way out.
            for row in spaced_rows(self.count, CHECKED_SHAPES).tolist():
                read_item(self.dataset, row, self.name, self._first)

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        items = [read_item(self.dataset, int(row), self.name, self._first) for row in rows]
        batch = Batch(tuple(map(torch.stack, zip(*items, strict=True))), self.entries)
        with self.resampling:
            return batch if level is None else batch.at(level, positions)
