"""Random patches of one size, from samples that are large or that differ in size."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from coarsefine.data import checksums, rare_classes
from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case, DatasetCases, open_cases, surveyed
from coarsefine.data.coarse_cases import Coarsening
from coarsefine.data.disk_cache import Key
from coarsefine.data.entry import Entry
from coarsefine.data.fingerprints import of_arrays
from coarsefine.data.regions import BLOCK_CELLS, WHOLE, LazySample, Sample, excerpts
from coarsefine.data.rows import Array, as_tensor, not_finite_error, spaced_rows
from coarsefine.data.samples import Samples
from coarsefine.data.sources import SCAN_SECONDS
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns
from coarsefine.errors import CoarsefineError, DamagedSampleError, format_shape
from coarsefine.grids.level import Grid, Level, scaled
from coarsefine.grids.sliding import mirror_padded
from coarsefine.grids.windows import Region, strides
from coarsefine.runtime.clock import now
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.seeds import derive_seed

PATCH_PADDING = -101
"""The label of padding. It differs from all that mean unlabelled, and the objective hides it."""
CHECKED_CELLS, CHECKED_CELLS_OF_CASE = 2**27, 2**24
"""How much of the data is checked before training."""
LARGEST_BATCH = 4096


class PatchSamples(Samples):
    """Each patch comes from a case that is drawn at random, and only its region is read.

    A case that is smaller than a patch is mirrored to fill it. In the first target those cells are
    marked instead, with `PATCH_PADDING` in a label map and NaN in a field, and the loss leaves them
    out.
    """

    patch: Level
    reads_windows_alone = True
    enough_to_score = 16

    def __init__(
        self,
        cases: Sequence[Case],
        patch: Grid,
        allows_nan: bool = False,
        store: Store | None = None,
        key: Key | None = None,
        kinds: Mapping[str, str] | None = None,
        marks_padding: bool = True,
    ) -> None:
        """With a `store` and a `key`, what a search of the cases finds is saved for later runs.

        Every entry on the grid is cropped, unless `kinds` declares it as "other".
        """
        super().__init__(store)
        self.cases, self.count, self._allows_nan = cases, len(cases), allows_nan
        self._first = first = cases[0]
        self._is_cached: dict[Level, bool] = {}
        """For each level whose patches are cut from coarse cases, whether those are kept."""
        self.entries, self._kinds = first.entries, kinds or {}
        self._on_grid = [
            first.is_on_grid(place) and self._kinds.get(entry.name) != "other"
            for place, entry in enumerate(first.entries)
        ]
        self.reloads_samples = isinstance(cases, DatasetCases) and cases.reloads_samples
        self._surveyed = surveyed(cases)
        for case in self._surveyed:
            case.check_like(first, self._on_grid)
        grids = [case.grid for case in self._surveyed]
        self._key = key.given(self.count, grids) if store and key else None
        whole = Level(first.grid, first.target_grid)
        if any(edge % stride for edge, stride in zip(patch, strides(whole), strict=True)):
            raise CoarsefineError(
                f"The input of {first.name} is {format_shape(first.grid)} and its target "
                f"{format_shape(first.target_grid)}, so only multiples of "
                f"{format_shape(strides(whole))} cover whole target cells. Make patch one of "
                "those, or give the targets the inputs' grid."
            )
        self.patch = Level(patch, scaled(patch, first.grid, first.target_grid))
        may_be_smaller = len(grids) < len(cases) or bool(np.less(grids, patch).any())
        self.pads = marks_padding and may_be_smaller

    def fetch(
        self, rows: Array, level: Level | None = None, positions: Array | None = None
    ) -> Batch:
        """Return a patch of each case. A window is a smaller patch, placed in the whole case."""
        level = level or self.patch
        if positions is None:
            positions = self._draws(int(rows[0]), int(rows[0]), len(rows))
        step = np.array(strides(self.patch))
        extent = scaled(level.shape, level.grid, self.patch.grid)
        extent = tuple((np.ceil(np.divide(extent, step)).astype(int) * step).tolist())
        cases = [self._case(row) for row in rows.tolist()]
        ratio = _stored_ratio(cases, extent, level)
        step = np.lcm(step, ratio)
        corners = self._corners(rows, cases, extent, positions)
        if level.whole in self._is_cached:
            return self._cut(*self._on_level(rows, cases, corners, level), level.shape, ratio)
        batch = self._cut(cases, corners // step * step, extent, ratio)
        if level == self.patch:
            return batch
        target_grid = level.target_grid and scaled(level.shape, level.grid, level.target_grid)
        return self.restricted(batch, Level(level.shape, target_grid, level.rule))

    def _cut(self, cases: list[Case], starts: Array, size: Grid, ratio: Grid) -> Batch:
        """Return a patch of each case. The first input is `ratio` times coarser than the cases."""
        regions = [
            Region(start, size, case.grid)
            for case, start in zip(cases, starts.tolist(), strict=True)
        ]
        columns = [
            self._targets(cases, regions)
            if place == self._first.input_count
            else np.stack(
                [self._part(*one, place, ratio) for one in zip(cases, regions, strict=True)]
            )
            for place in range(len(self.entries))
        ]
        if columns[0].dtype.kind == "f" and not self._allows_nan:
            is_finite = np.isfinite(columns[0]).reshape(len(cases), -1).all(1)
            if not is_finite.all():
                raise not_finite_error(cases[is_finite.argmin()].name, "the inputs")
        return Batch(tuple(map(as_tensor, columns)), self.entries)

    def cache_levels(self, levels: Sequence[Level]) -> None:
        for level in (level.whole for level in levels):
            if level not in self._is_cached and self._has_coarse_cases(level):
                self._is_cached[level] = self._has_room_for(level)

    def _has_coarse_cases(self, level: Level) -> bool:
        """Return whether all cases are at hand, and `level` is a whole number of times coarser."""
        if not isinstance(self.cases, list) or self.patch.target_grid != self.patch.grid:
            return False
        is_lazy = any(isinstance(part, LazySample) for part in self._first.parts)
        is_coarser = level.grid != self.patch.grid
        return is_coarser and not (is_lazy or np.mod(self.patch.grid, level.grid).any())

    def _has_room_for(self, level: Level) -> bool:
        values = sum(math.prod(part.shape) for case in self.cases for part in case.parts)
        size = 4 * values * math.prod(level.grid) / math.prod(self.patch.grid)
        return size * self._cache.machine.size <= self._cache.free_bytes

    def _on_level(
        self, rows: Array, cases: list[Case], corners: Array, level: Level
    ) -> tuple[list[Case], Array]:
        """Return the cases on `level`, and where the patches start in them.

        With room in the cache, a whole case is restricted when it is first needed. Without, only
        the part around each patch is. The patches are the same, so memory never changes a run.
        """
        ratio = np.floor_divide(self.patch.grid, level.grid)
        coarsening = Coarsening(ratio, level.rule, self.entries)
        room = np.maximum(0, coarsening.grids_of(cases) - level.shape)
        starts = np.minimum((corners / ratio).round().astype(int), room)
        with self.resampling:
            if self._is_cached[level.whole]:
                return [
                    self.cached((level.whole, row), partial(coarsening.whole, case), required=True)
                    for row, case in zip(rows.tolist(), cases, strict=True)
                ], starts
            parts = [coarsening.around(*at, level.shape) for at in zip(cases, starts, strict=True)]
        return [part for part, _ in parts], np.array([start for _, start in parts])

    def positions(self, level: Level, seed: int, seen: int, count: int) -> Array:
        return self._draws(derive_seed(seed, "patches", seen), seen, count)

    def at_level(self, batch: Batch, level: Level, seed: int, number: int) -> tuple[Batch, Batch]:
        cases = open_cases(Columns(batch.tensors, batch.entries), "a batch", None)
        kinds, count = {entry.name: entry.kind for entry in batch.entries}, len(batch)
        samples = PatchSamples(cases, self.patch.grid, kinds=kinds, marks_padding=False)
        samples.expect_labels(None, self._ignore_index)
        rows, positions = np.arange(count), samples.positions(level, seed, number * count, count)
        full = samples.fetch(rows, self.patch, positions)
        coarse = full.at(level) if level.window is None else samples.fetch(rows, level, positions)
        return full.map(lambda tensor: tensor.to(batch.inputs.device)), coarse

    def order(self, batch_size: int, seed: int, seen: int) -> Iterator[Array]:
        for first in itertools.count(seen, batch_size):
            draws = self.positions(self.patch, seed, first, batch_size)
            yield (draws[:, 0] * self.count).astype(np.int64)

    def shuffled(
        self, batch_size: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        return self.stream(self.patch, batch_size, seed, 0, group)

    @cached_property
    def epoch_size(self) -> int:
        """As many patches as have the cells of all cases."""
        cells = math.prod(self.patch.grid)
        each = [max(1, math.prod(case.grid) / cells) for case in self._surveyed]
        return round(self.count * float(np.mean(each)))

    @property
    def typical_grid(self) -> Grid:
        return tuple(np.median([case.grid for case in self._surveyed], 0).astype(int).tolist())

    @property
    def largest_batch(self) -> int:
        return max(self.count, LARGEST_BATCH)

    @property
    def reads_ahead(self) -> bool:
        """Cases in memory are cut ahead too, while this thread launches an accelerator's work."""
        return isinstance(self.cases, list) and (self._is_in_files or self._device is not None)

    @property
    def _is_in_files(self) -> bool:
        return isinstance(self._first.inputs, LazySample)

    @property
    def oversamples_rare_classes(self) -> bool:
        return self.entries[self._first.input_count].kind == "label map"

    def set_entries(self, entries: tuple[Entry, ...]) -> None:
        if entries[self._first.input_count].kind == "other":
            raise CoarsefineError(
                "patch is for label maps and fields, and the targets do not lie on a grid. Leave "
                "it out."
            )
        for entry, part, on_grid in zip(entries, self._first.parts, self._on_grid, strict=True):
            if entry.has_coordinates:
                raise CoarsefineError(
                    f"Patches do not move {entry.kind}. Give all samples one shape and use "
                    "method='windows', or give a step of your own."
                )
            if entry.kind != "other" and not on_grid:  # It happens to have the size of a patch.
                raise CoarsefineError(
                    f"The {entry.title} of {self._first.name} is {format_shape(part.shape)}, which "
                    f"is not on the grid of {format_shape(self._first.grid)}. Resample it to that "
                    f"grid, or have it passed on as it is with kinds={{{entry.name!r}: 'other'}}."
                )
        self.entries = entries

    def prepare_sampling(self) -> None:
        """Search the large label maps now, if the result can be saved for later runs."""
        if not (self._key and isinstance(self.cases, list) and self.oversamples_rare_classes):
            return
        # A small map is searched faster than its result is stored, when it is first needed.
        sizes = [math.prod(case.target_grid) for case in self.cases]
        if large := [row for row, size in enumerate(sizes) if size > BLOCK_CELLS]:
            maps, dims = [self.cases[row].targets for row in large], len(self.patch.grid)
            found = rare_classes.search_once(maps, dims, self._ignore_index, self._cache, self._key)
            for row, cells in zip(large, found, strict=True):
                self.cached(("rare", row), partial(rare_classes.by_class, cells), required=True)

    def rare_cells(self, row: int, case: Case) -> list[Array]:
        """Return the coordinates of some cells of each rare class in the case of that `row`."""

        def search() -> list[Array]:
            found = rare_classes.search(case.targets, len(case.grid), self._ignore_index)
            return rare_classes.by_class(found)

        if self.reloads_samples:  # A random transform may have moved the labels.
            return search()
        return self.cached(("rare", row), search, required=True)

    def remembered(self, what: str, find: Callable[[], Any], *settings: object) -> Any:
        if self._key is None:
            return find()
        return self._cache.remembered(self._key.part(what).given(*settings), find)

    def decoded(self) -> Sequence[Case] | None:
        return self.cases if self.loader_batch_size is None else None

    def checksum(self, thorough: bool) -> str | None:
        if not isinstance(self.cases, list):
            return None
        return checksums.of_cases(self.cases, self._on_grid, thorough)

    def fingerprints(self, hashed_values: int) -> Array | None:
        if not isinstance(self.cases, list) or self._is_in_files:
            return None
        places = range(self._first.input_count)
        inputs = [[case.parts[place] for case in self.cases] for place in places]
        return np.add.reduce([of_arrays(samples, hashed_values) for samples in inputs])

    def regions(self, count: int, size: Grid | None = None) -> "PatchSamples":
        cases = []
        for case in (self.cases[row] for row in spaced_rows(self.count, count).tolist()):
            step = np.array(strides(self.patch))
            extent = np.minimum(size or self.patch.grid, case.grid)
            start = (case.grid - extent) // 2 // step * step
            region = Region(start.tolist(), extent.tolist(), case.grid)
            parts = [
                np.asarray(region.crop(part) if on_grid else part[WHOLE])
                for part, on_grid in zip(case.parts, self._on_grid, strict=True)
            ]
            cases.append(Case(parts, case.name, case.entries))
        samples = PatchSamples(cases, self.patch.grid, self._allows_nan, kinds=self._kinds)
        samples.entries = self.entries
        return samples

    def all_targets(self) -> Iterator[Tensor]:
        """Yield blocks of the targets: of all, or of a spread if that would take long."""
        for _, block in self._excerpts(self._first.input_count):
            yield as_tensor(np.array(block))[None]

    def check_finite_inputs(self) -> None:
        for place in range(self._first.input_count):
            self._check_finite(place)

    def check_finite_targets(self, name: str, thorough: bool) -> None:
        self._check_finite(self._first.input_count)

    def _check_finite(self, place: int) -> None:
        """Refuse NaN and infinity in an entry, as far as it is scanned."""
        entry = self.entries[place]
        what = f"{entry.role}s" if entry.key is None else entry.title

        def scan() -> None:
            for case, block in self._excerpts(place):
                if not np.isfinite(block).all():
                    raise not_finite_error(case.name, f"the {what}")

        if self._first.parts[place].dtype.kind == "f" and not self._allows_nan:
            self.remembered(f"{what} searched for NaN", scan)

    def _excerpts(self, place: int) -> Iterator[tuple[Case, Array]]:
        cases, dims, end = self._surveyed, len(self.patch.grid), now() + SCAN_SECONDS
        if not self._on_grid[place]:
            yield from ((case, case.parts[place][WHOLE]) for case in cases)
            return
        for row, block in excerpts([case.parts[place] for case in cases], dims, CHECKED_CELLS):
            yield cases[row], block
        for row in range(self.count if len(cases) < self.count else 0):
            if now() > end:
                return
            case = self._case(row)
            for _, block in excerpts([case.parts[place]], dims, CHECKED_CELLS_OF_CASE):
                yield case, block

    def _case(self, row: int) -> Case:
        case = self.cases[row]
        if self._surveyed is not self.cases:
            case.check_like(self._first, self._on_grid)
        return case

    def _draws(self, seed: int, first: int, count: int) -> Array:
        """Return the random numbers of `count` patches, of which the first has the number `first`.

        Each row has one for the case, for a rare class and for a cell of that, and then one for
        each axis. That for the class is NaN if the patch may lie anywhere.
        """
        draws = np.random.default_rng(seed).random((count, 3 + len(self.patch.grid)))
        draws[np.arange(first, first + count) % rare_classes.EVERY != 0, 1] = math.nan
        return draws

    def _corners(self, rows: Array, cases: list[Case], extent: Grid, draws: Array) -> Array:
        """Return where a patch starts in each of the `cases`, which are those of the `rows`."""
        room = np.maximum(0, np.subtract([case.grid for case in cases], extent))
        corners = draws[:, 3:] * (room + 1)
        seeks_class = ~np.isnan(draws[:, 1]) & room.any(1) & self.oversamples_rare_classes
        for number in np.flatnonzero(seeks_class):
            case = cases[number]
            if classes := self.rare_cells(int(rows[number]), case):
                scale = np.divide(case.grid, case.target_grid)
                corners[number] = rare_classes.corner(classes, draws[number, 1:], extent, scale)
        return np.asarray(corners.clip(0, room), np.int64)

    def _part(self, case: Case, region: Region, place: int, ratio: Grid) -> Array:
        """Return one part of a patch, other than its first target."""
        part = case.parts[place]
        if place == 0:
            return _mirrored(*_stored_level(part, region, ratio))
        if self._on_grid[place]:
            return _mirrored(part, region.on(part.shape[-len(case.grid) :]))
        return part[WHOLE]

    def _targets(self, cases: list[Case], regions: list[Region]) -> Array:
        regions = [one.on(case.target_grid) for case, one in zip(cases, regions, strict=True)]
        patches = [
            np.asarray(region.crop(case.targets)) if self.pads else _mirrored(case.targets, region)
            for case, region in zip(cases, regions, strict=True)
        ]
        try:
            if self._classes is not None:  # One check of them all is far quicker.
                self._check_labels(np.concatenate(patches, axis=None), "A patch")
        except DamagedSampleError:
            for case, patch in zip(cases, patches, strict=True):
                self._check_labels(patch, case.name)
        if not self.pads:
            return np.stack(patches)
        dtype = np.result_type(*{patch.dtype for patch in patches})
        kind = self.entries[self._first.input_count].kind  # It is "other" until the task is known.
        are_labels = kind == "label map" or (kind == "other" and dtype.kind not in "fc")
        dtype = np.promote_types(dtype, np.int32 if are_labels else np.float32)
        size = regions[0].size
        shape = (len(patches), *patches[0].shape[: -len(size)], *size)
        padded = np.full(shape, PATCH_PADDING if are_labels else math.nan, dtype)
        for place, patch in zip(padded, patches, strict=True):
            place[tuple(map(slice, patch.shape))] = patch
        return padded


