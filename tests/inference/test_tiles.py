import pytest
import torch
from helpers import restorer
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from coarsefine.inference.tiles import Tiling


def tiled(model, x, tiling):
    with torch.no_grad():
        slabs = tiling.slabs(lambda cells: model(torch.tensor(cells)[None])[0], x[0].numpy())
        return torch.cat(list(slabs), 1)[None]


@pytest.mark.parametrize(
    ("name", "grid", "scale", "overlap"),
    [
        ("restoration-unet", (131, 150), 1, 32),
        ("restoration-resnet", (333,), 1, 8),
        ("espcn", (70, 9, 61), 2, 8),
    ],
)
def test_tiled_and_whole_prediction_agree(name, grid, scale, overlap):
    model = restorer(name, len(grid), scale, **({"widths": (4, 4)} if name == "espcn" else {}))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x = torch.randn(1, 1, *grid)
    torch.testing.assert_close(tiled(model, x, Tiling(32, overlap)), model(x), rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=2), st.integers(1, 40), st.integers(0, 20))
def test_tiles_cover_every_cell_once(grid, tile, overlap):
    x = torch.randn(1, 2, *grid)
    torch.testing.assert_close(tiled(nn.Identity(), x, Tiling(tile, overlap)), x)


def test_a_model_that_sees_everything_leaves_no_seam():
    ramp = torch.arange(160.0)[None, None]
    y = tiled(lambda x: x.mean() + 0 * x, ramp, Tiling(32, 0))
    assert y.diff().max() <= 32 / 8 + 1e-4
