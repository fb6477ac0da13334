import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, default_collate

from coarsefine.data.entry import pair_entries
from coarsefine.data.opening import open_samples
from coarsefine.data.store import Store
from coarsefine.grids.level import Level


def fields(data, store=None):
    samples = open_samples(data, "train", store)
    samples.entries = pair_entries("field")
    return samples


def numbered(count, grid):
    return torch.arange(count * int(np.prod(grid)), dtype=torch.float32).view(count, 1, *grid)


def enlarged(x, scale):
    return F.interpolate(x, scale_factor=scale, mode="nearest")


@given(
    st.lists(st.integers(2, 9), min_size=1, max_size=3), st.integers(1, 3), st.booleans(), st.data()
)
def test_a_window_covers_one_region_of_input_and_target(grid, scale, finer_target, data):
    small = numbered(3, grid)
    window = [data.draw(st.integers(1, edge)) for edge in grid]
    pair = (small, enlarged(small, scale))[:: 1 if finer_target else -1]
    window = tuple(edge * (1 if finer_target else scale) for edge in window)
    level = Level(tuple(pair[0].shape[2:]), tuple(pair[1].shape[2:]), window=window)
    x, y = next(fields(pair).stream(level, 4, 0, 0)).tensors
    assert x.shape[2:] == window
    assert (
        torch.equal(enlarged(x, scale), y) if finer_target else torch.equal(x, enlarged(y, scale))
    )


def test_every_position_is_as_likely():
    x = numbered(1, (5, 4))
    level = Level((5, 4), (5, 4), window=(3, 3))
    windows = next(fields((x, x)).stream(level, 3000, 0, 0)).inputs
    corners, counts = windows[:, 0, 0, 0].unique(return_counts=True)
    assert corners.tolist() == [0, 1, 4, 5, 8, 9]
    assert counts.min() > 430


@pytest.mark.parametrize("grid", [(16, 12), (8, 6)])
def test_every_source_gives_the_same_windows(grid):
    x = numbered(1, (16, 12)).expand(4, -1, -1, -1)
    level = Level(grid, grid, "mean", (4, 4))
    cached, resident = (fields((x, -x), Store()) for _ in range(2))
    cached.cache_levels([level])
    resident.move_to(torch.device("cpu"), 2**30)
    loader = DataLoader(TensorDataset(x, -x), 2, collate_fn=lambda b: default_collate(b))
    others = [fields(d) for d in ((x, -x), [(a, -a) for a in x], loader)]
    expected = next(cached.stream(level, 2, 0, 6)).tensors
    assert torch.equal(expected[0], -expected[1])
    for samples in (resident, *others):
        torch.testing.assert_close(next(samples.stream(level, 2, 0, 6)).tensors, expected)
