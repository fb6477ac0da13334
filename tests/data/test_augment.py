import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import coarsefine as cf

shapes = st.lists(st.integers(2, 9), min_size=1, max_size=3)


def test_each_sample_is_a_flipped_window_on_its_mirrored_self():
    x = torch.randn(400, 2, 8, 4).contiguous(memory_format=torch.channels_last)
    moved, labels = cf.Augment(flip=(-1,), shift=0.25)(x, torch.arange(400))
    found = set()
    for before, after in zip(x.numpy(), moved.numpy(), strict=True):
        [draw] = [
            (flip, top, left)
            for flip in (1, -1)
            for padded in [np.pad(before[..., ::flip], ((0, 0), (2, 2), (1, 1)), "symmetric")]
            for top in range(5)
            for left in range(3)
            if (padded[:, top : top + 8, left : left + 4] == after).all()
        ]
        found.add(draw)
    assert len(found) == 2 * 5 * 3
    assert torch.equal(labels, torch.arange(400))
    assert moved.stride() == x.stride()


@given(shapes, st.integers(1, 3))
def test_label_maps_and_finer_fields_move_with_their_inputs(grid, scale):
    augment = cf.Augment(flip=tuple(range(len(grid))), shift=0.5)
    x = torch.randn(5, 2, *grid)
    moved, labels = augment(x, (x[:, 0] > 0).long())
    assert torch.equal(labels, (moved[:, 0] > 0).long())
    moved, field = augment(x, F.interpolate(x, scale_factor=scale))
    assert torch.equal(field, F.interpolate(moved, scale_factor=scale))


def test_vectors_are_left_alone_on_a_1d_grid():
    y = torch.randn(4, 8)
    assert torch.equal(cf.Augment()(torch.randn(4, 1, 8), y)[1], y)


def test_an_axis_that_does_not_exist():
    with pytest.raises(cf.CoarsefineError, match="0 to 1"):
        cf.Augment(flip=(2,))(torch.zeros(1, 1, 4, 4), torch.zeros(1))
