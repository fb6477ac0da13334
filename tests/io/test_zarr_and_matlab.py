import json
import shutil

import h5py
import numpy as np
import pytest
import zarr
from helpers import read

from coarsefine import CoarsefineError

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 256, (20, 10, 12, 3)).astype(np.uint8), np.arange(20) % 2


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups(run, tmp_path, version):
    group = zarr.open_group(tmp_path / "d.zarr", mode="w", zarr_format=version)
    group.create_array("train/images", data=X.astype(">u2"), chunks=(3, 10, 12, 3))
    group.create_array("train/labels", data=Y)
    inputs, targets = read(tmp_path / "d.zarr", val_fraction=0).train
    assert np.array_equal(inputs[np.array([7, 2, 7])], np.moveaxis(X, -1, 1)[[7, 2, 7]])
    assert np.array_equal(targets, Y)
    run("train d.zarr --steps 3 --method plain --out r")
    assert "20 predictions" in run("predict r d.zarr --out p.csv")
    shutil.make_archive(tmp_path / "e.zarr", "zip", tmp_path / "d.zarr")
    assert np.array_equal(read(tmp_path / "e.zarr.zip", val_fraction=0).train[1], Y)


def test_a_pickled_zarr_array_is_not_opened(tmp_path):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=2)
    group.create_array("x", data=X)
    group.create_array("y", data=Y)
    metadata = json.loads((tmp_path / "x/.zarray").read_text())
    (tmp_path / "x/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(CoarsefineError, match="pickle"):
        read(tmp_path)


@pytest.mark.parametrize("x", [X, np.moveaxis(X, 0, -1)])
@pytest.mark.parametrize("y", [Y[None], Y[:, None]])
def test_matlab_arrays_are_read_as_matlab_shows_them(run, tmp_path, x, y):
    with h5py.File(tmp_path / "d.mat", "w", userblock_size=512) as file:
        file["XTrain"], file["YTrain"] = x.T, y.T.astype(float)
        file["XTrain"].attrs["MATLAB_class"] = np.bytes_("uint8")
    data = read(tmp_path / "d.mat", val_fraction=0)
    np.testing.assert_equal(data.train, (np.moveaxis(X, -1, 1), Y))
    assert data.description.task.kind == "classify"


def test_an_older_matlab_file_is_named_as_such(tmp_path):
    (tmp_path / "d.mat").write_bytes(b"MATLAB 5.0 MAT-file")
    with pytest.raises(CoarsefineError, match=r"-v7\.3"):
        read(tmp_path / "d.mat")
