"""The option `keys`, for samples that are mappings, as MONAI's are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from coarsefine.data.sources import is_map_style
from coarsefine.data.structure import Picked
from coarsefine.data.transforms import collates_by_default, transformed
from coarsefine.errors import CoarsefineError
from coarsefine.runtime.seeds import generators_preserved
from coarsefine.runtime.torch_compat import copy_loader

Keys = tuple[Any, Any]
FEWEST_CROPS = 8
"""In a default batch of samples that are lists of crops."""


def picked(item: Any, keys: Keys) -> tuple[Any, Any]:
    """Return the inputs and the targets in a sample or batch. Several keys give a tuple."""

    def pick(key: Any) -> Any:
        if isinstance(key, tuple | list):
            return Picked(map(pick, key))
        try:
            return item[key]
        except (LookupError, TypeError) as error:
            has = ", ".join(map(str, item)) if isinstance(item, Mapping) else type(item).__name__
            raise CoarsefineError(
                f"keys names {key!r}, but a sample has: {has}. Correct it."
            ) from error

    return pick(keys[0]), pick(keys[1])


def with_keys(data: Any, keys: Keys | None, batch_size: int | None) -> Any:
    """Return `data` in a form whose samples are pairs."""
    if keys is None or data is None:
        return data
    if isinstance(data, Mapping):
        return picked(data, keys)
    if isinstance(data, IterableDataset):
        return _PickedStream(data, keys)
    if isinstance(data, DataLoader):
        if collates_by_default(data) and _crops_in_a_sample(data.dataset) is not None:
            return copy_loader(data, collate_fn=partial(_collated_crops, keys))
        return transformed(data, partial(_picked_from, keys))
    if not is_map_style(data) or (crops := _crops_in_a_sample(data)) is None:
        return transformed(data, partial(_picked_from, keys))
    if batch_size is not None and batch_size % crops:
        raise CoarsefineError(
            f"Each sample is a list of {crops} crops, so batch_size must be a multiple of that; "
            f"got {batch_size}."
        )
    samples = max(1, (batch_size or FEWEST_CROPS) // crops)
    return DataLoader(data, samples, shuffle=True, collate_fn=partial(_collated_crops, keys))


def _crops_in_a_sample(dataset: Any) -> int | None:
    with generators_preserved():
        first = dataset[0] if len(dataset) else None
    return len(first or ()) if _are_crops(first) else None


def _are_crops(item: Any) -> bool:
    return isinstance(item, list) and all(isinstance(crop, Mapping) for crop in item)


def _picked_from(keys: Keys, item: Any, batched: bool) -> tuple[Any, Any]:
    return picked(item, keys)


def _collated_crops(keys: Keys, items: list[Any]) -> Any:
    return default_collate([picked(crop, keys) for crops in items for crop in crops])


@dataclass(frozen=True)
class _PickedStream(IterableDataset[Any]):
    dataset: Any
    keys: Keys

    def __len__(self) -> int:
        count = len(self.dataset)
        with generators_preserved():
            first = next(iter(self.dataset), None)
        return count * len(first or ()) if _are_crops(first) else count

    def __iter__(self) -> Iterator[Any]:
        for item in self.dataset:
            for crop in item if _are_crops(item) else [item]:
                yield picked(crop, self.keys)
