import pytest
import torch
from helpers import bright_or_dark, fit, flat, grids, weights

from coarsefine.config.training import Recipe
from coarsefine.optim.optimizers import make_optimizer


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adafactor", "Adagrad", "LBFGS", "Rprop"])
def test_torchs_optimizers_survive_a_handover(name):
    model = flat()
    before = weights(model)
    run = fit(model, bright_or_dark(), steps=10, optimizer=getattr(torch.optim, name), lr=1e-3)
    assert len(grids(run)) > 2
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_lr_sets_the_fastest_group_and_the_others_keep_their_ratios():
    def two_speeds(parameters):
        weight, bias = parameters
        return torch.optim.SGD([{"params": [weight], "lr": 4}, {"params": [bias], "lr": 1}])

    optimizer = make_optimizer(torch.nn.Linear(1, 1), Recipe(optimizer=two_speeds, lr=0.2))
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.2, 0.05])
