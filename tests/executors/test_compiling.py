"""Which stages are compiled, and what happens when the compiler fails."""

from types import SimpleNamespace

import torch
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, weights
from torch import nn

import coarsefine as cf

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


class Counting:
    """A compiler's backend that changes nothing, and notes the grids that it is given."""

    def __init__(self):
        torch.compiler.reset()
        self.edges = []

    def __call__(self, graph, examples):
        self.edges += [x.shape[-1] for x in examples if x.ndim == 4 and x.shape[-1] > 3]
        return graph


def test_a_compiled_model_is_not_compiled_for_probes_and_short_stages():
    backend, eager = Counting(), flat()
    fit(eager, TRAIN, VAL, steps=20)
    fit(torch.compile(model := flat(), backend=backend), TRAIN, VAL, steps=20)
    assert backend.edges == []
    assert_same(weights(eager), weights(model))


def test_each_stage_is_compiled_once_if_asked_and_trains_alike():
    backend, how = Counting(), {"steps": 20, "method": cf.Progressive([2]), "evaluations": 4}
    fit(eager := flat(), TRAIN, VAL, **how)
    fast = torch.compile(model := flat(), backend=backend, dynamic=False)
    run = fit(fast, TRAIN, VAL, tuning=cf.Tuning(compile=True), **how)
    assert backend.edges == [16, 32]
    assert [stage["compiled"] for stage in run.summary["stages"]] == [True, True]
    torch.testing.assert_close(weights(eager), weights(model))


def test_a_compiled_stage_needs_no_gradients_for_its_frozen_layers():
    def fit_last_layer(model, **options):
        names = tuple(name for name, _ in model.named_parameters())[-2:]
        method = SimpleNamespace(plan=lambda probe: [cf.Stage(probe.full, 1, 8, trained=names)])
        fit(model, TRAIN, steps=3, method=method, **options)

    def backend(graph, examples):
        required.extend(tuple(x.shape) for x in examples if x.requires_grad)
        return graph

    torch.compiler.reset()
    required, eager, model = [], pooled(), pooled()
    fit_last_layer(eager)
    fit_last_layer(torch.compile(model, backend=backend), tuning=cf.Tuning(compile=True))
    assert sorted(required) == [(2,), (2, 6)]
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(weights(eager), weights(model))


def test_a_compiler_that_gives_wrong_gradients_is_not_used(tmp_path):
    def wrong(graph, examples):
        return lambda *inputs: [-output for output in graph(*inputs)]

    torch.compiler.reset()
    model = torch.compile(nn.Sequential(*pooled()), backend=wrong)
    run = fit(model, TRAIN, steps=2, method="plain", tuning=cf.Tuning(compile=True), out=tmp_path)
    assert run.summary["stages"][0]["compiled"] is False
    assert "other gradients" in events(tmp_path, "decision")[0]["text"]


def test_a_compiler_that_fails_does_not_end_the_run(tmp_path):
    def broken(graph, examples):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    model = torch.compile(nn.Sequential(*pooled()), backend=broken)
    run = fit(model, TRAIN, steps=5, method="plain", tuning=cf.Tuning(compile=True), out=tmp_path)
    assert run.summary["stages"][0]["compiled"] is False
    assert "Training goes on without it" in events(tmp_path, "decision")[0]["text"]
