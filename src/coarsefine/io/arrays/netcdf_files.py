"""NetCDF, through xarray: one file or a folder of them, with variables that are chosen by name."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, Rows, is_small
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.arrays import naming, netcdf
from coarsefine.io.arrays.netcdf_dimensions import roles_for_model, roles_for_training
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.decoding import all_or_none
from coarsefine.io.description import Description
from coarsefine.io.paths import all_files, warn_of_unread
from coarsefine.io.unread import OTHER_READERS

SUFFIXES = (".nc", ".nc4")


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not (files := files_in(path)):
        return None
    if path.is_dir():
        warn_of_unread(path, files)
    file_splits = naming.splits_of_files(files, path)
    found: dict[str, list[tuple[netcdf.Variables, netcdf.Variables]]] = defaultdict(list)
    roles = options.dimensions
    for file in files:
        dataset = netcdf.open_file(file)
        pairs = _variable_names(dataset, options, file)
        for split, (x_names, y_names) in pairs.items():
            if roles is None:  # The first file decides, and the others are turned to agree.
                given, wanted = (netcdf.dimensions_of(dataset, file, n) for n in (x_names, y_names))
                roles = roles_for_training(dataset, given, wanted, options)
            inputs = netcdf.inputs_of(dataset, file, x_names, roles, options.unpack is not False)
            targets = netcdf.targets_of(inputs, y_names, like.task_name if like else options.task)
            found[(len(pairs) == 1 and file_splits[file]) or split].append((inputs, targets))
    every = [pair for members in found.values() for pair in members]
    for column in zip(*every, strict=True):
        netcdf.check_alike(column)

    arrays: dict[str, tuple[Rows, Rows]] = {}
    groups, sample_files = {}, {}
    for split, members in found.items():
        x, y = (netcdf.joined(column) for column in zip(*members, strict=True))
        arrays[split] = x, y[:] if is_small(y) and not members[0][1].grid else y
        sample_files[split] = [one.path for one, _ in members for _ in range(one.count)]
        named = [one.value_of_each_sample(options.group) for one, _ in members]
        if known := all_or_none(named):
            groups[split] = np.concatenate(known)
    options = replace(options, channel_axis="first")
    catalogue = catalogue_of("NetCDF", arrays, path, options, like, groups, sample_files)
    targets = every[0][1]
    has_one_name_each = targets.shape[:1] == (len(targets.names),) and not targets.are_labels
    return replace(
        catalogue,
        target_names=targets.names if has_one_name_each and not options.restoration else None,
        ignore_index=next((y.ignore_index for _, y in every if y.ignore_index is not None), None),
        choices=catalogue.choices | {"dimensions": roles},
    )


def holds(path: Path) -> bool:
    return bool(files_in(path))


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[Rows, list[str]]:
    """Return the samples to predict for, and a name for each."""
    each, names = _inputs(path, key, like), []
    for one in each:
        name = one.path.relative_to(path).as_posix() if path.is_dir() else ""
        names += [":".join(filter(None, (name, label))) or path.name for label in one.labels()]
    return netcdf.joined(each), names


def write_results(
    targets: list[Path], path: Path, key: str | None, like: Description, results: Iterator[Array]
) -> None:
    """Write the results for each file's samples to its target, with the file's coordinates."""
    for target, one in zip(targets, _inputs(path, key, like), strict=True):
        netcdf.write(target, one, results, like.target_names)


def as_stored(
    path: Path, key: str | None, like: Description, results: Iterator[Array]
) -> Iterator[Array]:
    """Yield each sample's map with the axes of its own file, which reading may have turned."""
    for one in _inputs(path, key, like):
        yield from map(one.as_stored, islice(results, one.count))


def files_in(path: Path) -> list[Path]:
    """Return the NetCDF files at `path`, unless they are strays in another layout."""
    files = all_files(path) if formats.is_folder(path) else [path]
    found = [file for file in files if file.suffix.lower() in SUFFIXES]
    readable = (formats.SUFFIXES | OTHER_READERS) - {*SUFFIXES}
    others = (file for file in files if formats.suffix(file) in readable)
    return found if found and len(found) > sum(1 for _ in others) else []


def _inputs(path: Path, key: str | None, like: Description) -> list[netcdf.Variables]:
    found, roles = [], like.choices.get("dimensions")
    for file in files_in(path):
        dataset = netcdf.open_file(file)
        keys = {name: name for name, variable in dataset.data_vars.items() if variable.ndim}
        if len(names := _listed(key)) < 2 and not (names and len(keys) == 1):
            names = [naming.only_input(keys, key, file)]
        given = netcdf.dimensions_of(dataset, file, names)
        roles = roles or roles_for_model(dataset, given, len(like.input_shape) - 1)
        found.append(netcdf.inputs_of(dataset, file, names, roles, like.unpacks))
    netcdf.check_alike(found)
    return found


def _listed(key: str | None) -> list[str]:
    return [name.strip() for name in key.split(",")] if key else []


def _variable_names(
    dataset: netcdf.Dataset, options: ReadOptions, path: Path
) -> dict[str, tuple[list[str], list[str]]]:
    """Return the names of each split's inputs and targets. An option may list several."""
    inputs, targets = _listed(options.input_key), _listed(options.target_key)
    if inputs and set(inputs) & set(targets) and options.restoration is None:
        raise CoarsefineError(
            "--input-key and --target-key name the same variable, which the model would only have "
            "to copy. Name different ones."
        )
    keys = {name: name for name in dataset.data_vars}
    first = replace(
        options, input_key=next(iter(inputs), None), target_key=next(iter(targets), None)
    )
    pairs = naming.paired(keys, first, path)

    def with_others(name: str, listed: list[str], split: str) -> list[str]:
        return [name, *(naming.by_split(keys, one, ()).get(split, one) for one in listed[1:])]

    return {
        split: (with_others(x, inputs, split), with_others(y, inputs if x == y else targets, split))
        for split, (x, y) in pairs.items()
    }
