"""Reads data of any structure, with or without targets, as a user's `step` may take it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.data.forms import Form, Path, Slot, parts_of, rebuilt
from coarsefine.data.items import AS_LISTS, read_raw
from coarsefine.data.mappings import Keys, picked
from coarsefine.data.rows import as_numbers, spaced_rows
from coarsefine.data.sources import check_not_empty, is_array, is_map_style
from coarsefine.data.structure import Columns, as_batch
from coarsefine.errors import CoarsefineError
from coarsefine.grids.coordinates import CORNERS
from coarsefine.runtime.seeds import generators_preserved
from coarsefine.runtime.torch_compat import copy_loader

EXAMINED, EXAMINED_VALUES = 32, 2**24
"""Up to so many samples, or values, show which entries differ in shape."""
EXAMPLE_SIZES = 2, 3
"""What differs in length between batches of these sizes has an item for each sample."""

Collate = Callable[[list[Any]], Any]


class Structure:
    """The structure of the training data, in which all splits are then read."""

    def __init__(
        self, train: Any, keys: Keys | None, kinds: Mapping[str, str], kernel: Sequence[int]
    ) -> None:
        """`kernel` has the model's input channels and then its spatial axes, if it tells them."""
        self._collate: Collate = partial(_gathered, ragged=frozenset())
        self.examples: list[Any] = []
        """A batch of each of `EXAMPLE_SIZES`, if the data comes as single samples."""
        if (arrays := _arrays_in(train)) is not None:
            form = Form(arrays, None, "train")
        elif isinstance(train, DataLoader) and train.batch_sampler is None:
            form = Form(train.collate_fn(_some_samples(train)[0]), None, "train")
        else:
            samples = _some_samples(train)
            self._collate = _own_collate(train) or partial(
                _gathered, ragged=_ragged_paths(samples, kinds)
            )
            few = sorted(samples, key=_count_values, reverse=True)[:3]  # Some may have no boxes.
            with generators_preserved():
                self.examples = [self._collate(list(islice(cycle(few), n))) for n in EXAMPLE_SIZES]
            form = Form(self.examples[0], self.examples[1], "train")
        self.form, self.entries = form, _entries(form, keys, kernel)

    def read(self, data: Any, name: str) -> Any:
        """Return `data` as columns, or as a dataset or a loader that gives each a `Batch`."""
        if (arrays := _arrays_in(data)) is not None:
            if any(slot.layout != "stacked" for slot in self.form.slots):
                tensors = self.form.tensors(arrays, name)
                return Columns(tensors, self.entries)
            return Columns(tuple(self.form.leaves(arrays, name)), self.entries)
        collate = _AsBatch(self._collate, self.form, self.entries, name)
        if not isinstance(data, DataLoader):
            return StructuredSamples(_as_dataset(data, name), collate)
        if (own := _own_collate(data)) or isinstance(data.dataset, IterableDataset):
            collate = _AsBatch(own or self._collate, self.form, self.entries, name)
            return copy_loader(data, collate_fn=collate)
        return copy_loader(
            data, dataset=StructuredSamples(data.dataset, collate), collate_fn=Batch.stack
        )


def has_listed_targets(data: Any, kinds: Mapping[str, str]) -> bool:
    """Return whether pairs of inputs and targets have lists of samples, as in detection.

    A list that stacks into one tensor, such as one of labels, does not count unless it has boxes.
    """
    if not (isinstance(data, DataLoader) or is_map_style(data)) or _arrays_in(data) is not None:
        return False
    try:
        if not (set(kinds.values()) & CORNERS.keys() or _own_collate(data) or _has_boxes(data)):
            return False
        structure = Structure(data, None, kinds, ())
    except Exception:  # The usual checks will say what is wrong.
        return False
    lists = [s for s in structure.form.slots if s.layout == "listed" and s.given_as == "tensor"]
    if any(_are_boxes(slot.path, slot.like.shape[1:], kinds) for slot in lists):
        return True
    return bool(lists) and not _stack_into_pairs(structure.examples)


def _stack_into_pairs(examples: Sequence[Any]) -> bool:
    """Return whether the examples can be read as inputs and targets with a row for each sample."""
    try:
        batches = [as_batch(example, "train", batched=True) for example in examples]
    except CoarsefineError:
        return False
    rows = [{tensor.shape[:1] for tensor in batch.tensors} for batch in batches]
    return rows == [{(size,)} for size in EXAMPLE_SIZES]


