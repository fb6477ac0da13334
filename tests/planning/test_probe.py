"""Choosing levels under a budget of time, with a scripted clock in place of the real one."""

import pytest
import torch
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, time_steps_by, weights
from torch import nn

import coarsefine as cf

pytestmark = pytest.mark.filterwarnings("ignore:Probing took")


def planned(cost, tmp_path, monkeypatch, method="progressive"):
    """The edges chosen when a whole batch at an edge takes `cost(edge)` seconds."""
    now, model = [0.0], pooled()

    def advance(_, args):
        if len(args[0]) > 2:
            now[0] += cost(args[0].shape[-1])

    model.register_forward_pre_hook(advance)
    time_steps_by(lambda: now[0], monkeypatch)
    monkeypatch.setattr("coarsefine.planning.step_timer.SLOW_SAMPLE", 1e9)  # It is really timed.
    fit(model, bright_or_dark(8, (64, 64)), seconds=0.05, method=method, out=tmp_path)
    return [stage["level"]["grid"][0] for stage in events(tmp_path, "start")[0]["plan"]]


def test_levels_that_are_mostly_overhead_are_left_out(tmp_path, monkeypatch):
    """A step at 32 costs 0.852 of one at 40, and one at 16 costs 0.89 of one at 24."""
    assert planned(lambda edge: 48**2 + edge**2, tmp_path, monkeypatch) == [24, 40, 48, 64]


def test_one_slow_timing_does_not_cost_a_level(tmp_path, monkeypatch):
    hiccups = {16: 1e6}
    edges = planned(lambda edge: edge**2 + hiccups.pop(edge, 0), tmp_path, monkeypatch)
    assert edges == [16, 24, 32, 40, 48, 64]


def test_no_cheaper_level_means_full_size_with_a_warning(tmp_path, monkeypatch):
    with pytest.warns(cf.CoarsefineWarning, match="hardly cheaper"):
        assert planned(lambda edge: 1, tmp_path, monkeypatch) == [64]


@pytest.mark.parametrize("batch_size", [2, 32])
def test_probing_takes_under_a_twentieth_of_a_minute_when_a_step_takes_a_second(
    batch_size, monkeypatch
):
    """The clock is scripted: it moves with the cells that pass through the model."""
    now, model = [0.0], pooled()

    def advance(_, args):
        share = 1 if torch.is_grad_enabled() else 0.4
        now[0] += share * args[0].numel() / (batch_size * 64 * 64)

    model.register_forward_pre_hook(advance)
    monkeypatch.setattr("coarsefine.runtime.clock.now", lambda: now[0])
    data = bright_or_dark(64, (64, 64))
    run = fit(model, data, seconds=60, batch_size=batch_size, evaluations=1)
    phases = run.summary["phases"]
    assert len(run.summary["stages"]) >= 3
    assert 0 < phases["probing"] + phases["reviews"] < 0.05 * 60


def test_a_layer_on_which_torch_crashes_keeps_its_layout(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 1, 2), *pooled(channels=8))
    with pytest.warns(cf.CoarsefineWarning, match="torch can crash"):
        fit(
            model, bright_or_dark(), steps=3, tuning=cf.Tuning(layout="channels-last"), out=tmp_path
        )
    assert events(tmp_path, "start")[0]["layout"] == "channels-first"


@pytest.mark.parametrize("dims", [2, 3])
def test_grey_samples_with_their_channel_last_in_memory_train_channels_first(dims):
    x = torch.rand(8, *[8] * dims, 1).movedim(-1, 1)
    model, seen = pooled(dims), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.is_contiguous()))
    fit(model, (x, torch.arange(8) % 2), steps=3, tuning=cf.Tuning(layout="channels-first"))
    assert seen and all(seen)


def test_one_sample_a_step_counts_the_same_work(tmp_path):
    for size in (1, 2):
        fit(pooled(), bright_or_dark(), steps=6, batch_size=size, out=tmp_path / str(size))
    one, two = (events(tmp_path / size, "start")[0]["costs"] for size in "12")
    assert one == pytest.approx(two, rel=0.01)


@pytest.mark.parametrize("method", ["auto", "mrmf", "mge"])
def test_too_little_memory_for_the_finest_level_is_found_at_the_start(method):
    def scarce(module, given):
        if given[0].numel() > 8 * 32 * 32:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    (model := flat()).register_forward_pre_hook(scarce)
    with pytest.warns(cf.CoarsefineWarning, match="accumulated over passes of 8"):
        assert fit(model, bright_or_dark(), method=method, steps=20, batch_size=16).steps == 20
    before = weights(model := pooled())
    model.register_forward_pre_hook(scarce)
    with pytest.raises(cf.CoarsefineError, match=r"allocate"):
        fit(model, bright_or_dark(4, (128, 128)), method=method, steps=20)
    assert_same(before, weights(model))


def test_a_model_that_needs_contiguous_tensors_gets_them(monkeypatch, tmp_path):
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    monkeypatch.setattr("coarsefine.planning.probe.SHORT_RUN_WORK", 0)
    data = (
        torch.randn(8, 3, 16, 16).contiguous(memory_format=torch.channels_last),
        torch.arange(8) % 2,
    )
    fit(Viewing(nn.Conv2d(3, 2, 1), nn.Linear(512, 2)), data, steps=60, out=tmp_path)
    assert events(tmp_path, "start")[0]["layout"] == "channels-first"


def test_a_stage_on_windows_is_timed_with_its_own_batch_size(monkeypatch):
    class Timed:
        def plan(self, probe):
            stage = cf.Stage(probe.level((32, 32), "mean", (16, 16)), 1.0, 6)
            seconds.append(probe.timer.stage_seconds(stage))
            return cf.Plan([stage])

    def spend(_, inputs):
        now[0] += inputs[0].numel()

    now, seconds, model = [0.0], [], pooled()
    model.register_forward_pre_hook(spend)
    time_steps_by(lambda: now[0], monkeypatch)
    fit(model, bright_or_dark(8), method=Timed(), batch_size=2, steps=1)
    assert seconds == [6 * 16 * 16]
