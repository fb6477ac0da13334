import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from hdf5_data import BOXES, sharded, write
from helpers import assert_same, bright_or_dark, fit, flat, pooled, weights
from hypothesis import given
from hypothesis import strategies as st

import coarsefine as cf
from coarsefine.data.hdf5 import Shard, concatenate_shards


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    files = sorted(sharded(tmp_path_factory.mktemp("shards")).iterdir())
    shapes = [(size, *BOXES.shape[1:]) for size in (5, 4, 3)]
    return concatenate_shards(
        [Shard(f, "3Dmap", s, BOXES.dtype) for f, s in zip(files, shapes, strict=True)]
    )


@given(rows=st.lists(st.integers(0, 11), max_size=20))
def test_rows_in_any_order_across_files_and_processes(lazy, rows):
    rows = np.array(rows, int)
    np.testing.assert_array_equal(lazy[rows], BOXES[rows])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(lazy))[rows], BOXES[rows])


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_open_datasets_train_like_arrays(cache_gb, tmp_path):
    x, y = bright_or_dark()
    ours, reference = flat(), flat()
    fit(reference, (x, y), steps=12, method="mrmf")
    with h5py.File(write(tmp_path / "a.h5", {"x": x, "y": y}), locking=bool(cache_gb)) as file:
        fit(
            ours,
            (file["x"], file["y"]),
            steps=12,
            method="mrmf",
            tuning=cf.Tuning(cache_gb=cache_gb),
        )
    assert_same(weights(ours), weights(reference))


def test_memory_does_not_grow_with_the_data(tmp_path):
    peaks = []
    for count in (300, 3000):
        with h5py.File(tmp_path / f"{count}.h5", "w") as file:
            x = file.create_dataset("x", data=np.broadcast_to(np.float32(1), (count, 1, 128, 128)))
            options = {
                "method": cf.Progressive([2], shares=[1, 0]),
                "tuning": cf.Tuning(cache_gb=0.004),
            }
            data = x, np.arange(count) % 2
            tracemalloc.start()
            fit(pooled(), data, (x[:2], [0, 1]), epochs=1, evaluations=1, **options)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20e6 < 100e6
