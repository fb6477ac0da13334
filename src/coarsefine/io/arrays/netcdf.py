"""Some variables of one NetCDF file, as samples that are read when they are needed."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.data.rows import (
    Array,
    LazyArray,
    Slices,
    check_sample_count,
    first_not_finite,
    not_finite_error,
)
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.arrays.naming import listing
from coarsefine.io.arrays.netcdf_dimensions import Roles, coordinates, directed, undirected
from coarsefine.io.arrays.netcdf_validity import invalid, may_be_invalid
from coarsefine.io.formats.common import extra, reading, written_by_name

Dataset = Any
"""xarray's, which is imported only when a file needs it."""
FILL_VALUES = "_FillValue", "missing_value"
SMALL = 2**20
"""Labels or vectors with up to this many values are kept in memory."""
REMEDY = "Copy it again, or remove it."


@dataclass(frozen=True)
class Variables:
    """A sample is a value of the variables at each point of the dimensions in `samples`."""

    dataset: Dataset
    """As it is stored, with values that are not yet unpacked."""
    path: Path
    names: list[str]
    samples: list[str]
    roles: Roles
    unpacks: bool
    are_labels: bool = False

    @cached_property
    def grid(self) -> list[str]:
        return undirected(self.roles["grid"])

    @cached_property
    def flips(self) -> dict[str, slice]:
        """The dimensions whose coordinates the file stores in the other direction."""
        wanted = [*self.roles["channels"], *self.roles["grid"]]
        names = [name for name in undirected(wanted) if name in self.dataset.coords]
        stored = zip(names, directed(self.dataset, names), strict=True)
        return {name: slice(None, None, -1) for name, own in stored if own not in wanted}

    @cached_property
    def channel_orders(self) -> dict[str, list[int]]:
        """Where the file has each channel, along the dimensions whose coordinates are known."""
        found = {}
        for name in undirected(self.roles["channels"]):
            wanted, own = self.roles.get(f"{name}="), coordinates(self.dataset, name)
            if wanted and own and sorted(own) != sorted(wanted):
                raise CoarsefineError(
                    f"The channels in {self.path} have the {name} {', '.join(own)}, but the "
                    f"model's have {', '.join(wanted)}. Save the file with just those."
                )
            if wanted and own and len(set(own)) == len(own):
                found[name] = [*map(own.index, wanted)]
        return found

    @cached_property
    def variables(self) -> list[Any]:
        """Each with its values unpacked."""
        dataset = self.dataset[self.names].copy()
        for name in FILL_VALUES if self.are_labels else ():  # Labels stay whole numbers.
            dataset[self.names[0]].attrs.pop(name, None)
        with warnings.catch_warnings(action="ignore"):  # They are about odd attributes.
            dataset = extra("xarray", self.path).decode_cf(
                dataset, mask_and_scale=self.unpacks, decode_times=False, decode_timedelta=False
            )
        return self._arranged(dataset)

    @cached_property
    def checked(self) -> list[Any]:
        """Each as it is stored if its cells must be checked for validity, and otherwise None."""
        stored = self._arranged(self.dataset[self.names])
        return [one if self.unpacks and may_be_invalid(one) else None for one in stored]

    def _arranged(self, dataset: Dataset) -> list[Any]:
        """Return each with its axes in order: those of the samples, of channels, and the grid."""
        dataset = dataset.isel({**self.flips, **self.channel_orders}, missing_dims="ignore")
        order = *self.samples, ..., *undirected(self.roles["channels"]), *self.grid
        found = [dataset[n].variable.transpose(*order, missing_dims="ignore") for n in self.names]
        with reading(self.path, REMEDY):
            return [one.load() if one.size <= SMALL and not self.grid else one for one in found]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(self.dataset.sizes[name] for name in self.samples)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """That of a sample. Labels have no axis for channels."""
        grid = [self.dataset.sizes[name] for name in self.grid]
        others = (
            [n for d, n in x.sizes.items() if d not in (*self.samples, *self.grid)]
            for x in self.variables
        )
        channels = sum(map(math.prod, others))
        return (*grid,) if self.are_labels else (channels, *grid)

    @cached_property
    def dtype(self) -> np.dtype:
        dtype = np.result_type(*(variable.dtype for variable in self.variables))
        if not self.are_labels and any(one is not None for one in self.checked):
            return np.dtype("f4")
        return np.dtype({"f": "f4", **dict.fromkeys("OSU", "U256")}.get(dtype.kind, dtype.name))

    @cached_property
    def ignore_index(self) -> int | None:
        attributes = self.dataset[self.names[0]].attrs if self.are_labels else {}
        fills = (attributes[name] for name in FILL_VALUES if name in attributes)
        fill = np.ravel(next(fills, math.nan))[0]
        # The cast is for bytes that a file of version 3 marks as unsigned.
        if np.isfinite(fill):
            return int(fill.astype(self.dtype))
        if not self.are_labels or not self.grid or (stored := self.checked[0]) is None:
            return None
        with reading(self.path, REMEDY):
            parts = (part.values for part in (stored if self.samples else [stored]))
            if not any(invalid(stored, cells, cells).any() for cells in parts):
                return None
        return int(np.iinfo(self.dtype).max) if self.dtype.kind == "u" else -1

    def region(self, row: int, parts: Slices) -> Array:
        """Return a part of one sample, given a slice for each of its axes."""
        box = dict(zip(self.grid, parts[len(parts) - len(self.grid) :], strict=True))
        edges = {name: len(range(self.dataset.sizes[name])[part]) for name, part in box.items()}
        where = {**dict(zip(self.samples, np.unravel_index(row, self.counts), strict=True)), **box}

        def channels_of(variable: Any) -> Array:
            # One that lacks a dimension, as the height of the land lacks time, is repeated.
            part = variable.isel(where, missing_dims="ignore")
            sizes = {name: size for name, size in part.sizes.items() if name not in box} | edges
            return np.reshape(part.set_dims(sizes).values, (-1, *edges.values()))

        def valid_channels_of(variable: Any, stored: Any) -> Array:
            cells, fill = channels_of(variable), self.ignore_index if self.are_labels else math.nan
            if stored is None or fill is None:
                return cells
            return np.where(invalid(stored, channels_of(stored), cells), fill, cells)

        with reading(self.path, REMEDY):
            each = [*map(valid_channels_of, self.variables, self.checked)]
        cells = np.concatenate(each).astype(self.dtype)
        return np.asarray(cells[0] if self.are_labels else cells[parts[0]])

    def as_stored(self, result: Array) -> Array:
        """Return a map for one sample with its axes in the file's order and direction."""
        lead = result.ndim - len(self.grid)
        turned = np.flip(
            result, tuple(lead + n for n, d in enumerate(self.grid) if d in self.flips)
        )
        stored = [d for d in dimensions_of(self.dataset, self.path, self.names) if d in self.grid]
        axes = *range(lead), *(lead + self.grid.index(name) for name in stored)
        return np.ascontiguousarray(turned.transpose(axes))

    def value_of_each_sample(self, name: str | None) -> Array | None:
        """Return a variable or a coordinate, or a part of a date such as time.year, for --group."""
        if name is None or name.partition(".")[0] not in self.dataset.variables:
            return None
        with reading(self.path, "Check --group."):
            dated = extra("xarray", self.path).decode_cf(self.dataset, mask_and_scale=False)
            values = dated[name].variable
            if set(values.dims) - set(self.samples):
                raise ValueError(f"{name} has several values for one sample")
            sizes = dict(zip(self.samples, self.counts, strict=True))
            return np.asarray(values.set_dims(sizes).values).astype(str).ravel()

    def labels(self) -> list[str]:
        """Return each sample's number in the file, or nothing for a file that is one sample."""
        return [*map(str, range(self.count))] if self.samples else [""]


