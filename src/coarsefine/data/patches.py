"""Random patches of one size, from samples that are large or that differ in size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from coarsefine.data import rare_classes
from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case, DatasetCases, surveyed
from coarsefine.data.disk_cache import Key
from coarsefine.data.fingerprints import of_arrays
from coarsefine.data.regions import BLOCK_CELLS, LazySample, excerpts
from coarsefine.data.rows import Array, as_tensor, not_finite_error, spaced_rows
from coarsefine.data.samples import SCAN_SECONDS, Samples
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, DamagedSampleError, format_shape
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.sliding import mirror_padded
from coarsefine.grids.windows import box, strides
from coarsefine.runtime.clock import now
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed

PATCH_PADDING = -101
"""The label of padding. It differs from all that mean unlabelled, and the objective hides it."""
RARE_EVERY = 3
"""Every so many patches of a label map, one lies on a rare class."""
JITTER = 0.25
"""That class is up to this share of the edge from the patch's middle, or a model would learn it."""
CHECKED_CELLS, CHECKED_CELLS_OF_CASE = 2**27, 2**24
"""How much of the data is checked before training."""
LARGEST_BATCH = 4096


class _Draw(NamedTuple):
    """A patch's random numbers, each in [0, 1)."""

    case: float
    rare_class: float
    cell: float
    place: Array
    """One for each axis."""


