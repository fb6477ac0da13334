import pytest
import torch
from helpers import (
    bright_or_dark,
    fit,
    flat,
    grids,
    weights,
)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adafactor", "Adagrad", "LBFGS", "Rprop"])
def test_torchs_optimizers_survive_a_handover(name):
    model = flat()
    before = weights(model)
    run = fit(model, bright_or_dark(), steps=10, optimizer=getattr(torch.optim, name), lr=1e-3)
    assert len(grids(run)) > 2
    assert not torch.equal(model[0].weight, before["0.weight"])
