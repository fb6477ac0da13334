"""The structure of the batches that a user's `step` gets, and their tensors as a flat list.

A list with an item for each sample, such as torchvision's list of dicts of boxes, becomes one
zero-padded tensor for each of its leaves, followed by a tensor with each sample's own shape.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from numbers import Number
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.rows import as_numbers
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.grids.windows import box

Path = tuple[Any, ...]
"""The keys and positions that lead to a leaf, apart from the position of a sample in a list."""


@dataclasses.dataclass
class Slot:
    """A leaf of the structure."""

    path: Path
    layout: Literal["stacked", "listed", "shared"]
    """A tensor with a row for each sample, a value for each sample, or one for the whole batch."""
    like: Tensor
    """An empty tensor with the dtype of one sample's value, and with its shape after a first 0."""
    given_as: Literal["tensor", "number", "text"]
    prototype: Any = None
    """An example, if the values are torchvision's boxes, masks or images, whose type they keep."""
    place: int = 0
    """That of its tensor in the flat list."""

    @property
    def is_ragged(self) -> bool:
        """Whether its shape may differ between samples, so that a tensor of shapes follows it."""
        return self.layout != "stacked" and self.like.ndim > 1


class _Container(NamedTuple):
    kind: type
    parts: dict[Any, Any]


class _EachSample(NamedTuple):
    kind: type
    item: Any


class Form:
    """Turns a batch in the user's structure into tensors with a row for each sample, and back."""

    def __init__(self, batch: Any, larger: Any, origin: str) -> None:
        """`larger` is a batch with more samples, which shows what has an item for each sample.

        It is None if there is no such batch. Then only lists of dicts or of text count.
        """
        self.slots: list[Slot] = []
        self._origin = origin
        self._template = self._template_of(batch, larger, (), is_listed=False)
        self.split: Callable[[Any], tuple[Any, Any]] | None = None
        """Returns the inputs and the targets in a batch, if it has both."""

    def arrange(self, slots: Sequence[Slot]) -> None:
        """Put the tensors in this order. The first one's length is the number of samples."""
        self.slots, place = list(slots), 0
        for slot in slots:
            slot.place, place = place, place + 1 + slot.is_ragged

    def leaves(self, batch: Any, origin: str) -> list[Any]:
        """Return what a batch has in each slot, as it is. A listed slot has a list."""
        found: dict[int, list[Any]] = {slot.place: [] for slot in self.slots}
        try:
            for slot, value in _leaves(self._template, batch):
                found[slot.place].append(value)
        except (LookupError, TypeError) as error:
            raise CoarsefineError(
                f"{origin} has another structure than the first batch of train: {error}. Give "
                "all samples the same entries, and all loaders the same collate_fn. What has an "
                "item for each object must be a tensor, as in {'boxes': ..., 'labels': ...}."
            ) from error
        return [found[s.place] if s.layout == "listed" else found[s.place][0] for s in self.slots]

    def tensors(self, batch: Any, origin: str) -> tuple[Tensor, ...]:
        leaves, tensors = self.leaves(batch, origin), []
        count = len(leaves[0])
        for slot, value in zip(self.slots, leaves, strict=True):
            name = f"The entry {title(slot.path)} of {origin}"
            values = [value] * count if slot.layout == "shared" else value
            if len(values) != count:
                raise CoarsefineError(
                    f"{name} has {len(values)} rows for {count} samples. Have the collate_fn "
                    "give a row for each sample, or a list with an item for each."
                )
            if slot.layout == "stacked":
                tensors.append(as_numbers(values, name))
                continue
            rows = [_as_row(one, slot, name) for one in values]
            tensors.append(padded_cat([row[None] for row in rows]))
            if slot.is_ragged:
                tensors.append(torch.tensor([row.shape for row in rows], device="cpu"))
        return tuple(tensors)

    def given(self, tensors: Sequence[Tensor]) -> Any:
        """Return the batch in the user's structure."""
        rows = {
            s.place: _rows(s, self.slots[0], tensors) for s in self.slots if s.layout != "stacked"
        }

        def build(template: Any, sample: int) -> Any:
            if isinstance(template, Slot):
                is_stacked = template.layout == "stacked"
                return tensors[template.place] if is_stacked else rows[template.place][sample]
            if isinstance(template, _EachSample):
                return template.kind(build(template.item, n) for n in range(len(tensors[0])))
            if template is None:
                return None
            return rebuilt(template.kind, {k: build(x, sample) for k, x in template.parts.items()})

        return build(self._template, 0)

    def _template_of(self, value: Any, larger: Any, path: Path, is_listed: bool) -> Any:
        if value is None:
            return None
        if isinstance(value, list | tuple) and value and not is_listed:
            are_samples = path and isinstance(value[0], str | Mapping)
            if are_samples if larger is None else len(larger) != len(value):
                return _EachSample(type(value), self._template_of(value[0], None, path, True))
        if (parts := parts_of(value)) is not None:
            others = parts_of(larger) or {}
            return _Container(
                dict if isinstance(value, Mapping) else type(value),
                {
                    key: self._template_of(part, others.get(key), (*path, key), is_listed)
                    for key, part in parts.items()
                },
            )
        self.slots.append(self._slot_of(value, larger, path, is_listed))
        return self.slots[-1]

    def _slot_of(self, value: Any, larger: Any, path: Path, is_listed: bool) -> Slot:
        if isinstance(value, str | PathLike):
            like = torch.empty(0, 0, dtype=torch.uint8)
            return Slot(path, "listed" if is_listed else "shared", like, "text")
        if not hasattr(value, "shape"):
            example = as_numbers(value, f"The entry {title(path)} of {self._origin}")
        else:  # It may be an array in a file.
            example = as_numbers(value[:1] if value.shape else value, self._origin)
        shape = tuple(getattr(value, "shape", example.shape))
        if not is_listed and shape and (larger is None or len(larger) != shape[0]):
            return Slot(path, "stacked", example.new_empty(0, *shape[1:]), "tensor")
        given_as: Any = "number" if isinstance(value, Number) else "tensor"
        layout: Any = "listed" if is_listed else "shared"
        return Slot(path, layout, example.new_empty(0, *shape), given_as, _prototype_of(value))


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key or position. It is None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple) or (isinstance(value, list) and not _are_numbers(value)):
        return dict(enumerate(value))
    return None


