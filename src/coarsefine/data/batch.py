"""A batch: the tensors of some samples, from the source to the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.entry import Entry, Role, pair_entries, rules_at, windows_at
from coarsefine.data.forms import Form, padded_cat, unpadded
from coarsefine.data.rows import Array
from coarsefine.grids import coordinates
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.resample import is_integer, resample
from coarsefine.grids.windows import Region, crop_each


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
        entries = batches[0].entries
        joins = (padded_cat if entry.is_ragged else torch.cat for entry in entries)
        return cls(tuple(join(part) for join, part in zip(joins, columns, strict=True)), entries)

    @staticmethod
    def stack(samples: Sequence["Batch"]) -> "Batch":
        """Return the batch of samples that have no axis for samples."""
        return Batch.concatenate([sample.map(lambda tensor: tensor[None]) for sample in samples])

    @property
    def form(self) -> Form | None:
        return self.entries[0].form

    @property
    def given(self) -> Any:
        """The whole batch in the structure in which the user gave it."""
        if self.form is None:
            return self.given_inputs, self.given_targets
        return self.form.given(self.tensors)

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
        """The targets in the form in which the user gave them, or else the whole batch."""
        if (form := self.form) is None:
            return self._given("target")
        return form.split(self.given)[1] if form.split else self.given

    @property
    def given_inputs(self) -> Any:
        """The inputs in the form in which the user gave them.

        If a step's batch has only one input, or no targets, that is the entry that has the grid.
        """
        if (form := self.form) is None:
            return self._given("input")
        tensors_of_first = 2 if self.entries[0].is_ragged else 1  # The second has its shapes.
        if form.split and self.input_count > tensors_of_first:
            inputs = form.split(self.given)[0]
            return tuple(inputs) if isinstance(inputs, list) else inputs
        if self.is_uneven:
            return [sample.inputs[0] for sample in self.samples()]
        return self.inputs

    @property
    def is_uneven(self) -> bool:
        """Whether the samples may differ in size."""
        return self.entries[0].nominal is not None

    @property
    def grid(self) -> Grid:
        return self.entries[0].nominal or tuple(self.inputs.shape[2:])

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
        if self.is_uneven:
            parts = []
            for row, sample in enumerate(self.samples()):
                own = scaled(sample.grid, self.grid, level.grid)
                window = level.window and tuple(map(min, level.window, own))
                place = None if positions is None else positions[row : row + 1]
                parts.append(sample.at(Level(own, None, level.rule, window), place))
            return Batch.of_samples(parts, level.shape)
        moved, regions = [], windows_at(level, positions, len(self), self.entries)
        rules = rules_at(level, self.entries)
        for tensor, entry, rule in zip(self.tensors, self.entries, rules, strict=True):
            grid = entry.grid_at(level)
            if grid is not None and tensor.shape[-len(grid) :] != grid:
                if entry.kind == "field" and is_integer(tensor):
                    tensor = tensor.float()
                tensor = resample(tensor, grid, rule, entry.periodic)
            if grid is not None and regions:
                tensor = torch.stack(crop_each(tensor, regions))
            moved.append(tensor)
        return Batch(tuple(moved), self.entries).following(self.grid, level, regions)

    def following(self, before: Grid, level: Level, regions: Sequence[Region] | None) -> "Batch":
        """Move what has no grid, once the rest has gone from the grid `before` to `level`.

        Of ragged boxes and points, those that a window does not show are dropped.
        """
        tensors, dims = list(self.tensors), len(before)
        shown: dict[int | None, Tensor] = {}
        for place, entry in enumerate(self.entries):
            if entry.on_grid and entry.is_ragged:
                tensors[place + 1] = tensors[place + 1].clone()
                tensors[place + 1][:, -dims:] = torch.tensor(tensors[place].shape[-dims:])
            if not entry.has_coordinates:
                continue
            if regions and regions[0].wraps:
                raise ValueError("boxes and points cannot follow a window that wraps around")
            scale = [new / old for new, old in zip(level.grid, before, strict=True)]
            starts = -torch.tensor([region.start for region in regions]) if regions else None
            tensors[place] = coordinates.mapped(tensors[place], entry.kind, scale, starts)
            if regions:
                cut = coordinates.clipped(tensors[place], entry.kind, level.shape)
                tensors[place], shown[place] = cut
        for place, entry in enumerate(self.entries):
            if entry.objects in shown:
                rows = _kept_rows(tensors[place], tensors[place + 1], shown[entry.objects])
                tensors[place : place + 2] = rows
        return Batch(tuple(tensors), self.entries)

    def samples(self) -> list["Batch"]:
        """Return each sample as a batch of its own, with no padding."""
        entries = self.entries[0]._replace(nominal=None), *self.entries[1:]
        found = []
        for row in range(len(self)):
            tensors = [tensor[row : row + 1] for tensor in self.tensors]
            for place in (n for n, entry in enumerate(entries) if entry.is_ragged):
                tensors[place] = unpadded(tensors[place], tensors[place + 1][0].tolist())
            found.append(Batch(tuple(tensors), entries))
        return found

    @classmethod
    def of_samples(cls, samples: Sequence["Batch"], nominal: Grid) -> "Batch":
        """Undo `samples`, for a batch that is to count as being on the grid `nominal`."""
        first, *rest = samples[0].entries
        return cls(cls.concatenate(samples).tensors, (first._replace(nominal=nominal), *rest))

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


def _kept_rows(padded: Tensor, shapes: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return a ragged entry with only the `kept` rows of each sample, and its new shapes."""
    count = min(padded.shape[1], kept.shape[1])
    kept = kept[:, :count] & (torch.arange(count, device=kept.device) < shapes[:, :1])
    order = (~kept).int().argsort(dim=1, stable=True)
    moved = padded[torch.arange(len(kept), device=kept.device)[:, None], order]
    return moved, torch.cat([kept.sum(1, keepdim=True), shapes[:, 1:]], 1)
