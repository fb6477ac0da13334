"""What a model keeps through `get_extra_state`."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import bright_or_dark, fit, flat
from torch import nn

import coarsefine as cf

DATA = bright_or_dark(16)


class Counter(nn.Module):
    def __init__(self, kind=int):
        super().__init__()
        self.kind, self.state = kind, {"passes": []}

    def forward(self, x):
        self.state["passes"].append(self.kind(x.shape[-1]))
        return x

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def counting(kind=int):
    return nn.Sequential(Counter(kind), flat())


@pytest.mark.parametrize("method", ["auto", "progressive", "mrt"])
def test_it_sees_only_the_steps_and_is_saved(tmp_path, method):
    model = counting()
    run = fit(model, DATA, DATA, method=method, steps=12, evaluations=3, out=tmp_path)
    widths = [stage["grid"][1] for stage in run.summary["stages"] for _ in range(stage["steps"])]
    if method != "mrt":  # That starts again from the untrained model.
        assert model[0].state == {"passes": widths}
    assert cf.load(tmp_path, counting()).model[0].state == model[0].state


def test_it_resumes(tmp_path):
    def stop(event):
        if event["event"] == "stage" and event["step"] > 3:
            raise KeyError

    whole, broken = counting(), counting()
    options = {"method": "progressive", "steps": 12, "checkpoint_seconds": 0}
    fit(whole, DATA, **options)
    with pytest.raises(KeyError):
        fit(counting(), DATA, out=tmp_path, callbacks=[stop], **options)
    fit(broken, DATA, out=tmp_path, resume=True)
    assert broken[0].state == whole[0].state


@pytest.mark.parametrize("kind", [np.float64, np.array, range])
def test_it_may_hold_numpy_values(tmp_path, kind):
    fit(counting(kind), DATA, steps=2, method="plain", out=tmp_path)
    passes = cf.load(tmp_path, counting(kind)).model[0].state["passes"]
    assert passes == [kind(32)] * 2 and type(passes[0]) is type(kind(32))


@pytest.mark.parametrize("kind", [np.random.default_rng, Fraction])
def test_what_cannot_be_stored_is_refused_before_the_first_step(tmp_path, kind):
    model = counting(kind)
    before = model[1][0].weight.clone()
    with pytest.raises(cf.CoarsefineError, match=r"0._extra_state of the model's state cannot"):
        fit(model, DATA, steps=2, out=tmp_path / "r")
    assert torch.equal(model[1][0].weight, before) and not (tmp_path / "r").exists()
    assert len(fit(model, DATA, steps=2) and model[0].state["passes"]) == 2
