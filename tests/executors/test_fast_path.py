"""When a fast path is taken, when the run falls back, and that trying leaves no trace."""

from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, bright_or_dark, fit, flat, weights

import coarsefine as cf
from coarsefine.executors.fast_path import DeviceLostError, FastPath
from coarsefine.executors.replica import Term
from coarsefine.grids.level import Level
from coarsefine.runtime.seeds import generator_states


class Scripted(FastPath):
    """A path on which a step takes `seconds`, or raises them, where a plain one takes 1."""

    name, min_speedup, remedy = "The path", 1.25, "Turn it off."

    def __init__(self, seconds):
        super().__init__(None, Level((8, 8)))
        self.seconds, self.is_on = seconds, False

    def switch(self, on):
        self.is_on = on

    def time_step(self):
        if self.is_on and isinstance(self.seconds, Exception):
            raise self.seconds
        return self.seconds if self.is_on else 1.0


@pytest.mark.parametrize("baseline", [None, 1.0])
@pytest.mark.parametrize(
    ("seconds", "required", "is_accepted", "reason"),
    [
        (0.5, False, True, "The path at 8×8 takes a step from 1000.0 to 500.0 ms."),
        (0.9, False, False, "900.0 ms. Training goes on without it."),
        (2.0, True, True, "2000.0 ms."),
        (TypeError("no kernel"), False, False, "no kernel. Training goes on without it."),
    ],
)
def test_a_path_is_accepted_if_it_works_and_is_faster_or_required(
    baseline, seconds, required, is_accepted, reason
):
    path = Scripted(seconds)
    outcome = path.attempt(path.time_step, required, baseline)
    assert outcome.is_accepted == is_accepted and outcome.reason.endswith(reason)
    assert not path.is_on


@pytest.mark.parametrize(
    ("error", "required", "message"),
    [
        (TypeError("no kernel"), True, "no kernel. Turn it off"),
        (DeviceLostError("lost"), False, "^lost"),
    ],
)
def test_a_failure_ends_the_run_if_there_is_no_falling_back(error, required, message):
    path = Scripted(error)
    with pytest.raises(cf.CoarsefineError, match=message):
        path.attempt(path.time_step, required)
    assert not path.is_on


def test_a_trial_step_that_fails_leaves_the_model_and_the_generators_as_they_were():
    def plan(probe):
        replica, level = probe._replica, probe.nearest((16, 16))
        term = Term(probe.trial_at(level), level)
        before, generators = weights(model), generator_states()
        with pytest.raises(KeyError), replica.trial_step(level):
            replica.gradient([term])
            assert any(x.shape != before[name].shape for name, x in weights(model).items())
            assert generator_states() != generators
            model.eval()
            raise KeyError
        assert_same(weights(model), before)
        assert generator_states() == generators and model.training
        assert all(parameter.grad is None for parameter in model.parameters())
        with replica.trial_step(no_grad=True):
            assert not torch.is_grad_enabled()
        return [cf.Stage(probe.full, 1, 8)]

    fit(model := flat(), bright_or_dark(8), steps=1, method=SimpleNamespace(plan=plan))
