import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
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

GRIDS = [(101,), (27, 38), (17, 20, 23)]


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


@pytest.mark.parametrize("grid", GRIDS)
def test_classes(grid):
    model, (x, y) = pooled(len(grid)), bright_or_dark(20, grid, seed=1)
    run = fit(model, bright_or_dark(16, grid), (x, y), steps=30, lr=0.03, batch_size=8)
    assert len(grids(run)) > 2
    assert grids(run)[-1] == grid
    assert run.metrics == pytest.approx(
        {"accuracy": 1, "loss": F.cross_entropy(model.eval()(x), y).item()}, rel=1e-4
    )


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_vectors(shape):
    x, labels = bright_or_dark()
    y = (2.0 * labels - 1).view(-1, *[1] * len(shape)).expand(-1, *shape)
    run = fit(pooled(outputs=max((1, *shape))), (x, y), steps=60, lr=0.03)
    each = [f"rmse[{i}]" for i in range(y[0].numel())] if y[0].numel() > 1 else []
    assert list(run.metrics) == ["mse", "mae", "loss", *each]
    assert run.metrics["mse"] < 0.1


@pytest.mark.parametrize("grid", GRIDS)
def test_label_maps_with_an_ignored_value(grid):
    x = waves(12, grid)
    y = (x[:, 0] > 0).long().masked_fill(x[:, 0].abs() < 0.2, 7)
    y[0] = 7
    model = dense(len(grid), outputs=2)
    run = fit(model, (x, y), ignore_index=7, steps=60, lr=0.03, batch_size=1)
    assert len(grids(run)) > 2
    guess, kept = model(x).argmax(1), y != 7
    ious = [
        ((guess == c) & (y == c)).sum() / (((guess == c) | (y == c)) & kept).sum() for c in (0, 1)
    ]
    assert run.metrics["mean_iou"] == pytest.approx(np.mean(ious))
    assert run.metrics["mean_iou"] > 0.95
    assert run.metrics["loss"] == pytest.approx(
        F.cross_entropy(model(x), y, ignore_index=7).item(), rel=1e-3
    )


@pytest.mark.parametrize(
    ("void", "loss"),
    [
        (255, None),
        (9, nn.CrossEntropyLoss(ignore_index=9)),
        (9, partial(F.cross_entropy, ignore_index=9)),
        (9, lambda out, y: F.cross_entropy(out, y, ignore_index=9)),
    ],
)
def test_the_ignored_value_is_found(void, loss):
    x = waves(8)
    y = (x[:, 0] > 0).to(torch.uint8).masked_fill(x[:, 0].abs() < 0.2, void)
    y[0] = void
    run = fit(dense(), (x, y), loss=loss, steps=10, batch_size=1)
    assert run.summary["data"]["task"]["ignore_index"] == void


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("scale", [1, 2])
def test_fields_also_on_a_finer_grid(grid, scale):
    model = nn.Sequential(dense(len(grid), outputs=1), nn.Upsample(scale_factor=scale))
    y = -waves(8, tuple(scale * edge for edge in grid))
    run = fit(model, (waves(8, grid), y), steps=50, lr=0.03, batch_size=2)
    assert len(grids(run)) > 2
    assert run.metrics["mse"] < 0.05


def test_one_logit_means_two_classes():
    assert fit(pooled(outputs=1), bright_or_dark(), steps=30, lr=0.03).metrics["accuracy"] == 1
    x = waves(8)
    assert fit(dense(outputs=1), (x, x > 0), steps=60, lr=0.03).metrics["mean_iou"] > 0.9


def test_an_output_that_is_not_a_bare_tensor():
    class Wrapped(nn.Sequential):
        def forward(self, x):
            return {"extra": None, "logits": super().forward(x)}

    assert fit(Wrapped(*pooled()), bright_or_dark(), steps=30, lr=0.03).metrics["accuracy"] == 1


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


@pytest.mark.parametrize(
    ("budget", "steps"), [({"steps": 1}, 1), ({"steps": 13}, 13), ({"epochs": 3}, 18)]
)
def test_a_counted_budget_covers_all_levels_and_ends_at_full_size(budget, steps):
    run = fit(pooled(), bright_or_dark(), batch_size=8, **budget)
    assert run.steps == sum(stage["steps"] for stage in run.summary["stages"]) == steps
    assert grids(run)[-1] == (32, 32)


def test_a_budget_that_probing_uses_up_gets_a_warning():
    with pytest.warns(cf.CoarsefineWarning, match="more seconds"):
        assert fit(pooled(), bright_or_dark(), seconds=1e-9, method="plain").steps == 1


