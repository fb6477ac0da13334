"""Whole samples with a label map or field each, in any sizes. Patches are cut from these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from coarsefine.data.datasets import read_pair
from coarsefine.data.regions import LazySample, Sample, samples_of
from coarsefine.data.rows import LazyArray, spaced_rows
from coarsefine.data.sources import (
    as_rows,
    check_counts,
    check_not_empty,
    columns_of,
    is_list_of_pairs,
    is_map_style,
    is_repeatable,
    only_batches,
    unknown_form_error,
)
from coarsefine.data.store import Store
from coarsefine.data.structure import as_numbers, has_parts
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid

ONE_OF_EACH = "Patches are cut from one input and one target. Join several as channels."
FEWEST_REREADS, SURVEYED_CASES = 4, 32


class Case:
    """One whole sample: inputs of shape (channels, *grid), and targets that end in a grid."""

    def __init__(
        self, inputs: Sample, targets: Sample, name: str, scored_targets: Sample | None = None
    ) -> None:
        """A sample that has been resampled is scored on `scored_targets`, on its own grid."""
        self.inputs, self.targets, self.name = inputs, targets, name
        self.scored_targets = targets if scored_targets is None else scored_targets
        dims = inputs.ndim - 1
        if dims < 1 or 0 in inputs.shape:
            raise CoarsefineError(
                f"The input of {name} is {format_shape(inputs.shape)}, but it needs a channel axis "
                "and then one or more spatial axes. For a single channel, pass input[None]."
            )
        if targets.ndim not in (dims, dims + 1) or 0 in targets.shape:
            raise CoarsefineError(
                f"Patches are for label maps and fields, but the target of {name} is "
                f"{format_shape(targets.shape)} for an input of {format_shape(inputs.shape)}. "
                "Leave patch out, and resize or crop all samples to one shape."
            )
        self.grid: Grid = inputs.shape[1:]
        self.target_grid: Grid = targets.shape[-dims:]


class DatasetCases(Sequence[Case]):
    """A dataset's samples. If they are repeatable they are kept, while the cache has memory."""

    def __init__(self, dataset: Any, name: str, store: Store | None) -> None:
        self._dataset, self._name = dataset, name
        first = read_pair(dataset, 0, name)
        in_files = any(map(_stays_in_file, first))
        keeps = store is not None and not in_files and is_repeatable(dataset, name, FEWEST_REREADS)
        self._store = store if keeps else None
        self._kept: dict[int, Case] = {}
        size = len(dataset) * sum(getattr(part, "nbytes", 0) for part in first)
        self.loads_again = not (
            in_files or (store is not None and keeps and size <= store.free_bytes)
        )
        """Whether a whole sample may have to be loaded for each patch."""

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: Any) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(row)
        if row in self._kept:
            return self._kept[row]
        case = _case(self._dataset, row, self._name)
        parts = case.inputs, case.targets
        size = sum(part.nbytes for part in parts if type(part) is np.ndarray)
        if self._store is not None and self._store.reserve(size):
            self._kept[row] = case
        return case


def surveyed(cases: Sequence[Case]) -> Sequence[Case]:
    """Return all cases if their shapes are known without reading them, and otherwise a few."""
    if isinstance(cases, list):
        return cases
    return [cases[row] for row in spaced_rows(len(cases), SURVEYED_CASES).tolist()]


def open_cases(data: Any, name: str, store: Store | None) -> Sequence[Case]:
    """Return `data`, in any form that `fit` takes, as cases. Errors call it `name`."""
    if isinstance(data, DataLoader):
        if not only_batches(data):
            raise CoarsefineError(
                f"{name} makes its own batches or crops, and patches are cut from single, whole "
                "samples. Pass its dataset without any cropping, or leave patch out."
            )
        data = data.dataset
    if isinstance(data, DatasetCases) or (
        isinstance(data, list) and data and type(data[0]) is Case
    ):
        return data
    if isinstance(data, tuple | list) and not is_list_of_pairs(data):
        columns = columns_of(data, name)
        if len(columns.values) > 2:
            raise CoarsefineError(ONE_OF_EACH)
        parts = [_each_sample(values, name) for values in columns.values]
        check_counts(parts, columns.entries, name)
        data = list(zip(*parts, strict=True))
    if not is_map_style(data):
        raise unknown_form_error(data, name)
    check_not_empty(len(data), name)
    if not isinstance(data, list):
        return DatasetCases(data, name, store)
    return [_case(data, row, name) for row in range(len(data))]


def _each_sample(values: Any, name: str) -> Sequence[Any]:
    if isinstance(values, list | tuple):
        return values
    if _stays_in_file(values) and not isinstance(values, LazyArray):
        stacked = values
        values = LazyArray(
            lambda rows: np.stack([stacked[row] for row in rows.tolist()]),
            stacked.shape,
            stacked.dtype,
            read_region=lambda row, parts: stacked[(row, *parts)],
        )
    return samples_of(as_rows(values, name))


def _stays_in_file(values: Any) -> bool:
    """Return whether `values` is an array that is read by indexing, as h5py's and Zarr's are."""
    is_array = isinstance(getattr(values, "dtype", None), np.dtype) and hasattr(values, "shape")
    return is_array and not isinstance(values, np.ndarray | np.generic)


def _case(dataset: Any, row: int, name: str) -> Case:
    origin = f"{name}[{row}]"

    def sample(values: Any) -> Sample:
        if isinstance(values, LazySample):
            return values
        if _stays_in_file(values):
            return LazySample(values.__getitem__, tuple(values.shape), values.dtype)
        if not (isinstance(values, np.ndarray) and values.dtype.kind in "biufc"):
            if has_parts(values, batched=False):
                raise CoarsefineError(ONE_OF_EACH)
            values = as_numbers(values, f"A part of {origin}")
            values = (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
        return values

    inputs, targets = read_pair(dataset, row, name)
    return Case(sample(inputs), sample(targets), origin)
