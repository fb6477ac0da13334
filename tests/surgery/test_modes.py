"""Which layers train in which mode, and how the model comes back."""

import pytest
import torch
from helpers import bright_or_dark, fit, flat
from torch import nn

import coarsefine as cf

DATA = bright_or_dark(16, (8, 8))


class Published(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(block(1), block(4)).eval()


def block(channels):
    return nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.1))


def head():
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(4, 2))


def network():
    return nn.Sequential(nn.Sequential(block(1), block(4)), head())


def loaded(model):
    return model.eval()


def new_head(model):
    model.eval()[1] = head()
    return model


def new_stem(model):
    model.eval()[0][0][0] = nn.Conv2d(1, 4, 3, padding=1)
    return model


def new_head_on_frozen_block(model):
    new_head(model)[0][0].requires_grad_(False)
    return model


def head_around_published(model):
    return nn.Sequential(Published.from_pretrained(), head())


def loaded_and_wrapped(model):
    return nn.DataParallel(torch.compile(model.eval(), backend="eager"))


def train_in_eval(model):
    model.eval()[0][1].train()
    return model


def train_in_eval_in_train(model):
    model[0].eval()[1].train()
    return model


def frozen_body(model):
    model[0].eval()
    return model


@pytest.mark.parametrize(
    ("prepare", "trains"),
    [
        (loaded, [True, True, True]),
        (new_head, [True, True, True]),
        (new_stem, [True, True, True]),
        (head_around_published, [True, True, True]),
        (loaded_and_wrapped, [True, True, True]),
        (new_head_on_frozen_block, [False, True, True]),
        (train_in_eval, [False, True, False]),
        (train_in_eval_in_train, [False, True, True]),
        (frozen_body, [False, False, True]),
    ],
)
def test_only_the_layers_that_the_user_froze_stay_in_eval_mode(prepare, trains):
    model, seen = prepare(network()), []
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    dropouts = [m for m in model.modules() if isinstance(m, nn.Dropout)]
    modes = [m.training for m in model.modules()]

    def note(event):
        if event["event"] == "loss":
            seen.append([m.training for m in dropouts])

    fit(model, DATA, DATA, steps=3, evaluations=3, method="plain", callbacks=[note])
    assert [bool(norm.running_mean.any()) for norm in norms] == trains
    assert seen and all(step == trains for step in seen)
    assert [m.training for m in model.modules()] == modes


def failing_at(kind):
    def fail(event):
        if event["event"] == kind:
            raise KeyError

    return {"callbacks": [fail]}


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
@pytest.mark.parametrize(
    "failure",
    [
        {"method": cf.MRT(split="absent")},
        {"scheduler": lambda optimizer: 3},
        *map(failing_at, ("start", "loss")),
    ],
)
def test_the_model_comes_back_as_it_was_after_any_error(failure, layout):
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            self[0].requires_grad_(False)
            return super().train(mode)

    def facts():
        tensors = [(t.shape, t.stride(), t.requires_grad) for t in model.parameters()]
        return tensors, [m.training for m in model.modules()]

    last = nn.Sequential(block(1), block(4), nn.Conv2d(4, 4, 1))
    model = Freezing(
        last.to(memory_format=torch.channels_last), block(4), nn.Conv2d(4, 1, 1), flat()
    )
    model[1].eval()[1].train()
    before = facts()
    options = {"method": "progressive", "tuning": cf.Tuning(layout=layout), **failure}
    with pytest.raises((cf.CoarsefineError, KeyError)):
        fit(model, bright_or_dark(16), steps=12, **options)
    assert facts() == before