@pytest.mark.filterwarnings("ignore:Probing took")
def test_a_timed_budget_ends_at_full_size():
    run = fit(pooled(), bright_or_dark(), seconds=0.5, method=cf.Progressive(factors=[2]))
    assert grids(run)[-1] == (32, 32)
    assert sum(run.summary["phases"].values()) == pytest.approx(run.seconds)


def test_statistics_are_those_of_full_resolution_even_after_coarse_training():
    x = torch.randn(64, 1, 32, 32)
    model = nn.Sequential(nn.BatchNorm2d(1), pooled())
    run = fit(model, (x, torch.arange(64) % 2), steps=30, method=cf.Progressive([4], shares=[1, 0]))
    assert grids(run) == [(8, 8)]
    assert model[0].running_var.item() == pytest.approx(x.var().item(), rel=0.01)
    assert model[0].momentum == 0.1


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
    assert all(torch.equal(batch[:1], x.float()) for batch in seen)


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


def test_metrics_of_the_users_own():
    model, (x, y) = pooled(), bright_or_dark(50)
    metrics = {
        "margin": lambda out, y: (out[:, 1] - out[:, 0]).mean(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=2),
    }
    run = fit(model, (x, y), steps=30, lr=0.03, metrics=metrics)
    margin = metrics["margin"](model.eval()(x), y).item()
    assert (run.metrics["margin"], run.metrics["f1"]) == pytest.approx((margin, 1), abs=1e-4)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adafactor", "Adagrad", "LBFGS", "Rprop"])
def test_torchs_optimizers_survive_a_handover(name):
    model = flat()
    before = weights(model)
    run = fit(model, bright_or_dark(), steps=10, optimizer=getattr(torch.optim, name), lr=1e-3)
    assert len(grids(run)) > 2
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_a_model_that_needs_contiguous_tensors_gets_them(monkeypatch, tmp_path):
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    monkeypatch.setattr("coarsefine.planning.probe.SHORT_RUN_WORK", 0)
    data = (
        torch.randn(8, 3, 16, 16).contiguous(memory_format=torch.channels_last),
        torch.arange(8) % 2,
    )
    fit(Viewing(nn.Conv2d(3, 2, 1), nn.Linear(512, 2)), data, steps=60, out=tmp_path)
    assert events(tmp_path, "start")[0]["layout"] == "channels-first"


def test_a_loss_that_knows_nothing_of_the_ignored_value_still_leaves_it_out():
    x = waves(8)
    y, results = (x[:, 0] * 1.4 + 1.5).long(), []
    for loss in (F.cross_entropy, None):
        model = dense()
        fit(model, (x, y), loss=loss, ignore_index=0, steps=5, optimizer=SGD, lr=0.1)
        results.append(weights(model))
    torch.testing.assert_close(*results)


def test_outputs_of_the_users_loss_are_not_misjudged():
    x, y = bright_or_dark()
    options = {"steps": 40, "lr": 0.03}
    model = nn.Sequential(pooled(outputs=1), nn.Sigmoid())
    run = fit(
        model, (x, y), loss=lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()), **options
    )
    assert run.metrics["accuracy"] == 1
    run = fit(pooled(outputs=1), (x, y[:, None].float()), loss=nn.BCEWithLogitsLoss(), **options)
    assert next(iter(run.metrics)) == "loss"


def test_augment_moves_targets_by_their_task_and_not_their_shape():
    x = waves(8, (32,))
    run = fit(nn.Conv1d(1, 1, 1), (x, x[:, 0]), steps=150, lr=0.05, augment=cf.Augment())
    assert run.metrics["mse"] < 1e-3
    points, seen = torch.arange(8.0).view(4, 2).expand(48, 4, 2), []
    model = nn.Sequential(pooled(outputs=8), nn.Unflatten(1, (4, 2)))

    def loss(outputs, targets):
        seen.append(targets)
        return F.mse_loss(outputs, targets)

    fit(
        model,
        (bright_or_dark()[0], points),
        loss=loss,
        task="regress",
        steps=5,
        augment=cf.Augment(),
    )
    assert (torch.cat(seen) == points[0]).all()


def test_a_models_own_train_method_is_heeded():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    model = FrozenNorm(*pooled())
    fit(model, bright_or_dark(), steps=5)
    assert (model[1].running_var == 1).all()


def test_a_target_without_its_border_is_never_squeezed_to_fit():
    x = waves(8)
    with pytest.warns(cf.CoarsefineWarning, match="full size only"):
        assert grids(fit(nn.Conv2d(1, 1, 9), (x, x[..., 4:-4, 4:-4]), steps=5)) == [(32, 32)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_model():
    run = fit(torch.jit.script(pooled()), bright_or_dark(), steps=30, lr=0.03)
    assert (run.metrics["accuracy"], len(grids(run))) == (1, 6)
