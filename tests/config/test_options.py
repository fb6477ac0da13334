"""Each option is declared once, and reaches Python, the flags and the run's identity from there."""

import inspect
import pydoc
import typing
from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import assert_same, bright_or_dark, fit, flat, pooled, waves, weights

import coarsefine as cf
from coarsefine.cli.options import COMMANDS
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.options import descriptions_of, flags_of, names_of
from coarsefine.config.training import Recipe, TrainConfig

DATA = bright_or_dark()


@pytest.mark.parametrize(
    ("function", "classes"), [(cf.fit, [TrainConfig]), (cf.compare, [Recipe, CompareOptions])]
)
def test_the_signature_and_the_help_have_every_option(function, classes):
    parameters = inspect.signature(function).parameters
    keywords = {n: p.default for n, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    assert keywords == {field.name: field.default for kind in classes for field in fields(kind)}
    assert parameters["device"].annotation == str | torch.device | None
    assert typing.get_type_hints(function).keys() == {*parameters, "return"}
    page = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
    for kind in classes:
        for name in names_of(kind):
            assert f"{name}: {descriptions_of(kind)[name][:12]}" in page


def test_train_has_a_flag_for_every_option_that_can_be_typed():
    flags = {name for group in COMMANDS["train"].groups for name in flags_of(group)}
    python_only = {"metrics", "scheduler", "augment", "keys", "kinds", "step"}
    assert set(names_of(TrainConfig)) - flags == python_only | {"tuning", "progress", "callbacks"}


def test_an_option_is_in_the_config_file_and_cannot_change_on_resuming(tmp_path):
    given = {"ignore_index": 7, "label_smoothing": 0.2, "accumulate": 2, "seed": 5, "stop_at": 2.0}
    given |= {"clip": 3.0, "average": True, "class_weights": "balanced", "periodic": True}
    given |= {"keep": "best", "patience": 9, "metric": "loss"}
    fit(flat(), DATA, DATA, steps=2, out=tmp_path, **given)
    assert given.items() <= yaml.safe_load((tmp_path / "config.yaml").read_text()).items()
    assert fit(flat(), DATA, DATA, out=tmp_path, resume=True).steps == 2
    for name, other in {"clip": 1.0, "average": False, "keep": "last", "patience": 2}.items():
        with pytest.raises(cf.CoarsefineError, match=f"its {name} was {given[name]}"):
            fit(flat(), DATA, DATA, out=tmp_path, resume=True, **{name: other})


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match=r"fit\(\) got an unexpected keyword argument 'epoch'"):
        cf.fit(flat(), DATA, epoch=3)
    with pytest.raises(cf.CoarsefineError, match="Did you mean 'weight_decay'"):
        cf.compare(flat, DATA, DATA, seconds=1, weigth_decay=0.1)


def trained(**options):
    fit(model := flat().double(), DATA, steps=6, method="plain", **options)
    return weights(model)


def test_label_smoothing_is_torchs():
    smoothed = trained(loss=torch.nn.CrossEntropyLoss(label_smoothing=0.2))
    torch.testing.assert_close(trained(label_smoothing=0.2), smoothed, rtol=1e-6, atol=1e-8)
    assert not torch.allclose(trained()["6.weight"], smoothed["6.weight"])


def test_weight_decay_is_adamws():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 1e-3, (0.8, 0.999), weight_decay=3.0, fused=True)

    assert_same(trained(weight_decay=3), trained(optimizer=adamw))


def test_weight_decay_reaches_your_optimizer_and_spares_the_groups_that_have_none():
    def sgd(decay):
        def make(parameters):
            groups = [{"params": parameters[:1], "weight_decay": decay}, {"params": parameters[1:]}]
            return torch.optim.SGD(groups, 0.1)

        return make

    assert_same(trained(optimizer=sgd(0.01), weight_decay=0.5), trained(optimizer=sgd(0.5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 1}, r"in \[0, 1\)"),
        ({"label_smoothing": "0.1"}, r"in \[0, 1\)"),
        ({"label_smoothing": 0.1, "loss": F.cross_entropy}, "for the default loss"),
        ({"label_smoothing": 0.1, "train": (waves(8), torch.randn(8, 2))}, "is for labels"),
        ({"weight_decay": -1}, "zero or a number above zero"),
        ({"weight_decay": 0.1, "optimizer": torch.optim.Rprop}, "Rprop has no weight decay"),
    ],
)
def test_an_option_that_cannot_have_its_effect_is_refused(options, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(**{"model": pooled(), "train": DATA, "steps": 2} | options)
