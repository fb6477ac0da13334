"""The learning rate that the optimizer finds at each step."""

import numpy as np
import pytest
import torch
from helpers import bright_or_dark, fit, pooled

import coarsefine as cf


def rates(**options):
    seen = []

    class Watched(torch.optim.SGD):
        def step(self):
            seen.append(self.param_groups[0]["lr"])

    fit(pooled(), bright_or_dark(8), optimizer=Watched, lr=2, **options)
    return seen


@pytest.mark.parametrize("method", ["plain", cf.Progressive([4, 2])])
def test_by_default_it_rises_holds_and_falls_once_over_all_stages(method):
    middles = (np.arange(20) + 0.5) / 20
    shares = np.interp(middles, [0, 0.099, 0.7, 1], [0.01, 1, 1, 0])
    assert rates(steps=20, method=method) == pytest.approx(2 * shares)


def test_a_stages_factor_does_not_reach_the_later_stages():
    """This scheduler goes on from the learning rate that it finds in the optimizer."""

    class SlowMiddle:
        def plan(self, probe):
            return [cf.Stage(probe.full, 1, 8, lr_factor=factor) for factor in (1, 0.1, 1)]

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    found = rates(steps=6, method=SlowMiddle(), scheduler=halving)
    assert found == pytest.approx([2, 1, 0.05, 0.025, 0.125, 0.0625])
