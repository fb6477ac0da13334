from contextlib import contextmanager
from itertools import combinations, permutations, product

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CONV,
    NORM,
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    grids,
    waves,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import coarsefine as cf
from coarsefine.config.training import TrainConfig
from coarsefine.estimators import multilevel
from coarsefine.estimators.allocation import work_units
from coarsefine.estimators.multilevel import telescope
from coarsefine.estimators.variance import measure_levels
from coarsefine.grids.level import Level
from coarsefine.runs.setup import Setup
from coarsefine.training.preparation import TrainingData, prepared

PUBLISHED = cf.MGE(allocation="published")


class Bench:
    """A model in double precision, with the levels that `mge` chooses for it."""

    def __init__(self, model, problem, method):
        setup = Setup(model, problem, method)
        self.replica, self.problem = setup.replica, problem
        [stage] = setup.planner().plan(method)
        self.levels = stage.level, *stage.coarser

    def at(self, index, rows):
        batch = self.problem.train.fetch(torch.tensor(rows).numpy())
        for level in self.levels[1 : index + 1]:
            batch = batch.at(level)
        return batch

    def estimate(self, parts, chunked=False):
        batches = [[self.at(index, rows) for rows in own] for index, own in enumerate(parts)]
        self.replica.gradient(telescope(self.levels, batches, chunked, 0))
        return torch.cat([p.grad.flatten() for p in self.replica.model.parameters()])


@contextmanager
def bench(model, data, method, **options):
    config = TrainConfig(device="cpu", batch_size=2, steps=1, **options)
    with prepared(model.double(), TrainingData(data), config) as problem:
        yield Bench(model, problem, method)


def autograd(model, x, y, loss=F.mse_loss):
    gradients = torch.autograd.grad(loss(model(x), y), model.parameters())
    return torch.cat([gradient.flatten() for gradient in gradients])


def fields(count, grid):
    y = waves(count, grid).double()
    return y + 0.3 * torch.randn_like(y), y


def normed(dims=2):
    layers = CONV[dims](1, 4, 3, padding=1), NORM[dims](4), nn.Tanh(), CONV[dims](4, 1, 1)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("rule", ["mean", "decimate", "antialias"])
@pytest.mark.parametrize("grid", [(37,), (21, 16), (16, 17, 18)])
def test_one_batch_at_every_level_gives_the_fine_gradient(grid, rule):
    model, (x, y) = normed(len(grid)), fields(2, grid)
    with bench(model, (x, y), cf.MGE(3, restriction=rule)) as b:
        assert len(b.levels) == 3
        torch.testing.assert_close(b.estimate([[[0, 1]]] * 3, True), autograd(model, x, y))


def test_so_it_does_with_dropout_and_a_flattened_head():
    model, (x, y) = flat(), bright_or_dark(4)
    with bench(model, (x.double(), y), cf.MGE(3)) as b:
        one, three = (b.estimate([[[0, 1, 2]]] * count, True) for count in (1, 3))
        assert one.norm() > 0.1
        torch.testing.assert_close(three, one)
    assert model[-1].in_features == 256


def test_a_coarse_term_reaches_the_full_size_head():
    """For a linear model, the loss on block means is that on their prolongation."""
    model, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), bright_or_dark(4, (8, 8))
    x = x.double()
    with bench(model, (x, y), cf.MGE(2)) as b:
        means = F.interpolate(F.avg_pool2d(x, 2), scale_factor=2)
        fine, coarse, other = (
            autograd(model, inputs[rows], y[rows], F.cross_entropy)
            for inputs, rows in ((x, [0]), (means, [0]), (means, [1, 2]))
        )
        torch.testing.assert_close(b.estimate([[[0]], [[1], [2]]]), fine - coarse + other)


def test_the_mean_over_all_batches_is_the_full_gradient():
    model, (x, y) = dense(outputs=1), fields(3, (16, 16))
    with bench(model, (x, y), cf.MGE(3, restriction="decimate")) as b:
        twos = [[[i], [j]] for i, j in combinations(range(3), 2)]
        every = list(product([[[i]] for i in range(3)], twos, twos))
        mean = sum(map(b.estimate, every)) / len(every)
        torch.testing.assert_close(mean, autograd(model, x, y))


