import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from coarsefine.surgery.products import ProductCounter


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 5, stride=2, groups=2), (3, 4, 20)),
        (nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (2, 2, 8, 9)),
        (nn.ConvTranspose3d(4, 2, 2, stride=2), (1, 4, 3, 3, 3)),
        (nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2)), (2, 3, 5)),
        (lambda x: F.conv2d(input=x, weight=torch.ones(3, 2, 2, 2)), (2, 2, 5, 5)),
    ],
)
def test_products_are_half_of_the_operations_that_torch_counts(layer, shape):
    with ProductCounter() as ours:
        layer(torch.ones(shape))
    with FlopCounterMode(display=False) as theirs:
        layer(torch.ones(shape))
    assert 2 * ours.count == theirs.get_total_flops() > 0
