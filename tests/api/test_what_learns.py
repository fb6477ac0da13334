"""Everything that has a gradient learns, and what has none is named."""

import pytest
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, fit, pooled, waves
from torch import nn

import coarsefine as cf

X, Y = bright_or_dark(8, (16, 16))
QUICK = {"steps": 4, "batch_size": 8, "evaluations": 1, "method": "plain"}


class Uncertain(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, targets):
        return F.mse_loss(outputs, targets) / self.log_variance.exp() + self.log_variance


@pytest.mark.parametrize("in_closure", [False, True])
def test_the_parameters_of_a_loss_learn_as_in_a_plain_loop(in_closure):
    model, loss = dense(outputs=1), Uncertain()
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        loss(model(X), X).backward()
        optimizer.step()
    ours, constant = Uncertain(), lambda o: torch.optim.lr_scheduler.ConstantLR(o, 1.0)
    given = (lambda outputs, targets: ours(outputs, targets)) if in_closure else ours
    options = {"optimizer": torch.optim.SGD, "lr": 0.1, "scheduler": constant}
    fit(dense(outputs=1), (X, X), loss=given, **options, **QUICK)
    torch.testing.assert_close(ours.log_variance, loss.log_variance)
    assert ours.log_variance != 0 and ours.log_variance.grad is None


def test_a_network_in_eval_mode_stays_fixed():
    features, before = dense(seed=1).eval(), dense(seed=1)
    fit(dense(outputs=1), (X, X), loss=lambda a, b: F.mse_loss(features(a), features(b)), **QUICK)
    assert features[0].weight.equal(before[0].weight)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = pooled(), pooled()

    def forward(self, x):
        return {"out": self.main(x), "aux": self.aux(x)}


def test_a_head_with_no_gradient_is_named():
    with pytest.warns(cf.CoarsefineWarning, match=r"no gradient to aux\.0, aux\.1, aux\.5, which"):
        fit(Auxiliary(), (X, Y), **QUICK)


class Deep(nn.Module):
    def __init__(self, stacks):
        super().__init__()
        self.fine, self.coarse, self.stacks = dense(outputs=1), dense(outputs=1, seed=1), stacks

    def forward(self, x):
        if not self.training:
            return self.fine(x)
        if self.stacks:
            return torch.stack([self.fine(x), self.coarse(x)], 1)
        return [self.fine(x), self.coarse(F.avg_pool2d(x, 2))]


@pytest.mark.parametrize("stacks", [False, True])
def test_deep_supervision_with_an_own_loss_equals_the_built_in_one(stacks):
    data, options = (waves(2), waves(2, seed=1)), QUICK | {"batch_size": 2}
    fit(built_in := Deep(stacks), data, **options)
    fit(ours := Deep(stacks), data, loss=lambda a, b: (a - b).square().mean(), **options)
    torch.testing.assert_close(ours.state_dict(), built_in.state_dict())


def test_a_loss_for_all_outputs_gets_them_all_and_a_list_in_eval_mode():
    def loss(outputs, targets):
        assert isinstance(outputs, list)
        counts.add(len(outputs))
        return sum(F.mse_loss(x, F.interpolate(targets, x.shape[2:])) for x in outputs)

    counts = set()
    fit(Deep(False), (X, X), loss=loss, **QUICK)
    assert counts == {1, 2}


class LikeTimm:
    """Has the protocol of timm's schedulers, which are told the epoch or the update."""

    def __init__(self, optimizer, t_in_epochs):
        self.groups, self.t_in_epochs = optimizer.param_groups, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.groups[0]["lr"] = 1e-3 / (1 + epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.groups[0]["lr"] = 1e-3 / (1 + num_updates)

    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("scheduler", "last"),
    [
        (lambda optimizer, steps: LikeTimm(optimizer, True), 7),
        (lambda optimizer: LikeTimm(optimizer, False), 7),
        (lambda optimizer: LikeTimm(optimizer, True), 3),
    ],
)
def test_timms_schedulers(scheduler, last):
    run = fit(pooled(), (X, Y), scheduler=scheduler, **QUICK | {"steps": 8, "batch_size": 4})
    assert run.history[-1]["lr"] == pytest.approx(1e-3 / (1 + last))


def test_trials_share_no_learning_and_the_best_model_comes_with_its_loss(tmp_path):
    options = {"seconds": 0.1, "seeds": 1, "tries": [], "ladder": [2], "progress": False}
    cf.compare(lambda: dense(outputs=1), (X, X), (X, X), loss=(loss := Uncertain()), **options)
    assert loss.log_variance == 0
    options = QUICK | {
        "keep": "best",
        "evaluations": 4,
        "lr": 0.1,
        "metric": "loss",
        "out": tmp_path,
    }
    run = fit(dense(outputs=1), (X, X), (X, -9 * X), loss=loss, **options)
    assert run.summary["kept_step"] < 4
    assert run.metrics["loss"] == pytest.approx(min(row["loss"] for row in run.history))
    fit(dense(outputs=1), (X, X), (X, -9 * X), loss=(again := Uncertain()), resume=True, **options)
    assert again.log_variance == loss.log_variance != 0