@pytest.mark.parametrize("loss", [None, lambda x, y: (x - y).square().sum().sqrt()])
def test_chunks_keep_it_unbiased_where_samples_interact(loss):
    model, (x, y) = dense(outputs=1) if loss else normed(), fields(3, (8, 8))
    with bench(model, (x, y), cf.MGE(2), loss=loss) as b:
        plain = sum(autograd(model, x[[i]], y[[i]], loss or F.mse_loss) for i in range(3)) / 3
        twos = [[[i], [j]] for i, j in permutations(range(3), 2)]
        every = list(product([[[i]] for i in range(3)], twos))
        means = [sum(b.estimate(p, chunked) for p in every) / 18 for chunked in (True, False)]
    torch.testing.assert_close(means[0], plain)
    assert (means[1] - plain).norm() > 1e-3 * plain.norm()


@pytest.mark.parametrize(
    ("make", "options", "sizes"),
    [
        (lambda: dense(outputs=1), {}, [2, 2, 4, 4, 8]),
        (lambda: dense(outputs=1), {"loss": F.l1_loss}, [2, 2, 2, 2, 4, 4, 4]),
        (normed, {}, [2, 2, 2, 2, 4, 4, 4]),
    ],
)
def test_a_step_frees_each_graph_before_the_next(make, options, sizes):
    model, calls = make(), []

    def record(_, inputs, output):
        if output.requires_grad:
            calls.append(len(output))
            output.register_hook(lambda _: calls.append("backward"))

    model.register_forward_hook(record)
    fit(model, fields(8, (32, 32)), method=PUBLISHED, steps=1, batch_size=2, **options)
    assert calls[-2 * len(sizes) :] == [call for size in sizes for call in (size, "backward")]


def test_both_halves_of_a_difference_see_the_same_noise():
    model, seen = dense(outputs=1), []
    model.register_forward_hook(lambda _, x, y: seen.append(x[0]) if y.requires_grad else None)
    fit(model, waves(8), task="denoise", method=PUBLISHED, steps=1, batch_size=2)
    for fine, coarse in (seen[-5:-3], seen[-3:-1]):
        assert torch.equal(fine[..., 1::2, 1::2], coarse)


def test_the_published_schedule_counts_its_work_units():
    levels = [Level((edge, edge)) for edge in (128, 64, 32, 16)]
    assert work_units(levels, [16, 32, 64, 128], (128, 128)) == 37
    data, options = (waves(128, (64, 64)),) * 2, {"batch_size": 16, "evaluations": 1}
    run = fit(nn.Conv2d(1, 1, 1), data, method=PUBLISHED, steps=2, **options)
    assert run.summary["work_units"] == 2 * 37
    method = cf.FullMultiscale(schedule="published")
    run = fit(nn.Conv2d(1, 1, 1), data, method=method, steps=3750 // 125, **options)
    assert grids(run) == [(8, 8), (16, 16), (32, 32), (64, 64)]
    assert [125 * stage["steps"] for stage in run.summary["stages"]] == [2000, 1000, 500, 250]
    assert 125 * run.summary["work_units"] == 28_750


def test_variances_are_those_of_autograd():
    model, (x, y) = dense(outputs=1), fields(6, (16, 16))
    kinds = {"inputs[0]": "field", "targets[0]": "field"}
    with bench(model, (x, y), cf.MGE(2, restriction="mean"), kinds=kinds) as b:
        parts = [b.at(0, [row, row + 1]) for row in (0, 2, 4)]
        found = measure_levels(b.replica, b.levels, parts, None, b.problem.group)
    parts = [part.tensors for part in parts]
    fine = torch.stack([autograd(model, *part) for part in parts])
    coarse = torch.stack([autograd(model, *(F.avg_pool2d(p, 2) for p in part)) for part in parts])
    unit = float(fine.var(0).sum())
    assert found.variances == pytest.approx([1, float(coarse.var(0).sum()) / unit])
    assert found.differences == pytest.approx([float((fine - coarse).var(0).sum()) / unit])
    products = [float(a @ b) for a, b in combinations(fine, 2)]
    assert found.signal == pytest.approx(max(0, sum(products) / 3 / (2 * unit)))
    assert found.costs == pytest.approx([1, 0.25])


def test_a_loader_that_does_not_shuffle_reaches_every_level():
    x, model, seen = torch.arange(6.0).view(6, 1, 1).expand(6, 1, 16), dense(1, 1), set()
    loader = DataLoader(TensorDataset(x, x), 1, collate_fn=lambda b: default_collate(b))
    model.register_forward_hook(
        lambda _, x, y: (
            seen.update((y.shape[-1], v) for v in x[0][:, 0, 0].tolist())
            if y.requires_grad
            else None
        )
    )
    fit(model, loader, method=cf.MGE(2, allocation="published"), steps=40)
    assert seen == set(product([16, 8], range(6)))


def test_a_head_is_shared_inside_data_parallel_too():
    fit(plain := flat(), bright_or_dark(), method=PUBLISHED, steps=1)
    fit(nn.DataParallel(wrapped := flat()), bright_or_dark(), method=PUBLISHED, steps=1)
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())


