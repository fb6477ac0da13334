"""Datasets that are read afresh for each batch, so that their random augmentation works."""

from functools import partial
from typing import Any

from coarsefine.data.afresh import ReadAfresh
from coarsefine.data.batch import Batch
from coarsefine.data.items import read_item
from coarsefine.data.rows import SHORT_VECTOR, Array, spaced_rows
from coarsefine.data.store import Store
from coarsefine.grids.level import Level

CHECKED_SHAPES = 8
FEW = 4
"""Checks ask for up to so many samples again and again, so those are cached."""


class DatasetSamples(ReadAfresh):
    def __init__(self, dataset: Any, name: str, store: Store | None) -> None:
        super().__init__(store)
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        self._first = read_item(dataset, 0, name)
        self.entries = self._first.entries

    def peek(self, count: int) -> Batch:
        if count > FEW:
            return super().peek(count)
        few = self.cached(("peek", count), partial(super().peek, count), required=True)
        return Batch(few.tensors, self.entries).clone()

    def check_one_shape(self) -> None:
        if self._first.form is None and self._first.targets.numel() > SHORT_VECTOR:
            # Only then are patches a way out.
            for row in spaced_rows(self.count, CHECKED_SHAPES).tolist():
                read_item(self.dataset, row, self.name, self._first)

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        items = [read_item(self.dataset, int(row), self.name, self._first) for row in rows]
        batch = self.checked(Batch(Batch.stack(items).tensors, self.entries))
        return batch if level is None else self.restricted(batch, level, positions)
