import numpy as np
import pytest
import torch

from coarsefine.data.standardise import Standardiser


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_channel_gets_zero_mean_and_unit_deviation_on_any_grid(layout):
    x = np.random.default_rng(0).normal([-3, 200], [0.1, 40], (6, 4, 4, 2))
    expected = torch.tensor((x - x.mean((0, 1, 2))) / x.std((0, 1, 2))).movedim(-1, 1)
    inputs = torch.tensor(x).movedim(-1, 1).contiguous(memory_format=layout)
    standardise = Standardiser.measure(inputs.numpy())
    torch.testing.assert_close(standardise(inputs), expected)
    torch.testing.assert_close(standardise(inputs[..., :2]), expected[..., :2])


def test_a_constant_channel_is_only_shifted():
    standardise = Standardiser.measure(np.full((3, 1, 4), 5.0))
    assert standardise(torch.tensor([[[5.0, 7.0]]])).tolist() == [[[0, 2]]]