def _are_boxes(path: Path, shape: Sequence[int], kinds: Mapping[str, str]) -> bool:
    """Return whether a sample's leaf is a table of boxes, by its key or its declared kind."""
    return bool(path) and kinds.get(path[-1], path[-1]) == "boxes" and len(shape) == 2


def _has_boxes(data: Any) -> bool:
    """Look at the first sample of a list. That of a dataset may be slow to read."""
    return isinstance(data, list) and isinstance(data[0][1], Mapping) and "boxes" in data[0][1]


@dataclass(frozen=True)
class _AsBatch:
    collate: Collate
    form: Form
    entries: tuple[Entry, ...]
    name: str

    def __call__(self, samples: list[Any]) -> Batch:
        batch = self.collate(samples)
        return Batch(self.form.tensors(batch, f"a batch of {self.name}"), self.entries)


@dataclass(frozen=True)
class StructuredSamples(torch.utils.data.Dataset[Batch]):
    """Gives each sample of a dataset as a `Batch` with no axis for samples."""

    dataset: Any
    as_batch: _AsBatch

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.as_batch.entries

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Batch:
        return self.as_batch([self.dataset[row]]).map(lambda tensor: tensor[0])


def _entries(form: Form, keys: Keys | None, kernel: Sequence[int]) -> tuple[Entry, ...]:
    """Arrange the form's slots, with the one that has the grid first. Return their entries."""
    tops = list(dict.fromkeys(slot.path[:1] for slot in form.slots))
    if keys is None and tops == [(0,), (1,)]:
        keys = 0, 1
    named = [] if keys is None else keys[1] if isinstance(keys[1], tuple | list) else [keys[1]]
    targets = [slot for slot in form.slots if slot.path and slot.path[0] in named]
    inputs = [slot for slot in form.slots if not any(slot is other for other in targets)]
    if not any(map(_may_have_grid, inputs)):
        inputs, targets = form.slots, []
    if not (gridded := list(filter(_may_have_grid, inputs))):
        raise CoarsefineError(
            "No entry of train has a channel axis and then one or more spatial axes. For a single "
            "channel, pass inputs[:, None]."
        )

    def rank(slot: Slot) -> tuple[int, ...]:
        """A mask has an axis less than an image, and a sequence of images an axis more."""
        axes, like = slot.like.ndim - 2, slot.like
        is_image = like.is_floating_point() or like.is_complex() or like.dtype == torch.uint8
        fits = axes == len(kernel) - 1, (like.shape[1],) == tuple(kernel[:1])
        return is_image, *fits, axes > 1, -axes, math.prod(like.shape[1:])

    first = max(gridded, key=rank)
    form.arrange([first, *(slot for slot in inputs if slot is not first), *targets])
    if targets and keys:
        form.split = partial(picked, keys=keys)
    entries = []
    for slot in form.slots:
        role: Any = "target" if any(slot is other for other in targets) else "input"
        within = slot.path[1:] if targets and keys == (0, 1) else slot.path
        key = next((k for k in reversed(within) if isinstance(k, str)), next(iter(within), None))
        entries.append(Entry(role, "other", key, is_ragged=slot.is_ragged, path=slot.path))
        if slot.is_ragged:
            entries.append(Entry(role, "shapes", key))
    nominal = tuple(first.like.shape[2:]) if first.is_ragged else None
    return entries[0]._replace(kind="field", form=form, nominal=nominal), *entries[1:]


def _may_have_grid(slot: Slot) -> bool:
    return slot.like.ndim > 2 and slot.layout != "shared"


def _arrays_in(data: Any) -> Any:
    """Return the arrays that are the data, in their tuples and dicts, or None if it is samples."""
    if type(data) is TensorDataset:
        return data.tensors
    if isinstance(data, list):  # It is a list of samples, unless it is a pair of unlike arrays.
        is_pair = len(data) == 2 and all(map(is_array, data)) and data[0].ndim != data[1].ndim
        return data if is_pair else None
    if isinstance(data, tuple | Mapping):
        parts = (parts_of(data) or {}).values()
        return data if all(_arrays_in(part) is not None for part in parts) else None
    return data if is_array(data) else None