def offsets(count=64, edge=64):
    """Labels that the input does not explain, and that every grid shows alike."""
    x = waves(count, (edge, edge))
    return x, x + torch.randn(count, 1, 1, 1, generator=torch.Generator().manual_seed(0))


def test_adaptive_mge_keeps_levels_that_agree_and_drops_the_rest(tmp_path):
    options = {"method": cf.MGE(restriction="mean"), "steps": 10, "batch_size": 4, "lr": 1e-9}
    x, noise = waves(64, (128, 128)), torch.randn(64, 1, 128, 128)
    chessboard = (torch.arange(128)[:, None] + torch.arange(128)) % 2 * 2.0 - 1
    cases = {
        "agree": offsets(edge=128),
        "differ": (chessboard + 0 * x, noise[..., :1, :1] * chessboard),
    }
    for name, data in cases.items():
        model = nn.Conv2d(1, 1, 1)
        nn.init.constant_(model.weight, 1 if name == "agree" else 0)
        nn.init.zeros_(model.bias)
        fit(model, data, out=tmp_path / name, **options)
    [agree], [differ] = (events(tmp_path / name, "allocation") for name in cases)
    assert differ["batches"] == [4] and differ["differences"][0] == pytest.approx(1, abs=1e-3)
    assert agree["batches"][0] == 4 < agree["batches"][-1] and agree["differences"][0] < 1e-3
    assert "The levels of the gradient" in (tmp_path / "agree" / "report.html").read_text()


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("method", ["mge", "full-multiscale"])
def test_an_allocation_survives_a_resume(method, loader, tmp_path, monkeypatch):
    monkeypatch.setattr(multilevel, "allocate", lambda found, *_: (1, 3)[: len(found.costs)])
    monkeypatch.setattr(multilevel, "FIRST_MEASUREMENT", 1)
    data, draw = waves(10, (16, 16)), multilevel.Multilevel.draw
    if loader:
        data = DataLoader(
            TensorDataset(data), 4, shuffle=True, collate_fn=lambda b: default_collate(b)
        )
    options = {"task": "denoise", "method": method, "steps": 12, "augment": cf.Augment()}
    unbroken, resumed = dense(outputs=1), dense(outputs=1, seed=1)
    expected = fit(unbroken, data, **options)

    def stopping(self, step):
        if step == 10:
            raise KeyboardInterrupt
        return draw(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(multilevel.Multilevel, "draw", stopping)
        fit(dense(outputs=1), data, out=tmp_path, checkpoint_seconds=0, **options)
    run = fit(resumed, data, out=tmp_path, resume=True, **options)
    assert_same(weights(resumed), weights(unbroken))
    assert run.summary["work_units"] == expected.summary["work_units"]
    assert [len(event["batches"]) for event in events(tmp_path, "allocation")] == [2]


@pytest.mark.parametrize("method", [PUBLISHED, cf.FullMultiscale(schedule="published")])
def test_label_maps_and_classes_are_learned(method):
    x = waves(16)
    run = fit(
        dense(outputs=2), (x, (x[:, 0] > 0).long()), method=method, steps=40, lr=0.05, batch_size=2
    )
    assert run.metrics["accuracy"] > 0.9
    assert (
        fit(flat(), bright_or_dark(), method=method, steps=20, lr=0.01, batch_size=4).metrics[
            "accuracy"
        ]
        == 1
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cf.MGE(6), "levels is 6, but samples of 32×32 allow 4"),
        (lambda: cf.FullMultiscale(shares=[1] * 5), "levels is 5"),
        (lambda: cf.FullMultiscale(2, shares=[1] * 3), "3 entries for 2 levels"),
        (lambda: cf.FullMultiscale(schedule="paper"), "adaptive, published"),
        (lambda: cf.MGE(0), "levels must be a whole number"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(dense(outputs=1), fields(4, (32, 32)), method=make(), steps=1)
