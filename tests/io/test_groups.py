"""Groups that no split may cut."""

import h5py
import numpy as np
import pytest
from helpers import picture, read, save

from coarsefine import CoarsefineError, CoarsefineWarning

PATIENTS = np.arange(24) // 3
X = np.random.default_rng(0).random((24, 1, 6, 6), np.float32) + PATIENTS[:, None, None, None]


def assert_apart(data):
    train, val = (set(np.floor(x[:].min((1, 2, 3))).tolist()) for x, _ in (data.train, data.val))
    assert val and train.isdisjoint(val) and len(train | val) == 8


def files(root):
    names = [f"{'ab'[n // 12]}/patient{patient}_{n}.png" for n, patient in enumerate(PATIENTS)]
    for n, name in enumerate(names):
        save(root / name, np.maximum(picture((8, 8), n) * np.eye(8, dtype=np.uint8), n // 3))
    return names


def test_an_array_names_the_groups(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=PATIENTS % 2, patient=PATIENTS.astype(str))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["patient"] = X, PATIENTS % 2, [f"p{n}" for n in PATIENTS]
    for name in "a.npz", "a.h5":
        assert_apart(read(tmp_path / name, group="patient"))
    with pytest.raises(CoarsefineError, match="no array subject"), pytest.warns(CoarsefineWarning):
        read(tmp_path / "a.npz", group="subject")


def test_a_pattern_or_a_column_names_the_groups(tmp_path):
    rows = [f"{name},{name[0]},{n // 3}" for n, name in enumerate(files(tmp_path))]
    assert_apart(read(tmp_path, group=r"patient(\d+)"))
    with pytest.raises(CoarsefineError, match=r"finds nothing in a/patient0_0\.png"):
        read(tmp_path, group="subject")
    with pytest.raises(CoarsefineError, match="one group"):
        read(tmp_path, group="patient")
    (tmp_path / "t.csv").write_text("\n".join(["file,kind,Who", *rows]))
    assert_apart(read(tmp_path / "t.csv", group="who"))


def test_a_given_split_that_cuts_a_group_is_refused(tmp_path):
    files(tmp_path / "train"), files(tmp_path / "val")
    with pytest.raises(CoarsefineError, match="patient0 is in both train and val"):
        read(tmp_path, group=r"patient\d+")


def test_one_target_vector_that_samples_share_is_one_group(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.random.default_rng(0).random((8, 4))[PATIENTS])
    with pytest.warns(CoarsefineWarning, match="only 8 different targets"):
        assert_apart(read(tmp_path / "a.npz"))
    assert_apart(read(tmp_path / "a.npz", group="y"))
