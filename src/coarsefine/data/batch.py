"""A batch: the tensors of some samples, from the source to the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.rows import Array
from coarsefine.grids.level import Grid, Level, Rule
from coarsefine.grids.resample import is_integer, resample
from coarsefine.grids.windows import Region, crop_each, windows

Role = Literal["input", "target"]
Kind = Literal["field", "label map", "other"]
"""A field is averaged onto a coarser grid, a label map is decimated, and the rest has no grid."""


class Entry(NamedTuple):
    """What one tensor of a batch is, which decides how it follows a level."""

    role: Role
    kind: Kind
    key: int | str | None = None
    """Its place in the user's tuple or dict, or None if it is the only one of its role."""
    on_input_grid: bool = False
    """Whether a further target lies on that, and not on the first target's."""
    periodic: tuple[int, ...] = ()
    """The spatial axes that wrap around."""

    @property
    def name(self) -> str:
        """As the option `kinds` has it."""
        return self.key if isinstance(self.key, str) else f"{self.role}s[{self.key or 0}]"

    @property
    def title(self) -> str:
        """For messages."""
        return self.role if self.key is None else f"{self.role} {self.key!r}"

    def grid_at(self, level: Level) -> Grid | None:
        """Return its grid at `level`, or None if it stays as it is."""
        if self.kind == "other":
            return None
        return level.grid if self.role == "input" or self.on_input_grid else level.target_grid

    def rule_at(self, level: Level) -> Rule:
        return "decimate" if self.kind == "label map" else level.rule


def windows_at(
    level: Level, positions: Array | None, count: int, entries: Sequence[Entry]
) -> list[Region] | None:
    """Return each sample's window, if `level` has one. With no `positions` they are centred."""
    if level.window is None:
        return None
    if positions is None:
        positions = np.full((count, len(level.grid)), 0.5)
    return windows(level, positions, entries[0].periodic)


def pair_entries(target: Kind = "other") -> tuple[Entry, ...]:
    """Return the entries of a batch with one input and one target."""
    return Entry("input", "field"), Entry("target", target)


@dataclass(frozen=True, eq=False)
class Batch:
    """Tensors with a row for each sample: the model's inputs, and then the targets.

    The first input decides the grid, and the first target decides the task. Code that handles whole
    batches uses the methods here, so it does not depend on how many tensors there are.
    """

    tensors: tuple[Tensor, ...]
    entries: tuple[Entry, ...] = pair_entries()

    __iter__ = None  # Indexing picks samples, so `x, y = batch` would give a wrong result.

    @classmethod
    def of_inputs(cls, inputs: Tensor) -> "Batch":
        """Return a batch with no targets."""
        return cls((inputs,), pair_entries()[:1])

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> "Batch":
        columns = zip(*(batch.tensors for batch in batches), strict=True)
        return cls(tuple(torch.cat(column) for column in columns), batches[0].entries)

    @property
    def inputs(self) -> Tensor:
        """The first input, of shape (samples, channels, *grid)."""
        return self.tensors[0]

    @property
    def targets(self) -> Tensor:
        """The first target."""
        return self.tensors[self.input_count]

    @property
    def given_targets(self) -> Any:
        """The targets in the form in which the user gave them."""
        return self._given("target")

    @property
    def given_inputs(self) -> Any:
        return self._given("input")

    @property
    def grid(self) -> Grid:
        return tuple(self.inputs.shape[2:])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | Tensor | list[int]) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def call(self, model: Callable[..., Any]) -> Any:
        """Return the model's output for the inputs. A tuple or a dict of them is unpacked."""
        inputs = self.given_inputs
        if isinstance(inputs, dict):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(tuple(map(change, self.tensors)), self.entries)

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        count = self.input_count
        return Batch((*map(change, self.tensors[:count]), *self.tensors[count:]), self.entries)

    def clone(self) -> "Batch":
        return self.map(Tensor.clone)

    def with_inputs(self, inputs: Tensor) -> "Batch":
        """Return the batch with its first input replaced."""
        return Batch((inputs, *self.tensors[1:]), self.entries)

    def with_targets(self, targets: Tensor) -> "Batch":
        """Return the batch with its first target replaced."""
        at = self.input_count
        return Batch((*self.tensors[:at], targets, *self.tensors[at + 1 :]), self.entries)

    def repeated(self, count: int) -> "Batch":
        """Return `count` samples, made up of these."""
        return Batch.concatenate([self] * -(-count // len(self)))[:count]

    def split(self, count: int) -> list["Batch"]:
        """Return `count` parts whose sizes differ by at most one."""
        parts = zip(*(tensor.tensor_split(count) for tensor in self.tensors), strict=True)
        return [Batch(tensors, self.entries) for tensors in parts]

    def at(self, level: Level, positions: Array | None = None) -> "Batch":
        """Return the batch at a coarser `level`, unrounded. `positions` place its windows."""
        moved, regions = [], windows_at(level, positions, len(self), self.entries)
        for tensor, entry in zip(self.tensors, self.entries, strict=True):
            grid = entry.grid_at(level)
            if grid is not None and tensor.shape[-len(grid) :] != grid:
                if entry.kind == "field" and is_integer(tensor):
                    tensor = tensor.float()
                tensor = resample(tensor, grid, entry.rule_at(level), entry.periodic)
            if grid is not None and regions:
                tensor = torch.stack(crop_each(tensor, regions))
            moved.append(tensor)
        return Batch(tuple(moved), self.entries)

    @property
    def further_inputs(self) -> tuple[Tensor, ...]:
        return self.tensors[1 : self.input_count]

    @property
    def input_count(self) -> int:
        return [entry.role for entry in self.entries].count("input")

    def _given(self, role: Role) -> Any:
        parts: dict[Any, Tensor] = {}
        for place, (tensor, entry) in enumerate(zip(self.tensors, self.entries, strict=True)):
            if entry.role == role:
                parts[place if entry.key is None else entry.key] = tensor
        if isinstance(next(iter(parts)), str):
            return parts
        ordered = tuple(parts[key] for key in sorted(parts))
        is_alone = all(entry.key is None for entry in self.entries if entry.role == role)
        return ordered[0] if is_alone and len(ordered) == 1 else ordered