def rebuilt(kind: Any, parts: dict[Any, Any]) -> Any:
    """Return the container of which `parts_of` gives these parts."""
    if issubclass(kind, Mapping):
        return parts
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return kind(**parts)
    return kind(parts.values())


def padded_cat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis, filling up the ends of the others with zeros."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(list(tensors))
    shape = np.max([tensor.shape[1:] for tensor in tensors], 0).tolist()
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    counts = list(map(len, tensors))
    whole = tensors[0].new_zeros(sum(counts), *shape, dtype=dtype)
    for part, tensor in zip(whole.split(counts), tensors, strict=True):
        unpadded(part, tensor.shape[1:]).copy_(tensor)
    return whole


def unpadded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the part of the last axes that has `shape`."""
    return tensor[box([0] * len(shape), shape)]


def title(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def _prototype_of(value: Any) -> Any:
    if not type(value).__module__.startswith("torchvision.tv_tensors"):
        return None
    if (name := getattr(getattr(value, "format", None), "name", "XYXY")) != "XYXY":
        raise CoarsefineError(
            f"The boxes are in the format {name}, and only XYXY follows the grid. Add "
            "torchvision's ConvertBoundingBoxFormat('XYXY') to the dataset."
        )
    return sys.modules["torchvision.tv_tensors"].wrap(value[:0].clone(), like=value)


def _are_numbers(value: Any) -> bool:
    return all(map(_are_numbers, value)) if isinstance(value, list) else isinstance(value, Number)


def _leaves(template: Any, value: Any) -> Iterator[tuple[Slot, Any]]:
    if isinstance(template, Slot):
        yield template, value
    elif isinstance(template, _EachSample):
        for item in value:
            yield from _leaves(template.item, item)
    elif template is not None:
        if (parts := parts_of(value)) is None or parts.keys() != template.parts.keys():
            found = type(value).__name__ if parts is None else list(parts)
            raise LookupError(f"{found} in place of {list(template.parts)}")
        for key, part in template.parts.items():
            yield from _leaves(part, parts[key])


def _as_row(value: Any, slot: Slot, name: str) -> Tensor:
    if isinstance(value, str | PathLike):
        return torch.tensor(list(str(value).encode(errors="surrogateescape")), dtype=torch.uint8)
    row, like = as_numbers(value, name), slot.like
    if row.numel() == 0 and row.ndim < like.ndim - 1:  # No boxes, written as [].
        return row.to(like.dtype).reshape(0, *like.shape[2:])
    if row.ndim != like.ndim - 1:
        raise CoarsefineError(
            f"{name} is {format_shape(row.shape)}, but in another sample "
            f"{format_shape(like.shape[1:])}. Give it the same axes in all samples."
        )
    return row if row.numel() else row.to(like.dtype)


def _rows(slot: Slot, first: Slot, tensors: Sequence[Tensor]) -> list[Any]:
    """Return each sample's value."""
    tensor = tensors[slot.place]
    if slot.layout == "shared" and not (tensor == tensor[:1]).all():
        raise CoarsefineError(
            f"The entry {title(slot.path)} has one value for a whole batch, and this method joins "
            "batches. Have the collate_fn repeat it for each sample."
        )
    if slot.given_as == "number":
        return tensor.tolist()
    if not slot.is_ragged:
        return list(tensor)
    rows = list(map(unpadded, tensor, tensors[slot.place + 1].tolist()))
    if slot.given_as == "text":
        return [bytes(row.tolist()).decode(errors="surrogateescape") for row in rows]
    if slot.prototype is None:
        return rows
    wrap, images = sys.modules["torchvision.tv_tensors"].wrap, _images(first, tensors)
    pairs = zip(rows, images, strict=True)
    return [wrap(row, like=slot.prototype, canvas_size=image.shape[-2:]) for row, image in pairs]


def _images(first: Slot, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(unpadded, tensors[0], tensors[1].tolist()) if first.is_ragged else tensors[0])
