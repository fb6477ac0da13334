import pytest
import torch.nn.functional as F
from helpers import bright_or_dark, fit, grids, pooled, waves
from torch import nn

import coarsefine as cf


@pytest.mark.parametrize(
    "options",
    [
        {"factors": [0.5]},
        {"factors": 2},
        {"factors": []},
        {"shares": [1]},
        {"factors": [2], "shares": [1]},
        {"factors": [2], "shares": [0, 0]},
        {"factors": [2], "shares": [-1, 2]},
        {"restriction": "nearest"},
    ],
)
def test_bad_options_of_progressive(options):
    with pytest.raises(cf.CoarsefineError, match=r"factor|share|restriction"):
        cf.Progressive(**options)


def test_a_factor_for_each_axis():
    method = cf.Progressive(factors=[(1, 4), (2, 2)])
    run = fit(pooled(), bright_or_dark(grid=(20, 64)), steps=6, method=method)
    assert grids(run) == [(20, 16), (10, 32), (20, 64)]


def test_levels_move_to_sizes_that_the_model_accepts():
    class Skip(nn.Sequential):
        def forward(self, x):
            return super().forward(x + F.interpolate(F.avg_pool2d(x, 16), scale_factor=16))

    run = fit(Skip(*pooled()), bright_or_dark(8, (80, 112)), steps=20)
    assert len(grids(run)) > 2
    assert all(edge % 16 == 0 for grid in grids(run) for edge in grid)


def test_a_model_for_one_size_trains_there_with_a_warning():
    model = nn.Sequential(nn.LayerNorm((32, 32)), pooled())
    with pytest.warns(cf.CoarsefineWarning, match="full size only.*normalized_shape"):
        assert grids(fit(model, bright_or_dark(), steps=4)) == [(32, 32)]


def test_a_target_without_its_border_is_never_squeezed_to_fit():
    x = waves(8)
    with pytest.warns(cf.CoarsefineWarning, match="full size only"):
        assert grids(fit(nn.Conv2d(1, 1, 9), (x, x[..., 4:-4, 4:-4]), steps=5)) == [(32, 32)]


def test_factors_that_grow_are_refused():
    with pytest.raises(cf.CoarsefineError, match="coarsest"):
        cf.Progressive([2, 4])


def test_a_level_that_fails_leaves_its_share_to_the_next_finer_one():
    class NotTiny(nn.Sequential):
        def forward(self, x):
            if x.shape[-1] < 16:
                raise ValueError("too small")
            return super().forward(x)

    method = cf.Progressive([8, 2], shares=[5, 2, 3])
    with pytest.warns(cf.CoarsefineWarning, match="4×4 is left out.*too small"):
        run = fit(NotTiny(*pooled()), bright_or_dark(), steps=10, method=method)
    assert grids(run) == [(16, 16), (32, 32)]
    assert [stage["steps"] for stage in run.summary["stages"]] == [7, 3]
