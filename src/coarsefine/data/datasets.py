"""Datasets that are read afresh for each batch, so that their random augmentation works."""

from typing import Any

import torch

from coarsefine.data.afresh import ReadAfresh
from coarsefine.data.batch import Batch
from coarsefine.data.rows import SHORT_VECTOR, Array, spaced_rows
from coarsefine.data.samples import IndexedSamples
from coarsefine.data.structure import as_batch, check_same_entries, checked_pair
from coarsefine.errors import (
    CoarsefineError,
    DamagedSampleError,
    DifferingShapesError,
    describe,
    format_shape,
)
from coarsefine.grids.level import Level

CHECKED_SHAPES = 8
FEW = 4
"""Checks ask for up to so many samples again and again, so those are kept."""
ONE_SHAPE = "Resize or crop all samples to one shape, or for label maps and fields set patch."


def read_pair(dataset: Any, row: int, name: str) -> tuple[Any, Any]:
    """Return the input and the target of one sample, as the dataset gives them."""
    try:
        item = dataset[row]
    except CoarsefineError:
        raise
    except Exception as error:
        raise DamagedSampleError(
            f"Reading {name}[{row}] failed: {describe(error)}. Repair or remove that sample."
        ) from error
    return checked_pair(item, f"{name}[{row}]")


def read_item(dataset: Any, row: int, name: str, like: Batch | None = None) -> Batch:
    """Return one sample, with no axis for samples, in the entries and shapes of `like`."""
    item = as_batch(read_pair(dataset, row, name), f"{name}[{row}]", batched=False)
    if like is None:
        return item
    check_same_entries(item.entries, like.entries, (f"{name}[{row}]", f"{name}[0]"))
    for entry, found, wanted in zip(item.entries, item.tensors, like.tensors, strict=True):
        if found.shape != wanted.shape:
            raise DifferingShapesError(
                f"The {entry.title} of {name}[{row}] is {format_shape(found.shape)}, but that of "
                f"{name}[0] is {format_shape(wanted.shape)}. {ONE_SHAPE}"
            )
    return item


class DatasetSamples(ReadAfresh, IndexedSamples):
    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__()
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        self._first = read_item(dataset, 0, name)
        self.entries = self._first.entries
        self._peeked: dict[int, Batch] = {}

    def peek(self, count: int) -> Batch:
        if count > FEW:
            return super().peek(count)
        if count not in self._peeked:
            self._peeked[count] = super().peek(count)
        return Batch(self._peeked[count].tensors, self.entries).clone()

    def check_one_shape(self) -> None:
        if self._first.targets.numel() > SHORT_VECTOR:  # Only then are patches a way out.
            for row in spaced_rows(self.count, CHECKED_SHAPES).tolist():
                read_item(self.dataset, row, self.name, self._first)

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        items = [read_item(self.dataset, int(row), self.name, self._first).tensors for row in rows]
        batch = self.checked(Batch(tuple(map(torch.stack, zip(*items, strict=True))), self.entries))
        return batch if level is None else self.restricted(batch, level, positions)
