"""Simulated samples as HDF5 files, in the published layouts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import h5py

from coarsefine.data.rows import Array
from coarsefine.runtime.files import atomic_write
from coarsefine.simulate import cosmology, neuron

FORMAT_VERSION = 1
Samples = Iterator[tuple[Array, Array]]


def write_boxes(path: Path, samples: Samples, count: int, settings: dict[str, Any]) -> None:
    """Write `count` cosmology samples in CosmoFlow's layout. `settings` become attributes."""
    with _created(path, settings) as file:
        _fill(file, "3Dmap", "unitPar", samples, count, cosmology.NAMES)
        file["physPar"] = cosmology.physical(file["unitPar"][:]).astype("float32")
        file["redshifts"] = cosmology.REDSHIFTS


def write_traces(path: Path, samples: Samples, count: int, settings: dict[str, Any]) -> None:
    """Write `count` neuron samples in Neuron Inverter's layout. `settings` become attributes."""
    with _created(path, settings) as file:
        for split, size in neuron.split_sizes(count).items():
            _fill(file, f"{split}_frames", f"{split}_unitStar_par", samples, size, neuron.NAMES)
        file["stimulus"] = neuron.stimulus(settings["sampling_rate"])


@contextmanager
def _created(path: Path, settings: dict[str, Any]) -> Iterator[h5py.File]:
    with atomic_write(path) as raw, h5py.File(raw, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, **settings)
        yield file


def _fill(
    file: h5py.File, inputs: str, targets: str, samples: Samples, count: int, names: Sequence[str]
) -> None:
    """Write the next `count` samples into two new datasets, named `inputs` and `targets`."""
    datasets: list[h5py.Dataset] = []
    for row, sample in enumerate(islice(samples, count)):
        if not datasets:
            datasets = [
                file.create_dataset(key, (count, *part.shape), part.dtype)
                for key, part in zip((inputs, targets), sample, strict=True)
            ]
        for dataset, part in zip(datasets, sample, strict=True):
            dataset[row] = part
    file[targets].attrs["names"] = list(names)
