"""The options `clip` and `average`, against hand-written loops and closed forms."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, weights
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

import coarsefine as cf
from coarsefine.methods import METHODS

DATA = bright_or_dark(16)
WHOLE_BATCHES = {
    "method": "plain",
    "batch_size": 16,
    "optimizer": partial(torch.optim.SGD, lr=0.5),
    "scheduler": lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0),
}
pytestmark = pytest.mark.filterwarnings("ignore:One process runs", "ignore:The 2 stages are uneven")


def vector(model):
    return parameters_to_vector(model.parameters()).detach()


def by_hand(steps, clip=math.inf):
    """Returns the weights after each step of gradient descent."""
    optimizer, path = torch.optim.SGD((model := pooled()).parameters(), 0.5), []
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(DATA[0]), DATA[1]).backward()
        clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        path.append(vector(model))
    return torch.stack(path)


def test_clip_is_the_norm_of_the_whole_gradient():
    fit(model := pooled(), DATA, steps=4, clip=0.05, **WHOLE_BATCHES)
    torch.testing.assert_close(vector(model), by_hand(4, clip=0.05)[-1])
    assert (vector(model) - by_hand(4)[-1]).norm() > 0.1


def test_accumulated_passes_are_clipped_together():
    def linear():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    fit(whole := linear(), DATA, steps=3, clip=0.05, **WHOLE_BATCHES)
    fit(
        parts := linear(),
        DATA,
        steps=3,
        clip=0.05,
        **WHOLE_BATCHES | {"batch_size": 4},
        accumulate=4,
    )
    torch.testing.assert_close(vector(parts), vector(whole))


def test_the_stages_of_a_pipeline_together_keep_to_clip():
    how = WHOLE_BATCHES | {"method": "layer-parallel"}
    fit(model := pooled(), DATA, steps=1, clip=1e-3, **how)
    assert (vector(model) - vector(pooled())).norm() == pytest.approx(0.5e-3, rel=0.01)


def test_lbfgs_is_not_clipped():
    with pytest.raises(cf.CoarsefineError, match="Leave clip out"):
        fit(pooled(), DATA, steps=1, clip=1, optimizer=torch.optim.LBFGS)


def test_the_average_weights_each_step_by_a_rising_power_of_its_number():
    fit(model := pooled(), DATA, steps=12, average=True, **WHOLE_BATCHES)
    counts = torch.tensor([float(math.prod(range(t, t + 7))) for t in range(1, 13)])
    torch.testing.assert_close(vector(model), counts @ by_hand(12) / counts.sum())


def test_an_evaluation_scores_the_average_and_leaves_training_alone(tmp_path):
    how = {"average": True, **WHOLE_BATCHES}
    short = fit(pooled(), DATA, DATA, steps=6, **how)
    fit(unwatched := pooled(), DATA, DATA, steps=12, evaluations=1, **how)
    fit(watched := pooled(), DATA, DATA, steps=12, evaluations=2, out=tmp_path, **how)
    assert events(tmp_path, "evaluation")[0]["metrics"] == pytest.approx(short.metrics)
    assert_same(weights(watched), weights(unwatched))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_averages_and_resumes_exactly(method, tmp_path):
    def stop(event):
        if event["event"] == "evaluation" and event["step"] >= 22:
            raise KeyboardInterrupt

    how = {"method": method, "steps": 24, "batch_size": 8, "clip": 0.5, "evaluations": 12}
    fit(last := flat(), DATA, average=False, **how)
    fit(unbroken := flat(), DATA, average=True, **how)
    with pytest.raises(KeyboardInterrupt):
        fit(flat(), DATA, out=tmp_path, checkpoint_seconds=0, callbacks=stop, average=True, **how)
    fit(resumed := flat(seed=1), DATA, out=tmp_path, resume=True)
    assert_same(weights(resumed), weights(unbroken))
    assert (vector(last) - vector(unbroken)).norm() < 0.02 * vector(last).norm()