@dataclass(frozen=True)
class _Zipped(torch.utils.data.Dataset[Any]):
    """The samples of a tuple or a dict of lists."""

    columns: Any

    def __len__(self) -> int:
        return len(next(iter((parts_of(self.columns) or {}).values())))

    def __getitem__(self, row: int) -> Any:
        parts = parts_of(self.columns) or {}
        return rebuilt(type(self.columns), {key: part[row] for key, part in parts.items()})


def _as_dataset(data: Any, name: str) -> Any:
    if isinstance(data, tuple | Mapping):
        if len(counts := {len(part) for part in (parts_of(data) or {}).values()}) != 1:
            raise CoarsefineError(
                f"The parts of {name} have {sorted(counts)} samples. Give each the same number."
            )
        return _Zipped(data)
    if not is_map_style(data):
        raise CoarsefineError(
            f"{name} must be an array, a tuple or a dict of arrays, a Dataset with a length, or a "
            f"DataLoader; got a {type(data).__name__}."
        )
    return data


def _own_collate(data: Any) -> Collate | None:
    is_own = isinstance(data, DataLoader) and data.collate_fn is not default_collate
    return data.collate_fn if is_own else None


def _some_samples(data: Any) -> list[Any]:
    dataset: Any = data.dataset if isinstance(data, DataLoader) else _as_dataset(data, "train")
    check_not_empty(len(dataset), "train")
    samples, values = [], 0
    rows = spaced_rows(len(dataset), EXAMINED).tolist()
    is_stream = isinstance(dataset, IterableDataset)
    with generators_preserved():
        read = dataset if is_stream else (read_raw(dataset, row, "train") for row in rows)
        for sample in islice(read, 3 if _own_collate(data) else EXAMINED):
            samples.append(sample)
            if (values := values + _count_values(sample)) > EXAMINED_VALUES and len(samples) > 2:
                break
    return samples


def _shapes(sample: Any, path: Path = ()) -> dict[Path, tuple[int, ...]]:
    if (parts := parts_of(sample)) is None:
        return {path: tuple(np.shape(sample))}
    found = (_shapes(part, (*path, key)) for key, part in parts.items())
    return {path: shape for shapes in found for path, shape in shapes.items()}


def _count_values(sample: Any) -> int:
    shapes = _shapes(sample).values()
    return sum(map(math.prod, shapes)) if all(map(math.prod, shapes)) else 0


def _ragged_paths(samples: Sequence[Any], kinds: Mapping[str, str]) -> frozenset[Path]:
    """Return the leaves whose shapes differ between the samples, or may, as with boxes."""
    first, *others = map(_shapes, samples)
    ragged = {path for path in first if any(one.get(path) != first[path] for one in others)}
    for path, shape in first.items():
        if _are_boxes(path, shape, kinds):
            beside = {p: other for p, other in first.items() if p[:-1] == path[:-1]}
            # An image is left out, though it may have as many channels as there are boxes.
            ragged |= {
                p for p, other in beside.items() if other[:1] == shape[:1] and len(other) < 3
            }
    return frozenset(ragged)


def _gathered(samples: Sequence[Any], ragged: frozenset[Path], path: Path = ()) -> Any:
    """Collate as torch does, but leave a list of each part of a sample that has a ragged leaf."""
    first = samples[0]
    if path in ragged or (path and any(leaf[: len(path)] == path for leaf in ragged)):
        return list(samples)
    if (parts := parts_of(first)) is not None:
        every = [parts_of(sample) or {} for sample in samples]
        if any(one.keys() != parts.keys() for one in every):
            raise CoarsefineError(
                "The samples differ in their entries. Give all the same ones. What has an item for "
                "each object must be a tensor, as in {'boxes': ..., 'labels': ...}."
            )
        gathered = {key: _gathered([x[key] for x in every], ragged, (*path, key)) for key in parts}
        return rebuilt(type(first), gathered)
    if first is None or isinstance(first, str | PathLike):
        return None if first is None else list(samples)
    rows = [as_numbers(sample, "A part of a sample") for sample in samples]
    if len({row.shape for row in rows}) > 1:
        raise CoarsefineError(
            f"A part of the samples differs in shape, which the first ones did not show. {AS_LISTS}"
        )
    return torch.stack(rows)
