"""Readers, one for each layout of files. Each finds the samples and leaves decoding for later."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io import formats
from coarsefine.io.arrays import (
    cifar,
    hdf5_files,
    idx,
    matlab,
    netcdf_files,
    numpy_files,
    tfrecords,
    zarr_files,
)
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.folders import class_folders, mask_folders, patches, restoration_files
from coarsefine.io.missing import with_missing_cells
from coarsefine.io.paths import all_files, entries, naming_unread_formats, unread_format
from coarsefine.io.tables import reader as tables


class Reader(Protocol):
    """A module that knows one layout."""

    def find(
        self, path: Path, options: ReadOptions, store: Store, like: Description | None, /
    ) -> Catalogue | None:
        """Return the samples at `path`, or None if it has another layout."""


@runtime_checkable
class ArrayReader(Reader, Protocol):
    """One whose files hold many samples in an array. For predicting they need no targets."""

    def holds(self, path: Path) -> bool: ...

    def inputs_in(
        self, path: Path, key: str | None, like: Description
    ) -> tuple[Rows, list[str] | None]:
        """Return the samples to predict for, and their names if they are more than numbers."""


READERS: tuple[Reader, ...] = (
    idx,
    cifar,
    zarr_files,
    matlab,
    tfrecords,
    netcdf_files,
    patches,
    tables,
    numpy_files,
    mask_folders,
    hdf5_files,
    class_folders,
)
"""They are asked in this order."""


def array_reader(path: Path) -> ArrayReader | None:
    """Return the reader of the stacked arrays at `path`, or None if each sample is a file."""
    return next((r for r in READERS if isinstance(r, ArrayReader) and r.holds(path)), None)


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None = None
) -> Catalogue:
    """Return the catalogue from the first reader that recognises `path`.

    `like` describes the data of a trained model, to which this data is then made to conform.
    """
    if not path.exists():
        raise CoarsefineError(f"{path} does not exist. Check the path to the data.")
    if path.is_dir() and not entries(path):
        raise CoarsefineError(f"{path} is empty. Check the path to the data.")
    with naming_unread_formats(path):
        catalogue = _recognised(path, options, store, like)
    if not catalogue.missing:
        return catalogue
    has_label_maps = (
        like.task.has_label_maps if like else (options.task or catalogue.kind) == "segment"
    )
    return with_missing_cells(catalogue, has_label_maps)


def _recognised(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue:
    if options.targets is not None:
        return _with_targets(path, options, store, like)
    for reader in READERS:
        if catalogue := reader.find(path, options, store, like):
            return catalogue
    files = all_files(path) if formats.is_folder(path) else [path]
    if series := next(filter(formats.is_series, files), None):
        raise CoarsefineError(
            f"{series} is a DICOM series, which is one volume, and {path} has no targets for it. "
            "Put series into a folder for each class, list them in a table, or give each a mask "
            "as NIfTI or NRRD. To train on its slices as images, list each file in a CSV table, "
            "or put the slices into images/ and a PNG mask for each into masks/."
        )
    raise CoarsefineError(
        unread_format(path)
        or f"Found no data in {path} that can be read. Give a folder with one folder of images for "
        "each class, a folder with images/ and masks/, a CSV table of files, HDF5, Zarr, .mat, "
        "NetCDF, TFRecord, .npz or .npy files, MNIST's IDX files or a binary CIFAR archive. "
        "For a folder of clean images add --task denoise, deblur, inpaint or super-resolve."
    )


def _with_targets(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue:
    """Return the catalogue of data whose targets are in the file that --targets names."""
    reader = numpy_files if path.suffix.lower() == ".npy" and path.is_file() else tables
    catalogue: Catalogue | None = reader.find(path, options, store, like)
    if catalogue is None:
        remedy = "Leave it out." if options.restoration is None else restoration_files.REMEDY
        raise CoarsefineError(
            "--targets is the .npy file that goes with one .npy file of inputs, or the table of a "
            f"folder's classes or values; got {options.targets} with {path}. {remedy}"
        )
    return catalogue
