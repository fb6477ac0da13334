"""MRT and MRMF, against training loops written out by hand."""

import copy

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
    small,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import SGD, lr_scheduler

import coarsefine as cf

X, Y = DATA = bright_or_dark(8, (16, 16))
LR, MOMENTUM = 0.05, 0.9
BY_HAND = {
    "batch_size": len(X),
    "optimizer": lambda parameters: SGD(parameters, LR, MOMENTUM),
    "scheduler": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0),
}


class ByHand:
    """`small` under SGD with momentum, on whole batches."""

    def __init__(self, edge=16):
        self.weights, self.moments, self.edge = weights(small()), {}, 16
        while self.edge > edge:
            cells = self.weights["4.weight"].view(3, 2, self.edge // 4, -1)
            self.weights["4.weight"] = 4 * F.avg_pool2d(cells, 2).flatten(1)
            self.edge //= 2

    def train(self, steps, lr=LR, only=""):
        for _ in range(steps):
            free = {name: x.clone().requires_grad_() for name, x in self.weights.items()}
            outputs = torch.func.functional_call(small(), free, F.avg_pool2d(X, 16 // self.edge))
            F.cross_entropy(outputs, Y).backward()
            for name in (name for name in free if name.startswith(only)):
                self.moments[name] = MOMENTUM * self.moments.get(name, 0) + free[name].grad
                self.weights[name] = self.weights[name] - lr * self.moments[name]
        return self

    def doubled(self):
        finer = copy.deepcopy(self)
        for values, scale in ((finer.weights, 0.25), (finer.moments, 1)):
            cells = values["4.weight"].view(3, 2, self.edge // 4, -1)
            values["4.weight"] = scale * F.interpolate(cells, scale_factor=2).flatten(1)
        finer.edge *= 2
        return finer

    def over(self, coarse, restart):
        for name in ("0.weight", "0.bias"):
            self.weights[name], self.moments[name] = coarse.weights[name], coarse.moments[name]
        self.moments = {} if restart else self.moments
        return self


def trained(method, steps):
    model = small()
    run = fit(model, DATA, method=method, steps=steps, **BY_HAND)
    return weights(model), [stage["steps"] for stage in run.summary["stages"]]


def test_mrt_keeps_the_bottom_and_restarts_the_rest_at_a_lower_rate():
    ours, steps = trained(cf.MRT(shares=[6, 4]), 10)
    expected = ByHand().over(ByHand(8).train(6), restart=True).train(4, 0.4 * LR)
    assert steps == [6, 4]
    torch.testing.assert_close(ours, expected.weights)


def test_published_fusion_twice():
    method = cf.MRMF(
        2, fusion="published", shares=[8, 8, 4], dense_share=0.25, lrs=[0.05, 0.02, 0.01]
    )
    ours, steps = trained(method, 20)
    middle = ByHand(8).train(2, 0.02).over(ByHand(4).train(6, 0.05), restart=True).train(6, 0.02)
    expected = ByHand().train(2, 0.01).over(middle, restart=True).train(4, 0.01)
    assert steps == [6, 2, 6, 2, 4]
    torch.testing.assert_close(ours, expected.weights)


def test_aligned_fusion():
    ours, (alone, beside, branch, last) = trained(cf.MRMF(1, dense_share=0.2), 30)
    coarse = ByHand(8).train(alone)
    top = coarse.doubled().train(branch, only=("4.", "6."))
    expected = top.over(coarse.train(beside), restart=False).train(last)
    assert min(alone, beside, branch, last) > 2
    torch.testing.assert_close(ours, expected.weights)


def test_an_aligned_fusion_keeps_what_was_learned_and_mrt_does_not(tmp_path):
    losses = {}
    for method in ("mrt", "mrmf"):
        fit(flat(), bright_or_dark(), method=method, steps=120, lr=0.01, out=tmp_path / method)
        losses[method] = events(tmp_path / method, "handover")[-1]
    assert [handover["rule"] for handover in losses.values()] == ["transfer", "fusion"]
    assert max(*losses["mrt"]["before"], *losses["mrmf"]["before"], losses["mrmf"]["after"]) < 0.05
    assert losses["mrt"]["after"] > 0.3
    assert "Handovers" in (tmp_path / "mrmf" / "report.html").read_text()


@given(st.integers(1, 40), st.sampled_from(["aligned", "published"]))
def test_the_budget_is_spent_exactly_and_ends_at_full_size(steps, fusion):
    run = fit(small(), DATA, method=cf.MRMF(2, fusion=fusion), steps=steps, evaluations=1)
    assert run.steps == sum(stage["steps"] for stage in run.summary["stages"]) == steps
    assert grids(run)[-1] == (16, 16)


@pytest.mark.parametrize("method", ["mrt", "mrmf", cf.MRMF(fusion="published")])
@pytest.mark.parametrize("grid", [(256,), (33, 40), (16, 16, 16)])
def test_any_number_of_axes_and_any_head(method, grid):
    data = bright_or_dark(16, grid)
    run = fit(pooled(len(grid)), data, method=method, steps=60, lr=0.05)
    assert run.metrics["accuracy"] == 1
    fields = fit(dense(len(grid), 1), (data[0], 2 * data[0]), method=method, steps=8)
    assert len(set(grids(fields))) > 1


def test_each_level_has_its_batch_size_and_rate():
    seen = set()

    class Watched(SGD):
        def step(self):
            seen.add((*shapes[-1], round(self.param_groups[0]["lr"], 6)))

    shapes, model = [], small()
    model.register_forward_pre_hook(lambda _, x: shapes.append((x[0].shape[-1], len(x[0]))))
    method = cf.MRMF(batch_sizes=[8, 4, 2], lrs=[0.3, 0.2, 0.1], dense_share=0.2)
    run = fit(model, DATA, method=method, epochs=40, **BY_HAND | {"optimizer": Watched})
    assert seen == {(4, 8, 0.3), (8, 4, 0.2), (16, 2, 0.1)}
    assert run.summary["epochs"] == 40


def test_a_plateau_ends_a_stage_and_leaves_its_budget_to_the_later_ones():
    method = cf.MRT(shares=[50, 30, 20], patience=3, threshold=0.9)
    run = fit(small(), DATA, method=method, steps=100, batch_size=4, lr=1e-5)
    ends = [(stage["steps"], stage["ended"]) for stage in run.summary["stages"]]
    assert ends == [(8, "plateau"), (8, "plateau"), (84, "budget")]


def test_a_stage_that_improves_runs_to_its_share():
    method = cf.MRT(shares=[1, 1], patience=2, threshold=1e-4)
    assert trained(method, 20)[1] == [10, 10]


@pytest.mark.parametrize("method", ["mrt", "mrmf", cf.MRMF(fusion="published")])
@pytest.mark.parametrize("layer", [0, 4])
def test_frozen_layers_come_back_exactly(method, layer):
    model = small()
    frozen = weights(model[layer].requires_grad_(False))
    fit(model, DATA, method=method, steps=40)
    assert_same(weights(model[layer]), frozen)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cf.MRMF(3), r"Too many fusions.*2×2 fails.*at most 2"),
        (lambda: cf.MRT(10**9), "Too many transfers"),
        (lambda: cf.MRMF(factors=[2, 4]), "coarsest level first"),
        (lambda: cf.MRMF(0), "fusions must be a whole number"),
        (lambda: cf.MRMF(1, factors=[4, 2]), "one coarse level for each"),
        (lambda: cf.MRMF(1, lrs=[1, 2, 3]), "3 entries for the 2 levels"),
        (lambda: cf.MRMF(batch_sizes=[4, 0]), "entry of batch_sizes"),
        (lambda: cf.MRMF(fusion="literal"), "aligned, published"),
        (lambda: cf.MRMF(dense_share=1), "below 1"),
        (lambda: cf.MRMF(split="fc"), "split must be one of 0, 1"),
        (lambda: cf.MRT(split="0"), "nothing to train below"),
        (lambda: "coarse-only", "method must be one of"),
    ],
)
def test_bad_options_are_refused_before_training(make, message):
    model = small()
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(model, DATA, method=make(), steps=10)
    assert_same(weights(model), weights(small()))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("method", "of_cost", "least"), [(cf.MRMF, 0.6, 0.15), (cf.MRT, 0.7, 0.2)])
def test_full_resolution_gets_a_share_of_the_cost_and_enough_steps(dims, method, of_cost, least):
    data = bright_or_dark(8, [(4096,), (64, 64), (32, 32, 32)][dims - 1])
    plan = cf.plan(pooled(dims), data, steps=1000, method=method(factors=[4]), device="cpu")
    coarse = 4**-dims * of_cost / (1 - of_cost)
    due = max(least, coarse / (1 + coarse))
    assert plan["stages"][-1]["stage"]["share"] == pytest.approx(due, abs=0.01)