class PatchSamples(Samples):
    """Each patch comes from a case that is drawn at random, and only its region is read.

    A case that is smaller than a patch is padded: its inputs by mirroring, a label map with
    `PATCH_PADDING`, and a field with NaN. The loss leaves those cells out.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        patch: Grid,
        allows_nan: bool = False,
        store: Store | None = None,
        key: Key | None = None,
    ) -> None:
        """With a `store` and a `key`, what a search of the cases finds is kept for later runs."""
        super().__init__()
        self.cases, self.count, self._allows_nan = cases, len(cases), allows_nan
        self._first = first = cases[0]
        self._classes: int | None = None
        self._ignore_index = PATCH_PADDING
        self._rare_cells: dict[int, list[Array]] = {}
        self.loads_whole_cases = isinstance(cases, DatasetCases) and cases.loads_again
        self._surveyed = surveyed(cases)
        for case in self._surveyed:
            self._check(case)
        grids = [case.grid for case in self._surveyed]
        self._kept = (store, key.given(self.count, grids)) if store and key else None
        whole = Level(first.grid, first.target_grid)
        if any(edge % stride for edge, stride in zip(patch, strides(whole), strict=True)):
            raise CoarsefineError(
                f"The input of {first.name} is {format_shape(first.grid)} and its target "
                f"{format_shape(first.target_grid)}, so only multiples of "
                f"{format_shape(strides(whole))} cover whole target cells. Make patch one of "
                "those, or give the targets the inputs' grid."
            )
        self._target_patch = scaled(patch, first.grid, first.target_grid)
        self.patch = Level(patch, self._target_patch)
        self.pads = len(self._surveyed) < len(cases) or any(
            np.less(case.grid, patch).any() for case in cases
        )

    @cached_property
    def epoch_size(self) -> int:
        """As many patches as have the cells of all cases."""
        cells = math.prod(self.patch.grid)
        each = [max(1, math.prod(case.grid) / cells) for case in self._surveyed]
        return round(self.count * float(np.mean(each)))

    @property
    def largest_batch(self) -> int:
        return max(self.count, LARGEST_BATCH)

    @property
    def reads_ahead(self) -> bool:
        return isinstance(self.cases, list) and isinstance(self._first.inputs, LazySample)

    @property
    def has_label_maps(self) -> bool:
        return self.entries[1].kind == "label map"

    def expect_labels(self, classes: int | None, ignore_index: int) -> None:
        self._classes, self._ignore_index = classes, ignore_index

    def find_rare_classes(self) -> None:
        """Search the large label maps now, if the result can be kept for later runs."""
        if self._kept and isinstance(self.cases, list) and self.has_label_maps:
            # A small map is searched faster than its result is stored, when it is first needed.
            large = {
                row: case.targets
                for row, case in enumerate(self.cases)
                if math.prod(case.target_grid) > BLOCK_CELLS
            }
            if maps := list(large.values()):
                found = rare_classes.search_once(
                    maps, len(self.patch.grid), self._ignore_index, *self._kept
                )
                self._rare_cells |= zip(large, map(rare_classes.by_class, found), strict=True)

    def rare_cells(self, row: int, case: Case) -> list[Array]:
        """Return the coordinates of some cells of each rare class in the case of that `row`."""
        if (cells := self._rare_cells.get(row)) is None:
            found = rare_classes.search(case.targets, len(case.grid), self._ignore_index)
            cells = rare_classes.by_class(found)
            # Labels that are loaded anew may have been moved by a random transform.
            if not self.loads_whole_cases:
                self._rare_cells[row] = cells
        return cells

    def remembered(self, what: str, find: Callable[[], Any], *settings: object) -> Any:
        if self._kept is None:
            return find()
        store, key = self._kept
        return store.remembered(key.part(what).given(*settings), find)

    def fingerprints(self, hashed_values: int) -> Array | None:
        if not isinstance(self.cases, list) or self.reads_ahead:
            return None
        return of_arrays([case.inputs for case in self.cases], hashed_values)

    def peek(self, count: int) -> Batch:
        rows = np.resize(spaced_rows(self.count, count), count)
        return self._batch(self.patch, rows, self._draws(0, count), first=0)

    def stream(
        self,
        level: Level,
        batch_size: int,
        seed: int,
        seen: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Batch]:
        shard = group.shard(batch_size)

        def batch(first: int) -> Batch:
            draws = self._draws(derive_seed(seed, "patches", first), batch_size)[shard]
            rows = np.array([int(draw.case * self.count) for draw in draws])
            return self._batch(level, rows, draws, first + shard.start)

        return self._batches(batch, itertools.count(seen, batch_size))

    def ordered(
        self, batch_size: int, most: int | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """Yield one patch of each case. Evaluation slides windows over `cases` instead."""
        rows = spaced_rows(self.count, most or self.count)
        rows, step = rows[group.shard(len(rows))], group.largest_shard(batch_size)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            yield self._batch(self.patch, some, self._draws(start, len(some)), start)

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        return self.stream(self.patch, batch_size, seed, 0, group)

    def of_one_patch(self) -> "PatchSamples":
        """Return samples with one small case, to try the evaluation quickly."""
        first = self._first
        inputs = np.asarray(first.inputs[box([0] * len(first.grid), self.patch.grid)])
        targets = np.asarray(first.targets[box([0] * len(first.grid), self._target_patch)])
        samples = PatchSamples(
            [Case(inputs, targets, first.name)], self.patch.grid, self._allows_nan
        )
        samples.entries = self.entries
        return samples

    def all_targets(self) -> Iterator[Tensor]:
        """Yield blocks of the targets: of all, or of a spread if that would take long."""
        for _, block in self._excerpts("targets"):
            yield as_tensor(np.array(block))[None]

    def check_finite(self, role: str) -> None:
        """Refuse NaN and infinity in the "inputs" or the "targets", as far as they are scanned."""

        def scan() -> None:
            for case, block in self._excerpts(role):
                if not np.isfinite(block).all():
                    raise not_finite_error(case.name, f"the {role}")

        if getattr(self._first, role).dtype.kind == "f" and not self._allows_nan:
            self.remembered(f"{role} searched for NaN", scan)

    def _excerpts(self, role: str) -> Iterator[tuple[Case, Array]]:
        cases, end = self._surveyed, now() + SCAN_SECONDS
        parts = [getattr(case, role) for case in cases]
        for row, block in excerpts(parts, len(self.patch.grid), CHECKED_CELLS):
            yield cases[row], block
        for row in range(self.count if len(cases) < self.count else 0):
            if now() > end:
                return
            case = self.cases[row]
            for _, block in excerpts([getattr(case, role)], len(case.grid), CHECKED_CELLS_OF_CASE):
                yield case, block

    def _draws(self, seed: int, count: int) -> list[_Draw]:
        rows = np.random.default_rng(seed).random((count, 3 + len(self.patch.grid)))
        return [_Draw(row[0], row[1], row[2], row[3:]) for row in rows]

    def _batch(self, level: Level, rows: Array, draws: list[_Draw], first: int) -> Batch:
        """Return a patch of each case in `rows`. `first` is the number of the first patch."""
        step = np.array(strides(self.patch))
        extent = scaled(level.shape, level.grid, self.patch.grid)
        extent = tuple((np.ceil(np.divide(extent, step)).astype(int) * step).tolist())
        cases = [self._check(self.cases[row]) for row in rows.tolist()]
        ratio = _stored_ratio(cases, extent, level)
        step = np.lcm(step, ratio)
        pairs = []
        for number, (row, case, draw) in enumerate(zip(rows, cases, draws, strict=True), first):
            on_rare_class = number % RARE_EVERY == 0
            corner = self._corner(int(row), case, extent, draw, on_rare_class) // step * step
            inputs = _inputs(case, corner, extent, ratio)
            if inputs.dtype.kind == "f" and not (self._allows_nan or np.isfinite(inputs).all()):
                raise not_finite_error(case.name, "the inputs")
            pairs.append((inputs, self._targets(case, corner, extent)))
        parts = (as_tensor(np.stack(column)) for column in zip(*pairs, strict=True))
        target_grid = level.target_grid and scaled(level.shape, level.grid, level.target_grid)
        batch, wanted = (
            Batch(tuple(parts), self.entries),
            Level(level.shape, target_grid, level.rule),
        )
        return batch if level == self.patch else self.restricted(batch, wanted)

    def _corner(
        self, row: int, case: Case, extent: Grid, draw: _Draw, on_rare_class: bool
    ) -> Array:
        """Return where a patch starts in the case of that `row`."""
        room = np.maximum(0, np.subtract(case.grid, extent))
        corner = draw.place * (room + 1)
        may_move = room.any() and self.has_label_maps
        if on_rare_class and may_move and (classes := self.rare_cells(row, case)):
            cells = classes[int(draw.rare_class * len(classes))]
            cell = cells[int(draw.cell * len(cells))] * np.divide(case.grid, case.target_grid)
            corner = cell - np.multiply(extent, 0.5 + JITTER * (2 * draw.place - 1))
        return np.asarray(corner.clip(0, room), np.int64)

    def _targets(self, case: Case, corner: Array, extent: Grid) -> Array:
        start = corner * case.target_grid // case.grid
        size = scaled(extent, self.patch.grid, self._target_patch)
        targets = np.asarray(case.targets[box(start.tolist(), size)])
        if self._classes is not None:  # Of much data, only a part was checked before training.
            outside = (targets < 0) | (targets >= self._classes)
            if outside.any() and len(wrong := np.setdiff1d(targets[outside], self._ignore_index)):
                raise DamagedSampleError(
                    f"{case.name} has the label {wrong[-1]:g}, but the classes are numbered 0 to "
                    f"{self._classes - 1}. Renumber its labels, or remove it."
                )
        return self._padded(targets, size)

    def _padded(self, targets: Array, grid: Grid) -> Array:
        if not self.pads:
            return targets
        kind = self.entries[1].kind  # It is "other" until the task is known.
        are_labels = kind == "label map" or (kind == "other" and targets.dtype.kind not in "fc")
        fill = PATCH_PADDING if are_labels else math.nan
        dtype = np.promote_types(targets.dtype, np.int32 if are_labels else np.float32)
        padded = np.full((*targets.shape[: -len(grid)], *grid), fill, dtype)
        padded[box([0] * len(grid), targets.shape[-len(grid) :])] = targets
        return padded

    def _check(self, case: Case) -> Case:
        """Return `case` if it differs from the first only in size."""
        first, dims = self._first, len(self._first.grid)
        if (
            len(case.grid) != dims
            or case.inputs.shape[0] != first.inputs.shape[0]
            or case.targets.shape[:-dims] != first.targets.shape[:-dims]
        ):
            rule = "Give all samples the same channels and axes."
        elif (
            np.multiply(case.grid, first.target_grid) != np.multiply(first.grid, case.target_grid)
        ).any():
            rule = "Give each target the grid of its input."
        else:
            return case
        ours, theirs = (
            f"{format_shape(one.inputs.shape)} with a target of {format_shape(one.targets.shape)}"
            for one in (case, first)
        )
        raise CoarsefineError(f"{case.name} is {ours}, but {first.name} is {theirs}. {rule}")


def _stored_ratio(cases: Sequence[Case], extent: Grid, level: Level) -> Grid:
    """Return the ratio of the coarsest copy that every case's file has and `level` allows."""
    usable = {(1,) * len(extent)}
    lazy = [case.inputs for case in cases if isinstance(case.inputs, LazySample)]
    if len(lazy) == len(cases) and level.shape != extent and level.rule != "decimate":
        for ratio in set.intersection(*(set(inputs.stored_levels) for inputs in lazy)):
            if not np.mod(extent, ratio).any() and (np.divide(extent, ratio) >= level.shape).all():
                usable.add(ratio)
    return max(sorted(usable), key=math.prod)


def _inputs(case: Case, corner: Array, extent: Grid, ratio: Grid) -> Array:
    source, size = case.inputs, np.floor_divide(extent, ratio).tolist()
    if isinstance(source, LazySample) and max(ratio) > 1:
        source = source.stored_levels[ratio]
    inputs = np.asarray(source[box((corner // ratio).tolist(), size)])
    return mirror_padded(inputs, size)
