from itertools import pairwise

import pytest
import torch
from helpers import bright_or_dark, fit, grids, pooled
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import coarsefine as cf
from coarsefine.config.budget import Budget
from coarsefine.grids.level import Level
from coarsefine.plans import Plan, Plateau, Stage
from coarsefine.training.fusion import group_sizes
from coarsefine.training.stages import StageController, TimedPlan


@pytest.mark.parametrize(
    ("budget", "steps"),
    [({"steps": 1}, 1), ({"steps": 13}, 13), ({"epochs": 3}, 18), ({"epochs": 1.1}, 7)],
)
def test_a_counted_budget_covers_all_levels_and_ends_at_full_size(budget, steps):
    run = fit(pooled(), bright_or_dark(), batch_size=8, **budget)
    assert run.steps == sum(stage["steps"] for stage in run.summary["stages"]) == steps
    assert grids(run)[-1] == (32, 32)


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.integers(1, 200))
def test_an_own_loop_changes_level_within_a_step_of_fit(shares, steps):
    plan = Plan(Stage(Level((edge,)), share, 1) for edge, share in enumerate(shares, 1))
    controller, taken = StageController(TimedPlan(plan), Budget("steps", steps), 10), []
    while not controller.finished:
        [state] = controller.begin(0)
        while controller.continues(state):
            taken.append(state.grid)
            controller.count_step(state, 0)
        controller.end(0)
    counted = [controller.stage_at(step).level.grid for step in range(steps)]
    assert len(taken) == steps and counted[-1] == taken[-1]
    for stage in plan:
        ours, theirs = (sum(g <= stage.level.grid for g in one) for one in (taken, counted))
        assert abs(ours - theirs) <= 1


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


@given(st.floats(0.01, 100), st.integers(2, 64))
def test_no_other_division_of_the_ranks_ends_sooner(ratio, count):
    first, second = group_sizes((ratio, 1.0), count)
    assert first + second == count
    assert abs(first - count * ratio / (1 + ratio)) < 1 or 1 in (first, second)
    times = [max(ratio / n, 1 / (count - n)) for n in range(1, count)]
    assert all(a >= b for a, b in pairwise(times[:first]))
    assert all(a <= b for a, b in pairwise(times[first - 1 :]))


@pytest.mark.parametrize(
    "losses",
    [[10, 9.5, 9.2], [10, 9.5, 8, 7.9, 7.8], [10, 12, 10], [-10, -10.5, -12, -12.5, -13]],
    ids=["slow", "a gain starts the count again", "against the best", "negative"],
)
def test_a_plateau_is_two_epochs_in_a_row_that_gain_less_than_a_tenth(losses):
    plan = Plan([Stage(Level((8,)), 1, 4, plateau=Plateau(patience=2, threshold=0.1))])
    controller = StageController(TimedPlan(plan), Budget("steps", 100), epoch_size=8)
    [state] = controller.begin(now=0)
    for loss in losses:
        assert controller.continues(state)
        state.epoch_losses = [loss - 1, loss + 1]
        controller.after_epoch(state)
    assert state.ended == "plateau"
