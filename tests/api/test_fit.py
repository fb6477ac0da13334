import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    grids,
    pooled,
    waves,
    weights,
)
from torch import nn
from torch.optim import SGD, lr_scheduler

import coarsefine as cf


def test_plain_is_the_ordinary_training_loop():
    (x, y), ours = waves_and_means(), dense(outputs=1).double()
    theirs = copy.deepcopy(ours)
    make = partial(SGD, lr=0.1, momentum=0.9)
    cosine = lr_scheduler.CosineAnnealingLR
    fit(ours, (x, y), method="plain", epochs=7, batch_size=len(x), optimizer=make, scheduler=cosine)
    optimizer = make(theirs.parameters())
    schedule = cosine(optimizer, 7)
    for _ in range(7):
        optimizer.zero_grad()
        F.mse_loss(theirs(x), y).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_progressive_is_that_loop_on_block_means():
    (x, y), ours = waves_and_means(), dense(outputs=1).double()
    theirs = copy.deepcopy(ours)
    method = cf.Progressive(factors=(4, 2), shares=(3, 2, 1), restriction="mean")
    constant = partial(lr_scheduler.ConstantLR, factor=1)
    options = {"optimizer": torch.optim.Adam, "lr": 0.01, "scheduler": constant}
    fit(ours, (x, y), method=method, steps=6, batch_size=len(x), **options)
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    for factor in (4, 4, 4, 2, 2, 1):
        optimizer.zero_grad()
        F.mse_loss(theirs(F.avg_pool2d(x, factor)), F.avg_pool2d(y, factor)).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def waves_and_means():
    x = waves(8).double()
    return x, x.abs()


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
def test_the_model_and_the_process_come_back_clean(layout):
    model, data = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), pooled(channels=3)), bright_or_dark()
    model[1][1].eval()
    frozen, text, attributes = weights(model[1][1]), str(model), set(vars(model))
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    fit(model, data, steps=10, tuning=cf.Tuning(layout=layout, threads=2))
    assert (str(model), set(vars(model))) == (text, attributes)
    assert [module.training for module in (model, model[1][1])] == [True, False]
    assert torch.equal(model[1][1].running_mean, frozen["running_mean"])
    assert all(p.is_contiguous() and p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert (random.getstate(), torch.get_num_threads()) == (states[2], 1)


def test_values_reach_the_model_as_given():
    x, seen = torch.randint(256, (1, 1, 8, 8), dtype=torch.uint8), []
    model = pooled()
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    fit(model, (x.numpy(), np.array([1])), steps=2, method="plain")
    assert seen and all(torch.equal(batch[:1], x.float()) for batch in seen)


def test_the_seed_alone_decides_the_result(tmp_path):
    results = []
    for options in (
        {},
        {"evaluations": 7, "out": tmp_path, "tuning": cf.Tuning(cache_gb=0)},
        {"tuning": cf.Tuning(cache=False, keep_memory=False)},
        {"seed": 1},
    ):
        model = flat()
        torch.rand(len(results))
        fit(model, bright_or_dark(), steps=21, augment=cf.Augment(), **options)
        results.append(weights(model))
    assert len(events(tmp_path, "evaluation")) == 7
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    assert not torch.equal(results[0]["0.weight"], results[3]["0.weight"])


def test_a_models_own_train_method_is_heeded():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    model = FrozenNorm(*pooled())
    fit(model, bright_or_dark(), steps=5)
    assert (model[1].running_var == 1).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_model():
    run = fit(torch.jit.script(pooled()), bright_or_dark(), steps=30, lr=0.03)
    assert (run.metrics["accuracy"], len(grids(run))) == (1, 5)