def open_file(path: Path) -> Dataset:
    xarray = extra("xarray", path)
    extra("netCDF4", path)
    with reading(path, REMEDY):
        return xarray.open_dataset(
            path, engine="netcdf4", cache=False, mask_and_scale=False, decode_times=False
        )


def dimensions_of(dataset: Dataset, path: Path, names: Sequence[str]) -> dict[str, int]:
    """Return the sizes of these variables' dimensions, in the order of the one that has most."""
    if lacking := [name for name in names if name not in dataset.variables]:
        raise CoarsefineError(
            f"There is no {lacking[0]} in {path}, which holds: {listing(dataset.data_vars)}. Check "
            "--input-key and --target-key."
        )
    variables = sorted((dataset[name] for name in names), key=lambda one: -one.ndim)
    return {name: size for one in variables for name, size in one.sizes.items()}


def inputs_of(
    dataset: Dataset, path: Path, names: list[str], roles: Roles, unpacks: bool
) -> Variables:
    """Return the inputs. Each dimension that has no role in a sample counts the samples."""
    given, own = (
        dimensions_of(dataset, path, names),
        undirected([*roles["channels"], *roles["grid"]]),
    )
    if not (roles["grid"] and set(own) <= given.keys()):
        raise CoarsefineError(
            f"The inputs in {path} have the dimensions ({', '.join(given)}), but a sample needs "
            f"{', '.join(own) or 'one for its grid'}. Check --input-key, or rename them."
        )
    return Variables(dataset, path, names, [d for d in given if d not in own], roles, unpacks)


