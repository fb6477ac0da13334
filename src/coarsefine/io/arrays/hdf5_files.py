"""HDF5: one file or a folder of them, with many samples in each or one."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.hdf5 import Shard, concatenate_shards, datasets, opened, readable, shard_of
from coarsefine.data.rows import Array, LazyArray, Rows, is_small
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io import formats
from coarsefine.io.arrays import naming
from coarsefine.io.arrays.axes import MAX_GUESSED_CHANNELS
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.paths import all_files, warn_of_unread

SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5"}
Pair = tuple[Shard, Shard]


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    files = _file_splits(path)
    found: dict[str, list[Pair]] = defaultdict(list)
    for number, (file, file_split) in enumerate(files.items()):
        pairs = _pairs_in(file, options, first=number == 0)
        for split, pair in pairs.items():
            found[file_split if file_split and len(pairs) == 1 else split].append(pair)
    if not found:
        return None
    if path.is_dir():
        warn_of_unread(path, files)
    all_pairs = [pair for pairs in found.values() for pair in pairs]
    single = options.one_per_file
    if single is None:
        single = (
            _is_one_sample(all_pairs[0][0], like)
            if like
            else _is_one_per_file(all_pairs, len(files))
        )
    for pair in all_pairs:
        _check(pair, all_pairs[0], single)

    def join(pairs: list[Pair]) -> list[LazyArray]:
        columns = zip(*pairs, strict=True)
        return [
            concatenate_shards([replace(shard, single=single) for shard in column])
            for column in columns
        ]

    inputs, targets = join(all_pairs)  # Shards must agree across the splits too.
    arrays: dict[str, tuple[Rows, Rows]] = {}
    for split, members in found.items():
        x, y = join(members)
        arrays[split] = x, y[:] if is_small(y) else y
    # The published layouts have their channels last, however many there are.
    shape = inputs.shape[1:]
    cube = len(shape) == 4 and shape[0] == shape[1] == shape[2] > shape[3]
    traces = _is_published(all_pairs[0][1].key) and len(shape) == 2 and shape[0] > shape[1]
    if (cube or traces) and options.channel_axis is None and like is None:
        options = replace(options, channel_axis="last")
    sample_files = {
        split: [x.path for x, _ in members for _ in range(1 if single else x.count)]
        for split, members in found.items()
    }
    groups = {split: _groups(members, options, single) for split, members in found.items()}
    named = {split: values for split, values in groups.items() if values is not None}
    catalogue = catalogue_of("HDF5", arrays, path, options, like, named, sample_files)
    linked = [file for pair in all_pairs for shard in pair for file in shard.sources]
    catalogue = replace(catalogue, linked_files=linked)
    names = list(all_pairs[0][1].names or [])
    fitting = targets.shape[1:] == (len(set(names)),) == (len(names),)
    return replace(catalogue, target_names=names if fitting else None)


def holds(path: Path) -> bool:
    return bool(_file_splits(path))


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[LazyArray, list[str]]:
    """Return the samples to predict for, and a name for each."""
    shards, names = [], []
    for file in _file_splits(path):
        with readable(file), opened(file) as root:
            named = datasets(root)
            chosen = naming.only_input({name: name for name in named}, key, file)
            shard = shard_of(named[chosen], file, chosen, like.unpacks)
        shard = replace(shard, single=_is_one_sample(shard, like) or not shard.shape)
        shards.append(shard)
        if not path.is_dir():
            names += [str(row) for row in range(shard.count)]
        elif shard.single:
            names.append(file.relative_to(path).as_posix())
        else:
            names += [f"{file.relative_to(path).as_posix()}:{row}" for row in range(shard.count)]
    return concatenate_shards(shards), names


def _file_splits(path: Path) -> dict[Path, str | None]:
    """Return each HDF5 file, with the split that its folders or its name give it."""
    if not path.is_dir():
        return {path: None} if path.suffix.lower() in SUFFIXES else {}
    files = all_files(path)
    hdf5 = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not hdf5:
        return {}
    others = [file for file in files if formats.suffix(file) in formats.SUFFIXES - {".npy"}]
    if len(hdf5) < len(others) / 4:
        return {}  # Stray files, such as weights, beside folders of images.
    return naming.splits_of_files(hdf5, path)


def _pairs_in(file: Path, options: ReadOptions, first: bool) -> dict[str, Pair]:
    """Return each split's inputs and targets. Only the `first` file warns of unread arrays."""
    with readable(file), opened(file) as root:
        named = datasets(root)
        keys = {name: name for name in named}
        pairs = naming.paired(keys, options, file)
        unpack = options.unpack is not False
        guessed = not (options.input_key and options.target_key)
        if first and guessed and not _is_published(next(iter(pairs.values()))[1]):
            naming.warn_of_unpaired(keys, pairs, file, options)
        return {
            split: (shard_of(named[x], file, x, unpack), shard_of(named[y], file, y, unpack))
            for split, (x, y) in pairs.items()
        }


