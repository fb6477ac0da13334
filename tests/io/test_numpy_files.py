import numpy as np
import pytest
from helpers import read

from coarsefine import CoarsefineError

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 256, (20, 3, 10, 12)).astype(np.uint8), np.arange(20) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"Images": np.moveaxis(X, 1, -1), "Labels": Y.astype(">i2")},
        {"x_train": X, "y_train": Y, "x_test": X[:3] + 1, "y_test": Y[:3]},
        {"train_inputs": np.asfortranarray(X), "train_targets": np.array(["cat", "dog"])[Y]},
    ],
)
@pytest.mark.parametrize("archive", [True, False])
def test_arrays_under_their_usual_names(arrays, archive, tmp_path):
    if archive:
        np.savez_compressed(tmp_path / "data.npz", **arrays)
    else:
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
    data = read(tmp_path / "data.npz" if archive else tmp_path, val_fraction=0)
    assert (data.train[0] == X).all()
    assert (data.train[1] == Y).all()
    assert data.description.task.classes == 2


def test_arrays_under_other_names(tmp_path):
    np.savez(tmp_path / "data.npz", maps=X, omega=Y / 3)
    with pytest.raises(CoarsefineError, match="holds: maps, omega"):
        read(tmp_path / "data.npz")
    data = read(tmp_path / "data.npz", input_key="maps", target_key="omega")
    assert data.description.task.kind == "regress"


def test_an_ambiguous_channel_axis_is_refused(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).random((20, 12, 100)), y=Y)
    with pytest.raises(CoarsefineError, match="--channel-axis"):
        read(tmp_path / "data.npz")
    assert read(tmp_path / "data.npz", channel_axis="last").description.input_shape == [100, 12]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:-1]}, "one target for each input"),
        ({"x": X, "y": Y.astype(object)}, "Cannot read y"),
        ({"x": X, "y": np.arange(20) % 3 - 1}, "label -1"),
        ({"x": X, "y": np.eye(2)[Y]}, "one-hot"),
        ({"x": X, "y": Y * 128}, "only 2 values occur"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, "one shape"),
        ({"x": X, "y": Y * 0}, "two or more"),
        ({"x": np.where(np.arange(20)[:, None] == 13, np.nan, X[:, 0, 0]), "y": Y}, "Sample 13"),
    ],
)
def test_bad_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(CoarsefineError, match=message):
        read(tmp_path / "data.npz")


def test_masks_with_a_trailing_channel(tmp_path):
    x = X[:, 0, :, :10]
    np.savez(tmp_path / "data.npz", x=x, y=(x > 99)[..., None])
    data = read(tmp_path / "data.npz", val_fraction=0)
    assert data.description.task.kind == "segment"
    assert (data.train[1] == (data.train[0] > 99)).all()