def targets_of(inputs: Variables, names: list[str], task: object) -> Variables:
    """Return the targets that go with `inputs`. A single variable of whole numbers holds labels."""
    dataset, grid = inputs.dataset, inputs.roles["grid"]
    wanted = dimensions_of(dataset, inputs.path, names)
    others = [d for d in wanted if d not in (*inputs.samples, *inputs.grid) and wanted[d] > 1]
    if not set(inputs.grid) <= wanted.keys():
        # They are a vector, or lie on a grid of their own, which must run the same way.
        own = others[-len(grid) :] if len(others) >= len(grid) > 1 else []
        grid = ["-" * a.startswith("-") + b for a, b in zip(grid, own, strict=False)]
    others = [d for d in others if d not in undirected(grid)]
    shared = dict(zip(undirected(inputs.roles["channels"]), inputs.roles["channels"], strict=True))
    stored = dataset[names[0]]
    is_whole = stored.dtype.kind != "f" and not {"scale_factor", "add_offset"} & stored.attrs.keys()
    may_be_labels = task in ("classify", "segment") or (task is None and is_whole)
    return replace(
        inputs,
        names=names,
        roles=inputs.roles | {"channels": [shared.get(n, n) for n in others], "grid": grid},
        are_labels=may_be_labels and len(names) == 1 and not others,
    )


def check_alike(files: Sequence[Variables]) -> None:
    first = files[0]
    for other in files:
        if (other.shape, other.are_labels) != (first.shape, first.are_labels):
            raise CoarsefineError(
                f"A sample of {', '.join(other.names)} is {format_shape(other.shape)} in "
                f"{other.path}, but {format_shape(first.shape)} in {first.path}, or is stored in "
                "another way. Save all files alike, on one grid."
            )


def joined(files: Sequence[Variables]) -> LazyArray:
    """Return the samples of all files as one array, which is read as it is needed."""
    starts, shape = np.cumsum([0, *(one.count for one in files)]), files[0].shape
    check_sample_count(int(starts[-1]), files[0].path)
    dtype = np.result_type(*{one.dtype for one in files})

    def place(row: int) -> tuple[Variables, int]:
        number = int(starts.searchsorted(row, "right")) - 1
        return files[number], row - int(starts[number])

    def region(row: int, parts: Slices) -> Array:
        file, own_row = place(row)
        return file.region(own_row, parts).astype(dtype, copy=False)

    def read(rows: Array) -> Array:
        samples = np.empty((len(rows), *shape), dtype)
        for number, row in enumerate(rows.tolist()):
            samples[number] = region(row, (slice(None),) * len(shape))
        if (damaged := first_not_finite(samples)) is not None:
            file, own_row = place(rows[damaged])
            raise not_finite_error(own_row, f"{', '.join(file.names)} in {file.path}")
        return samples

    return LazyArray(read, (int(starts[-1]), *shape), dtype, read_region=region)


def write(
    target: Path, inputs: Variables, results: Iterator[Array], names: list[str] | None
) -> None:
    """Write the next results, one for each of `inputs`, with the coordinates that those have."""
    first, dataset, grid = next(results), inputs.dataset, inputs.grid
    if first.shape[-len(grid) :] != inputs.shape[1:]:
        raise CoarsefineError("The results have a grid of their own. Let --out end in .npy.")
    stack = Store().allocate((inputs.count, *first.shape), first.dtype)
    for row, result in enumerate(chain([first], islice(results, inputs.count - 1))):
        stack[row] = result
    channels = ["channel"] * (first.ndim - len(grid))
    xarray = extra("xarray", inputs.path)
    values = xarray.Variable(
        [*inputs.samples, *channels, *grid], stack.reshape(*inputs.counts, *first.shape)
    ).isel({name: flip for name, flip in inputs.flips.items() if name in grid})
    found = {"prediction": values}
    names = names or ["prediction"]
    if channels and len(names) == len(first):
        found = {name: values.isel(channel=number) for number, name in enumerate(names)}
    source = dataset[inputs.names[0]]
    if (projection := source.attrs.get("grid_mapping")) in dataset.variables:
        for variable in found.values():
            variable.attrs = {"grid_mapping": projection}
        found[projection] = dataset[projection].variable
    coordinates = {
        name: one.variable
        for name, one in dataset[inputs.names].coords.items()
        if set(one.dims) <= {*inputs.samples, *grid} and name not in found
    }
    with written_by_name(target) as draft:
        xarray.Dataset(found, coordinates).to_netcdf(draft, engine="netcdf4")
