"""Whole samples with a label map or field each, in any sizes. Patches are cut from these."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from coarsefine.data.columns import SampleList
from coarsefine.data.entry import Entry, pair_entries
from coarsefine.data.items import is_repeatable, read_pair
from coarsefine.data.regions import LazySample, Sample, samples_of
from coarsefine.data.rows import LazyArray, as_numbers, spaced_rows
from coarsefine.data.sources import (
    as_rows,
    check_counts,
    check_not_empty,
    columns_of,
    is_list_of_pairs,
    is_map_style,
    only_batches,
    unknown_form_error,
)
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns, check_same_entries, flattened, has_parts
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.level import Grid

FEWEST_REREADS, SURVEYED_CASES = 4, 32


class Case:
    """One whole sample, with a part for each of its `entries`, in the order of a batch.

    The first input has the shape (channels, *grid), and the first target ends in a grid. If that
    target has been resampled, it is scored as `original`, on its own grid.
    """

    def __init__(
        self,
        parts: Sequence[Sample],
        name: str,
        entries: tuple[Entry, ...] = pair_entries(),
        original: Sample | None = None,
    ) -> None:
        self.parts, self.name, self.entries = tuple(parts), name, entries
        self.input_count = [entry.role for entry in entries].index("target")
        self.inputs, self.targets = inputs, targets = parts[0], parts[self.input_count]
        self.scored_targets = targets if original is None else original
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

    @property
    def nbytes(self) -> int:
        """Of the parts that are in memory."""
        return sum(part.nbytes for part in self.parts if type(part) is np.ndarray)

    def is_on_grid(self, place: int) -> bool:
        """Return whether a part lies on the inputs' grid or, for a target, on the first one's."""
        grids = [self.grid] if place < self.input_count else [self.grid, self.target_grid]
        return self.parts[place].shape[-len(self.grid) :] in grids

    def check_like(self, first: "Case", on_grid: Sequence[bool]) -> None:
        """Raise unless it differs from `first` only in the size of the parts `on_grid`."""
        check_same_entries(self.entries, first.entries, (self.name, first.name))
        dims = len(first.grid)
        for place, (ours, theirs) in enumerate(zip(self.parts, first.parts, strict=True)):
            end = -dims if on_grid[place] else None
            if ours.ndim != theirs.ndim or ours.shape[:end] != theirs.shape[:end]:
                rule = "Give all samples the same channels and axes."
            elif on_grid[place] and not np.array_equal(
                np.multiply(self.grid, theirs.shape[-dims:]),
                np.multiply(first.grid, ours.shape[-dims:]),
            ):
                rule = f"Give each {self.entries[place].title} the grid of its input."
            else:
                continue
            raise CoarsefineError(
                f"{self.name} has {self.describe()}, but {first.name} has {first.describe()}. "
                f"{rule}"
            )

    def describe(self) -> str:
        parts = zip(self.entries, self.parts, strict=True)
        return " and ".join(f"the {e.title} {format_shape(part.shape)}" for e, part in parts)


class DatasetCases(Sequence[Case]):
    """A dataset's samples. If they are repeatable, they are cached while there is memory."""

    def __init__(self, dataset: Any, name: str, store: Store | None) -> None:
        self._dataset, self._name, self._cache_name = dataset, name, object()
        first = _read_case(dataset, 0, name)
        in_files = any(isinstance(part, LazySample) for part in first.parts)
        may_cache = store and not in_files and is_repeatable(dataset, name, FEWEST_REREADS)
        self._store = store if may_cache else None
        fits = self._store is not None and len(dataset) * first.nbytes <= self._store.free_bytes
        self.reloads_samples = not (in_files or fits)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: Any) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(row)
        read = partial(_read_case, self._dataset, row, self._name)
        return read() if self._store is None else self._store.cached((self._cache_name, row), read)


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
    if isinstance(data, Columns):
        return _cases_in(data, name)
    if isinstance(data, tuple | list) and not is_list_of_pairs(data):
        return _cases_in(columns_of(data, name), name)
    if not is_map_style(data):
        raise unknown_form_error(data, name)
    check_not_empty(len(data), name)
    if not isinstance(data, list):
        return DatasetCases(data, name, store)
    return [_read_case(data, row, name) for row in range(len(data))]


def _cases_in(columns: Columns, name: str) -> list[Case]:
    samples = [_each_sample(values, name) for values in columns.values]
    check_counts(samples, columns.entries, name)
    targets = columns.values[[entry.role for entry in columns.entries].index("target")]
    names: Sequence[str] = [f"{name}[{row}]" for row in range(len(samples[0]))]
    originals = None
    if isinstance(targets, SampleList):
        names, originals = targets.names, targets.originals
    cases = []
    for row, origin in enumerate(names):
        parts = [_as_sample(column[row], origin) for column in samples]
        original = originals[row] if originals else None
        cases.append(Case(parts, origin, columns.entries, original))
    return cases


def _each_sample(values: Any, name: str) -> Sequence[Any]:
    if isinstance(values, list | tuple | SampleList):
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


def _read_case(dataset: Any, row: int, name: str) -> Case:
    origin, (inputs, targets) = f"{name}[{row}]", read_pair(dataset, row, name)
    are_divided = has_parts(inputs, batched=False), has_parts(targets, batched=False)
    values, entries = flattened(inputs, targets, are_divided, origin)
    return Case([_as_sample(part, origin) for part in values], origin, entries)


def _as_sample(values: Any, origin: str) -> Sample:
    if isinstance(values, LazySample):
        return values
    if _stays_in_file(values):
        return LazySample(values.__getitem__, tuple(values.shape), values.dtype)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        return values
    tensor = as_numbers(values, f"A part of {origin}")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
