"""Samples in arrays, in memory or in files, with each level cached."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from coarsefine.data import checksums, rare_classes
from coarsefine.data.batch import Batch
from coarsefine.data.disk_cache import Key
from coarsefine.data.entry import Entry, rules_at, windows_at
from coarsefine.data.fingerprints import TOTAL_VALUES, of_arrays
from coarsefine.data.pyramid import Pyramid
from coarsefine.data.rows import Array, LazyArray, Rows, as_tensor, chunks, spread_together
from coarsefine.data.samples import PART_VALUES, Samples
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns
from coarsefine.grids.level import EntryRule, Grid, Level
from coarsefine.grids.windows import position_of
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.seeds import derive_seed

UPLOAD_BYTES = 2**26


class ArraySamples(Samples):
    is_repeatable = True

    def __init__(
        self, arrays: Sequence[Rows], store: Store | None = None, key: Key | None = None
    ) -> None:
        """`arrays` has one array for each entry of a batch.

        With no `store` nothing is cached, and with no `key` nothing outlives the run.
        """
        super().__init__(store)
        self.arrays, self.count = tuple(arrays), len(arrays[0])
        self._store = store
        names = ("inputs", "targets") if len(arrays) == 2 else map(str, range(len(arrays)))
        self._pyramids = [
            Pyramid(array, store, self.resampling, key and key.part(name))
            for array, name in zip(arrays, names, strict=True)
        ]
        self._resident: Batch | None = None
        """All samples at full resolution, if they are cached on an accelerator."""

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        if level is None:
            return self._from_host(rows, Level(self.arrays[0].shape[2:]))
        if self._resident is not None:
            return self._from_device(self._resident, rows, level, positions)
        is_cached = self._pyramids[0].has_level(level.grid, rules_at(level, self.entries)[0])
        if self._device is not None and level.window is None and not is_cached:
            return self.restricted(self.fetch(rows), level)
        return self._from_host(rows, level, positions)

    @property
    def reads_ahead(self) -> bool:
        inputs = self.arrays[0]
        if self._resident is not None:
            return False
        if isinstance(inputs, LazyArray):
            return inputs.in_files
        return self._store is not None and inputs.nbytes > self._store.free_bytes > 0

    def set_entries(self, entries: tuple[Entry, ...]) -> None:
        self.entries = entries
        for pyramid, entry in zip(self._pyramids, entries, strict=True):
            pyramid.periodic = entry.periodic

    def all_targets(self) -> Iterator[Tensor]:
        targets = self.arrays[[entry.role for entry in self.entries].index("target")]
        if isinstance(targets, LazyArray) and targets.dtype.kind == "f":
            return super().all_targets()
        return (as_tensor(np.array(chunk)) for chunk in chunks(targets))

    def excerpt(self) -> list[Array]:
        return spread_together(self.arrays)

    def decoded(self) -> Columns:
        return Columns(self.arrays, self.entries)

    def checksum(self, thorough: bool) -> str:
        return "-".join(checksums.of_array(array, thorough) for array in self.arrays)

    def fingerprints(self, hashed_values: int) -> Array | None:
        inputs = [x for x, e in zip(self.arrays, self.entries, strict=True) if e.role == "input"]
        if isinstance(inputs[0], LazyArray) and inputs[0].size > TOTAL_VALUES:
            return None
        return np.add.reduce([of_arrays(array, hashed_values) for array in inputs])

    def cache_levels(self, levels: Sequence[Level]) -> None:
        for place, pyramid in enumerate(self._pyramids):
            wanted = [self._restrictions(level)[place] for level in levels]
            if self._resident is None:
                pyramid.cache_levels(wanted)

    def close(self) -> None:
        self._resident = None
        for pyramid in self._pyramids:
            pyramid.close()

    def save_level(self, level: Level) -> bool:
        """Make all of a coarse level for later runs. Return whether it had room."""
        return all(
            pyramid.save_level(grid, rule)
            for pyramid, (grid, rule) in zip(self._pyramids, self._restrictions(level), strict=True)
            if grid
        )

    def lacks_room_for(self, level: Level) -> bool:
        size = self.bytes_at(level)
        return size > 0 and not self._cache.has_room(size)

    def move_to(self, device: torch.device, room: int) -> None:
        """Every level is made from the finest, so all the memory that is needed is taken now."""
        super().move_to(device, room)
        first = self.peek(1)
        if (size := self.count * first.nbytes) > room:
            return
        first = first.map(lambda x: to_device(x, device))
        self._resident = first.map(lambda x: x.new_empty((self.count, *x.shape[1:])))
        step = max(1, UPLOAD_BYTES * self.count // size)
        for start in range(0, self.count, step):
            part = self.fetch(np.arange(start, min(start + step, self.count)))
            for whole, values in zip(self._resident.tensors, part.tensors, strict=True):
                whole[start : start + step] = to_device(values, device)

    def rehearsal(
        self, level: Level, count: int, move: Callable[[Samples], None]
    ) -> Callable[[], Batch]:
        """Two samples stand in for all, and are cached or kept on the device if all will be."""
        is_cached = self._store is not None and not self.lacks_room_for(level)
        arrays = [tensor.numpy() for tensor in self.peek(2).tensors]
        few = ArraySamples(arrays, Store() if is_cached else None)
        few.set_entries(self.entries)
        move(few)
        few.cache_levels([level])
        return partial(few.fetch, np.arange(count) % 2, level, few.positions(level, 0, 0, count))

    def _on_rare_classes(
        self, rows: Array, level: Level, positions: Array, seed: int, numbers: Array
    ) -> Array:
        place = sum(entry.role == "input" for entry in self.entries)
        if place == len(self.entries) or self.entries[place].kind != "label map":
            return positions
        if math.prod(self.arrays[place].shape[1 : -len(level.grid)]) > 1:  # A mask for each class.
            return positions
        own_grid, rule = self._restrictions(level)[place]
        grid, moved = own_grid or level.grid, positions.copy()

        def search(row: int) -> list[Array]:
            labels = self._pyramids[place].fetch(np.array([row]), grid, rule)
            found = rare_classes.search(labels[0].numpy(), len(grid), self._ignore_index)
            return rare_classes.by_class(found)

        for index in np.flatnonzero(numbers % rare_classes.EVERY == 0):
            row = int(rows[index])
            if classes := self.cached(("rare", grid, row), partial(search, row)):
                generator = np.random.default_rng(derive_seed(seed, "rare", int(numbers[index])))
                draws, scale = generator.random(2 + len(grid)), np.divide(level.grid, grid)
                corner = rare_classes.corner(classes, draws, level.shape, scale)
                moved[index] = position_of(level, corner, self.entries[0].periodic)
        return moved

    def _from_device(
        self, resident: Batch, rows: Array, level: Level, positions: Array | None
    ) -> Batch:
        index = to_device(torch.from_numpy(rows), resident.inputs.device)
        step, parts = max(1, PART_VALUES // resident.inputs[0].numel()), []
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            places = None if positions is None else positions[some]
            parts.append(self.restricted(resident[index[some]], level, places))
        return parts[0] if len(parts) == 1 else Batch.concatenate(parts)

    def bytes_at(self, level: Level) -> int:
        if self._store is None or level.grid == self.arrays[0].shape[2:]:
            return 0
        parts = zip(self._pyramids, self._restrictions(level), strict=True)
        return sum(pyramid.bytes_at(grid, rule) for pyramid, (grid, rule) in parts)

    def _restrictions(self, level: Level) -> list[tuple[Grid | None, EntryRule]]:
        """Return each entry's grid at `level`, and the rule that takes it there."""
        grids = [entry.grid_at(level) for entry in self.entries]
        return list(zip(grids, rules_at(level, self.entries), strict=True))

    def _from_host(self, rows: Array, level: Level, positions: Array | None = None) -> Batch:
        tensors, windows = [], windows_at(level, positions, len(rows), self.entries)
        for pyramid, (grid, rule) in zip(self._pyramids, self._restrictions(level), strict=True):
            tensors.append(pyramid.fetch(rows, grid, rule, windows if grid else None))
        full = self.arrays[0].shape[2:]
        return Batch(tuple(tensors), self.entries).following(full, level, windows)
