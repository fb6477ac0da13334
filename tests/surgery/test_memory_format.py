import pytest
import torch
from helpers import CONV

from coarsefine.surgery.memory_format import set_memory_format


@pytest.mark.parametrize("dims", [2, 3])
def test_one_input_channel_gives_outputs_in_the_chosen_memory_format(dims):
    layer, x = CONV[dims](1, 4, 3), torch.randn(2, 1, *[8] * dims)
    for channels_last in True, False:
        set_memory_format(layer, channels_last)
        assert (layer(x).stride(1) == 1) == channels_last
