import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.grids.resample import resample

grid_pairs = st.lists(st.tuples(st.integers(1, 13), st.integers(1, 13)), min_size=1, max_size=4)


def by_matrices(x, grid, matrix):
    for axis, edge in enumerate(grid, 2):
        x = np.moveaxis(np.tensordot(matrix(x.shape[axis], edge), x, (1, axis)), 0, axis)
    return x


def triangle(old, new):
    distance = (np.arange(old) + 0.5) / old - (np.arange(new)[:, None] + 0.5) / new
    weights = np.maximum(0, 1 - np.abs(distance) * min(old, new))
    return weights / weights.sum(1, keepdims=True)


def box(old, new):
    return np.eye(old).repeat(new, 0).reshape(new, old, old).mean(1)


@pytest.mark.parametrize(("rule", "matrix"), [("antialias", triangle), ("mean", box)])
@given(grid_pairs)
def test_filters_match_their_definitions(rule, matrix, pairs):
    old, new = zip(*pairs, strict=True)
    x = torch.randn(2, 2, *old, dtype=torch.float64)
    np.testing.assert_allclose(
        resample(x, new, rule), by_matrices(x.numpy(), new, matrix), atol=1e-9
    )


@given(grid_pairs)
def test_decimation_takes_the_cell_under_each_centre(pairs):
    old, new = zip(*pairs, strict=True)
    axes = torch.meshgrid(*map(torch.arange, old), indexing="ij")
    picked = resample(torch.stack(axes)[None], new, "decimate")[0]
    centres = torch.meshgrid(*((torch.arange(n) + 0.5) / n for n in new), indexing="ij")
    for cells, centre, edge in zip(picked, centres, old, strict=True):
        assert ((cells + 0.5) / edge - centre).abs().max() <= 0.5 / edge + 1e-6


def test_block_mean_is_average_pooling():
    x = torch.randn(2, 3, 8, 12, 6)
    torch.testing.assert_close(resample(x, (4, 3, 6), "mean"), F.avg_pool3d(x, (2, 4, 1)))


def test_antialiasing_removes_what_decimation_folds_back():
    x = torch.cos(torch.pi * 0.9 * torch.arange(400))[None, None]
    assert resample(x, (100,))[..., 2:-2].abs().max() < 0.05
    assert resample(x, (100,), "decimate").abs().max() > 0.7


def test_a_mask_stays_on_its_image():
    mask = torch.zeros(1, 1, 45, 63)
    mask[..., 9:30, 21:48] = 1
    assert torch.equal(resample(mask, (15, 21), "decimate"), resample(mask, (15, 21)).round())


@pytest.mark.parametrize("grid", [(7,), (9, 14), (5, 9, 14)])
def test_bytes_stay_bytes_within_rounding(grid):
    x = torch.randint(256, (2, 3, *[20] * len(grid)), dtype=torch.uint8)
    small = resample(x, grid)
    assert small.dtype == torch.uint8
    assert (small - resample(x.float(), grid)).abs().max() <= 1.5


@given(grid_pairs)
def test_alternating_picks_a_cell_that_touches_each_centre(pairs):
    old, new = zip(*pairs, strict=True)
    axes = torch.meshgrid([torch.arange(edge) for edge in old], indexing="ij")
    picked = resample(torch.stack(axes), new, "alternate")
    centres = torch.meshgrid([(torch.arange(b) + 0.5) * a / b for a, b in pairs], indexing="ij")
    assert picked.dtype == torch.int64
    assert (picked + 0.5 - torch.stack(centres)).abs().max() < 0.5 + 1e-5


@pytest.mark.parametrize("axes", [2, 3])
def test_halving_by_alternating_keeps_the_share_of_every_thin_line_or_plane(axes):
    for planes in torch.meshgrid([torch.arange(8)] * axes, indexing="ij"):
        counts = resample(planes, (4,) * axes, "alternate").flatten().bincount()
        assert counts.tolist() == [4**axes // 8] * 8


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_repeated_halving_by_alternating_shifts_nothing(axes):
    places = torch.stack(torch.meshgrid([torch.arange(32.0)] * axes, indexing="ij"))
    for edge in (16, 8, 4):
        places = resample(places, (edge,) * axes, "alternate")
        assert places.flatten(1).mean(1).tolist() == [15.5] * axes
