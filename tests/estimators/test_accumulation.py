import pytest
import torch
from helpers import dense, fit, waves, weights
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf


@pytest.mark.parametrize("method", ["plain", "progressive", cf.MGE(2, allocation="published")])
def test_accumulated_batches_equal_one_large_batch_also_with_ignored_cells(method):
    x = waves(24).double()
    y = (x[:, 0] > 0).long().masked_fill(x[:, 0] > 0.7, 255)
    sizes, small, large = [], dense().double(), dense().double()
    small.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    how = {"method": method, "epochs": 4, "ignore_index": 255}
    run = fit(small, (x, y), batch_size=4, accumulate=3, **how)
    fit(large, (x, y), batch_size=12, **how)
    assert (run.steps, max(sizes)) == (8, 4)
    torch.testing.assert_close(weights(small), weights(large))


def test_a_loader_gives_several_of_its_own_batches_to_a_step():
    def loader(size):
        return DataLoader(TensorDataset(x, x.square()), size, sampler=list(range(len(x))))

    x, small, large = waves(24).double(), dense(outputs=1).double(), dense(outputs=1).double()
    fit(small, loader(4), accumulate=2, epochs=2, method="plain")
    fit(large, loader(8), epochs=2, method="plain")
    torch.testing.assert_close(weights(small), weights(large))
