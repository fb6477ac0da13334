"""Sliding windows with a given overlap, against one pass over the whole sample."""

import pytest
import torch
from helpers import restorer
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from coarsefine.grids.level import Level
from coarsefine.grids.sliding import FADE, SlidingWindows


def tiled(model, x, tile, overlap, scale=1):
    dims = x.ndim - 2
    windows = SlidingWindows(Level((tile,) * dims, (scale * tile,) * dims), 1, overlap)
    with torch.no_grad():
        [(_, values)] = windows.pieces(lambda cells: model(torch.from_numpy(cells)), x[0].numpy())
    return values[None]


@pytest.mark.parametrize(
    ("name", "grid", "scale", "reach"),
    [
        ("restoration-unet", (131, 150), 1, 32),
        ("restoration-resnet", (333,), 1, 8),
        ("espcn", (70, 9, 61), 2, 8),
    ],
)
def test_tiled_and_whole_prediction_agree(name, grid, scale, reach):
    model = restorer(name, len(grid), scale, **({"widths": (4, 4)} if name == "espcn" else {}))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x = torch.randn(1, 1, *grid)
    found = tiled(model, x, 2 * reach + FADE + 40, 2 * reach + FADE, scale)
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=2), st.integers(1, 40), st.integers(0, 20))
def test_tiles_cover_every_cell_once(grid, tile, overlap):
    x = torch.randn(1, 2, *grid)
    torch.testing.assert_close(tiled(nn.Identity(), x, tile, overlap), x)


def test_a_model_that_sees_everything_leaves_no_seam():
    ramp = torch.arange(160.0)[None, None]
    y = tiled(lambda x: x.mean(2, keepdim=True) + 0 * x, ramp, 56, 24)
    assert y.diff().max() <= 32 / 3
