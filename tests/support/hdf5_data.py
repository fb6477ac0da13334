"""Small HDF5 files in the layout of CosmoFlow."""

import h5py
import numpy as np

RNG = np.random.default_rng(0)
BOXES = RNG.poisson(8, (12, 8, 8, 8, 4)).astype(np.int16)
PARAMETERS = RNG.uniform(-1, 1, (12, 4)).astype(np.float32)


def write(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **options)
    return path


def sharded(folder, sizes=(5, 4, 3)):
    ends = np.cumsum(sizes)
    for number, (start, end) in enumerate(zip(ends - sizes, ends, strict=True)):
        write(
            folder / f"{number}.h5", {"3Dmap": BOXES[start:end], "unitPar": PARAMETERS[start:end]}
        )
    return folder