def _stored_ratio(cases: Sequence[Case], extent: Grid, level: Level) -> Grid:
    """Return the ratio of the coarsest copy that every case's file has and `level` allows."""
    usable = {(1,) * len(extent)}
    lazy = [case.inputs for case in cases if isinstance(case.inputs, LazySample)]
    if len(lazy) == len(cases) and level.shape != extent and level.rule != "decimate":
        for ratio in set.intersection(*(set(inputs.stored_levels) for inputs in lazy)):
            if not np.mod(extent, ratio).any() and (np.divide(extent, ratio) >= level.shape).all():
                usable.add(ratio)
    return max(sorted(usable), key=math.prod)


def _stored_level(sample: Sample, region: Region, ratio: Grid) -> tuple[Sample, Region]:
    """Return the copy of `sample` that is `ratio` times coarser, and the region in its cells."""
    if not isinstance(sample, LazySample) or max(ratio) == 1:
        return sample, region
    coarse = sample.stored_levels[ratio]
    start, size = np.floor_divide([region.start, region.size], ratio).tolist()
    return coarse, Region(start, size, coarse.shape[1:])


def _mirrored(sample: Sample, region: Region) -> Array:
    """Return a region of a sample on the region's grid, mirrored where the sample ends first."""
    cells, dims = np.asarray(region.crop(sample)), len(region.size)
    if cells.shape[-dims:] == tuple(region.size):
        return cells
    channels = cells.reshape(-1, *cells.shape[-dims:])
    return mirror_padded(channels, region.size).reshape(*cells.shape[:-dims], *region.size)
