"""Applies a function to each sample of a dataset or a loader, as it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from coarsefine.data.sources import is_map_style
from coarsefine.runtime.torch_compat import copy_loader

Transform = Callable[[Any, bool], Any]
"""Takes a sample or a batch, and whether it is a batch."""


def transformed(data: Any, transform: Transform) -> Any:
    """Return a dataset or a loader with `transform` applied, and other data as it is."""
    if not isinstance(data, DataLoader):
        return _Transformed(data, transform) if is_map_style(data) else data
    if collates_by_default(data):
        # Changing the dataset, and not the collate function, lets it still be cached.
        return copy_loader(data, dataset=_Transformed(data.dataset, transform))
    return copy_loader(data, collate_fn=partial(_collated, data.collate_fn, transform))


def collates_by_default(loader: DataLoader[Any]) -> bool:
    """Return whether a loader stacks the samples of a map-style dataset as torch does."""
    return loader.collate_fn is default_collate and not isinstance(loader.dataset, IterableDataset)


def _collated(collate: Callable[[Any], Any], transform: Transform, items: Any) -> Any:
    return transform(collate(items), True)


@dataclass(frozen=True)
class _Transformed(Dataset[Any]):
    dataset: Any
    transform: Transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return self.transform(self.dataset[row], False)
