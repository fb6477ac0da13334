import pytest
import torch
from helpers import assert_same, bright_or_dark, events, fit, flat, grids, pooled, weights
from scenarios import stop_after

import coarsefine as cf
from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.config.training import Recipe
from coarsefine.optim.optimizers import make_optimizer


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adafactor", "Adagrad", "LBFGS", "Rprop"])
def test_torchs_optimizers_survive_a_handover(name):
    model = flat()
    before = weights(model)
    run = fit(model, bright_or_dark(), steps=10, optimizer=getattr(torch.optim, name), lr=1e-3)
    assert len(grids(run)) > 2
    assert not torch.equal(model[0].weight, before["0.weight"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_built_in_optimizer_learns_and_is_remembered_on_resuming(name, tmp_path):
    data, options = bright_or_dark(16, (8, 8)), {"steps": 20, "method": "plain"}
    run = fit(unbroken := pooled(), data, optimizer=name, lr=0.03, **options)
    assert run.metrics["accuracy"] == 1
    options |= {"out": tmp_path}
    with stop_after(lambda controller: controller.total_steps == 3):
        fit(pooled(), data, optimizer=name, lr=0.03, checkpoint_seconds=0, **options)
    fit(resumed := pooled(), data, resume=True, **options)
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.parametrize(
    ("factory", "decay"),
    [(cf.Muon, "70%"), (type("Mine", (cf.Muon,), {}), "70%"), (torch.optim.SGD, "30%")],
)
def test_a_factorys_optimizer_gets_the_schedule_of_its_class(tmp_path, factory, decay):
    fit(pooled(), bright_or_dark(8), steps=1, method="plain", optimizer=factory, out=tmp_path)
    assert f"over the last {decay}" in " ".join(events(tmp_path, "start")[0]["reasons"])


def test_lr_sets_the_fastest_group_and_the_others_keep_their_ratios():
    def two_speeds(parameters):
        weight, bias = parameters
        return torch.optim.SGD([{"params": [weight], "lr": 4}, {"params": [bias], "lr": 1}])

    optimizer = make_optimizer(torch.nn.Linear(1, 1), Recipe(optimizer=two_speeds, lr=0.2))
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.2, 0.05])