def _groups(pairs: list[Pair], options: ReadOptions, single: bool) -> Array | None:
    """Return the array that --group names, joined over the files, if they have it."""
    found = []
    for x, _ in pairs if options.group else ():
        with readable(x.path), opened(x.path) as root:
            named = naming.groups(datasets(root), options)
            own = named.get(naming.split_of(x.key) or "train")
            if own is None:
                return None
            values = np.asarray(own.asstr()[()] if h5py.check_string_dtype(own.dtype) else own[()])
        found.append(values[None] if single else np.atleast_1d(values))
    return np.concatenate(found) if found else None


def _check(pair: Pair, first: Pair, single: bool) -> None:
    """Check that inputs and targets agree in number, and are named like the `first` pair."""
    x, y = pair
    if not single and (not x.shape or x.shape[:1] != y.shape[:1]):
        raise CoarsefineError(
            f"{x} is {format_shape(x.shape)}, but {y.key} is {format_shape(y.shape)}. Give one "
            "target for each input, with samples along the first axis, or add --one-per-file if a "
            "file is one sample."
        )
    for shard, expected in zip(pair, first, strict=True):
        renamed = shard.names and expected.names and shard.names != expected.names
        if renamed or naming.unsplit(shard.key) != naming.unsplit(expected.key):
            detail = f": {shard.names}" if renamed else ""
            raise CoarsefineError(
                f"{shard} has other names than {expected}{detail}. "
                "Move away the files that belong to other data."
            )


def _is_one_per_file(pairs: list[Pair], files: int) -> bool:
    """Return whether each file is one sample, whose targets do not follow the first input axis."""
    x, y = pairs[0]
    if not x.shape or not y.shape or (x.key == "full" and len(x.shape) == 4):
        return True
    if files == 1:
        return len(y.shape) == 1 and len(x.shape) == 4 and x.shape[2] == x.shape[0] != y.shape[0]
    if len([a for a, b in pairs if a.shape[:1] != b.shape[:1]]) > len(pairs) / 2:
        return x.shape[0] not in y.shape[1:]  # Else the targets are probably transposed.
    vector = len(y.shape) == 1 and y.dtype.kind == "f"
    vector = vector and (x.shape[0] <= MAX_GUESSED_CHANNELS or len(x.shape) == 2)
    gridded = len(x.shape) <= 4 and len(y.shape) > 1 and x.shape[:2] == y.shape[:2]
    if (vector or gridded) and all(other.shape == x.shape for other, _ in pairs):
        raise CoarsefineError(
            f"{x} is {format_shape(x.shape)} with targets of {format_shape(y.shape)}, which may be "
            f"one sample or {x.shape[0]}. Say which with --one-per-file or --no-one-per-file."
        )
    return False


def _is_one_sample(shard: Shard, like: Description) -> bool:
    """Return whether an array has the axes of one of the samples that a model was trained on."""
    sample_shape = like.input_shape[1:] if like.channel_axis == "none" else like.input_shape
    return len(shard.shape) == len(sample_shape)


def _is_published(target_key: str) -> bool:
    """Return whether this is a target key of the CosmoFlow or Neuron Inverter data."""
    return naming.unsplit(target_key) in map(naming.unsplit, naming.PUBLISHED_TARGETS)
