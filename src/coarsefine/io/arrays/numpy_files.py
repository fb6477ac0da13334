"""NumPy's files: one .npz, a folder of .npy, or one .npy with its targets in another."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, describe
from coarsefine.io.arrays.naming import (
    INPUT_KEYS,
    RESTORATION_KEYS,
    by_split,
    groups,
    only_input,
    paired,
    warn_of_unpaired,
)
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.formats.npy import load
from coarsefine.io.paths import entries, split_folders, subfolders

ArrayReaders = dict[str, Callable[[], Array]]


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    pairs: dict[str, tuple[Rows, Rows]] = {}
    grouping: dict[str, Array] = {}
    if path.is_file() and path.suffix.lower() == ".npy":
        if options.targets is None and options.restoration is None:
            raise CoarsefineError(f"{path} holds inputs only. Name their targets with --targets.")
        pairs["train"] = load(path), load(Path(options.targets or path))
    elif named := named_arrays(path):
        usual = INPUT_KEYS if options.restoration is None else RESTORATION_KEYS
        if path.is_dir() and subfolders(path) and not by_split(named, options.input_key, usual):
            return None  # A stray array beside folders of images.
        readers = paired(named, options, path)
        warn_of_unpaired(named, readers, path, options)
        grouping = {split: read() for split, read in groups(named, options).items()}
        for split, pair in readers.items():
            # A .npy file is mapped, and so shared as it is. An archive has to be unpacked.
            x, y = _read(pair) if path.is_dir() else store.share_arrays(partial(_read, pair))
            pairs[split] = x, y
    return catalogue_of("arrays", pairs, path, options, like, grouping) if pairs else None


def holds(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[Array, None]:
    """Return the samples to predict for."""
    if path.suffix.lower() == ".npy":
        return load(path), None
    return only_input(named_arrays(path), key, path)(), None


def _read(readers: tuple[Callable[[], Array], ...]) -> list[Array]:
    """Return each reader's array. One that is both inputs and targets is read only once."""
    arrays = {read: read() for read in set(readers)}
    return [arrays[read] for read in readers]


def named_arrays(path: Path) -> ArrayReaders:
    """Return a function that reads each array of a .npz file or of a folder of .npy files."""
    if path.is_dir():
        found: ArrayReaders = {}
        for split, folder in split_folders(path).items():
            for file in entries(folder):
                if file.suffix.lower() == ".npy":
                    name = file.stem if folder == path else f"{split}/{file.stem}"
                    found[name] = partial(load, file)
        return found
    if path.suffix.lower() != ".npz":
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise CoarsefineError(
            f"Cannot read {path}: {describe(error)}. Copy it again, or save it with numpy.savez."
        ) from error
    return {key: partial(load, path, key) for key in keys}
