"""What `auto` chooses."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from coarsefine.methods.common.filling import with_batch_for_update
from helpers import (
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    fit_by_cells,
    grids,
    pooled,
    stripes,
    waves,
    weights,
)
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from coarsefine.config.budget import Budget
from coarsefine.grids.level import Level
from coarsefine.methods.auto import Auto, _with_larger_batch
from coarsefine.models.unet import UNet
from coarsefine.plan import Stage


def test_a_ladder_that_saves_little_is_only_for_smooth_inputs():
    smooth, labels = waves(16, (256,)), torch.arange(16) % 2
    assert grids(fit(pooled(1), (smooth, labels), steps=20))[0] == (64,)
    assert grids(fit(pooled(1), (smooth + torch.randn_like(smooth), labels), steps=20)) == [(256,)]


def test_a_field_of_fine_detail_gets_windows_and_a_smooth_one_grids():
    smooth = waves(16, (64, 64))
    noisy = smooth + 0.3 * torch.randn_like(smooth)
    detail = fit(dense(outputs=1), (noisy, smooth), steps=10)
    assert [stage["window"] for stage in detail.summary["stages"]] == [(16, 16), (24, 24), (32, 32)]
    broad = fit(dense(outputs=1), (smooth, smooth.roll(9, -1).square()), steps=20)
    assert grids(broad)[0] == (16, 16)
    assert not any(stage["window"] for stage in broad.summary["stages"])


def test_a_field_gets_no_grids_if_the_model_depends_on_the_size_of_a_cell():
    smooth, model = waves(8, (32, 32)), UNet(2, 1, 1, widths=[4, 4, 4, 4], scale=[1, 1])
    assert grids(fit(model, (smooth, smooth.cumsum(-1)), steps=6)) == [(32, 32)]


@pytest.mark.parametrize(("dilation", "first"), [(1, 16), (48, 32)])
def test_windows_grow_with_what_the_model_sees(tmp_path, dilation, first):
    model = nn.Conv2d(1, 1, 3, padding=dilation, dilation=dilation)
    nn.init.zeros_(model.weight)
    run = fit(model, waves(4, (128, 128)), task="denoise", steps=10, out=tmp_path)
    assert run.summary["stages"][0]["window"] == [first, first]
    assert f"sees {2 * dilation + 1} cells" in " ".join(events(tmp_path, "start")[0]["reasons"])


def test_a_model_that_sees_everything_ends_on_whole_samples():
    model = nn.Sequential(*dense(outputs=1), nn.InstanceNorm2d(1))
    run = fit(model, waves(4, (64, 64)), task="denoise", steps=20)
    assert [stage["window"] for stage in run.summary["stages"]][-2:] == [(32, 32), None]


def test_a_pretrained_model_is_spared_the_grids_that_it_does_not_recognise(tmp_path):
    (checked := pooled())(stripes(8, 0)[0])
    assert min(grids(fit(checked, stripes(64, 0), steps=20))) == (8, 8)
    fit(model := pooled(), stripes(64, 0), method="plain", steps=150, lr=1e-2)
    run = fit(model, stripes(64, 2), stripes(64, 3), steps=40, out=tmp_path)
    assert min(grids(run)) > (16, 16)
    assert "correlation of only" in " ".join(events(tmp_path, "start")[0]["reasons"])
    assert run.metrics["accuracy"] > 0.95


def beats(count, seed, length=1024):
    """Spikes all along a signal, which point up or down."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    spikes = (torch.rand(count, 1, length, generator=generator) < 0.05).float()
    spikes = (spikes - spikes.roll(1, -1) / 2 - spikes.roll(-1, -1) / 2) * 4
    noise = torch.randn(count, 1, length, generator=generator)
    return spikes * (2 * labels - 1).view(-1, 1, 1) + 0.3 * noise, labels


def test_a_pooled_model_gets_growing_windows_of_a_spiky_signal():
    run = fit(pooled(1), beats(64, 0), beats(32, 1), steps=130, lr=0.05)
    assert [stage["window"] for stage in run.summary["stages"]] == [(256,), (512,), None]
    assert run.metrics["accuracy"] == 1


def test_signals_get_no_windows_if_smooth_or_positions_count_or_no_review_would_come():
    def with_cells(pool, cells):
        return nn.Sequential(nn.Conv1d(1, 2, 3, 4), pool, nn.Flatten(), nn.Linear(2 * cells, 2))

    smooth, spiky = (waves(8, (1024,)), torch.arange(8) % 2), beats(8, 0)
    for model, data, steps in (
        (pooled(1), smooth, 130),
        (with_cells(nn.Identity(), 256), spiky, 130),
        (with_cells(nn.AdaptiveAvgPool1d(4), 4), spiky, 130),
        (pooled(1), spiky, 50),
    ):
        stages = fit(model, data, steps=steps, evaluations=1).summary["stages"]
        assert not any(stage["window"] for stage in stages)


@pytest.mark.parametrize(
    ("shared", "shading", "window"), [(2, 0, (64, 64)), (0.5, 0, None), (0, 2, None)]
)
def test_large_images_get_windows_if_their_details_are_much_alike(shared, shading, window):
    class Planned(Exception):
        pass

    class Peek(Auto):
        def plan(self, probe):
            assert probe.traits.likeness() == pytest.approx(shared**2 / (1 + shared**2), abs=0.02)
            assert super().plan(probe)[0].level.window == window
            raise Planned

    images = shared * torch.randn(192, 192) + torch.randn(4, 1, 192, 192)
    images += torch.linspace(-shading, shading, 192)
    with pytest.raises(Planned):
        fit(pooled(), (images, torch.arange(4) % 2), method=Peek(), steps=130)


def test_windows_are_given_up_if_the_label_lies_in_one_place(tmp_path):
    def one_event(count, seed):
        torch.manual_seed(seed)
        signals, labels = 0.3 * torch.randn(count, 1, 1024), torch.arange(count) % 2
        signals[torch.arange(count), 0, torch.randint(1024, (count,))] = 16.0 * labels - 8
        return signals, labels

    model = pooled(1)
    model[3] = nn.AdaptiveMaxPool1d(1)
    run = fit(model, one_event(256, 0), one_event(256, 1), steps=150, out=tmp_path)
    assert [stage["steps"] for stage in run.summary["stages"]] == [50, 100]
    assert events(tmp_path, "decision")[0]["to_full"]


class WithCoordinates(nn.Module):
    def forward(self, x):
        return x + torch.linspace(-1, 1, x.shape[-1])


def strided():
    return nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2))


@pytest.mark.filterwarnings("ignore:Probing took")
@pytest.mark.parametrize(
    ("make_model", "budget", "window"),
    [
        (strided, {"seconds": 0.5}, [32, 32]),
        (strided, {"steps": 6}, None),
        (lambda: strided().insert(0, WithCoordinates()), {"seconds": 0.5}, None),
    ],
)
def test_large_label_maps_get_windows_if_time_counts_and_position_does_not(
    make_model, budget, window, tmp_path
):
    images = waves(2, (384, 384))
    fit(make_model(), (images, (images[:, 0] > 0).long()), evaluations=1, out=tmp_path, **budget)
    last = events(tmp_path, "start")[0]["plan"][-1]["level"]
    assert (last["grid"], last["window"]) == ([384, 384], window)


def test_a_field_of_fine_detail_gets_no_windows_if_position_counts():
    smooth = waves(16, (64, 64))
    model = dense(outputs=1).insert(0, WithCoordinates())
    run = fit(model, (smooth + 0.3 * torch.randn_like(smooth), smooth), steps=4)
    assert [stage["window"] for stage in run.summary["stages"]] == [None]


def pretrained():
    """Its statistics and its first kernel look trained."""
    torch.manual_seed(0)
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))
    model[1].running_var.fill_(2)
    model[0].weight.data += torch.linspace(-1, 1, 8).view(8, 1, 1, 1)
    return model


def trained_in_each_stage(model, tmp_path, **options):
    fit(model, bright_or_dark(8, (16, 16)), steps=8, evaluations=1, out=tmp_path, **options)
    return [set(stage["trained"]) for stage in events(tmp_path, "start")[0]["plan"]]


@pytest.mark.parametrize(("steps", "unfrozen"), [(40, False), (500, True)])
def test_fine_tuning_starts_with_the_last_layer_and_spares_the_first(steps, unfrozen):
    def note(event):
        if event["event"] == "stage":
            moved.append({n for n, p in model.named_parameters() if not p.equal(before[n])})

    before, moved = weights(model := pretrained()), []
    run = fit(model, bright_or_dark(8, (16, 16)), steps=steps, callbacks=note, evaluations=1)
    assert moved[1] == {"7.weight", "7.bias"}
    assert not model[3].weight.equal(before["3.weight"])
    assert model[0].weight.equal(before["0.weight"]) != unfrozen
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert run.metrics["accuracy"] == 1


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=x.requires_grad)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[3].requires_grad_(False),
        lambda model: model[0].reset_parameters(),
        lambda model: model.insert(3, Checkpointed(model.pop(3))),
    ],
    ids=["the user froze a layer", "a new first layer", "a reentrant checkpoint"],
)
def test_nothing_is_frozen_where_that_could_do_harm(change, tmp_path):
    change(model := pretrained())
    assert not any(trained_in_each_stage(model, tmp_path))


def test_the_last_layer_is_one_that_learns_and_later_layers_include_scalars(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.spare = weight_norm(nn.Linear(16, 2)), nn.Linear(16, 2)
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return {"out": self.main(x) * self.scale, "spare": self.spare(x)}

    (model := pretrained())[7] = Heads()
    last, later, *_ = trained_in_each_stage(model, tmp_path)
    assert last == {f"7.main.{name}" for name, _ in model[7].main.named_parameters()}
    assert "7.scale" in later and "0.weight" not in later


def test_fine_tuning_resumes_exactly(tmp_path):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    data, how = bright_or_dark(8, (16, 16)), {"steps": 20, "evaluations": 2}
    fit(unbroken := pretrained(), data, **how)
    with pytest.raises(KeyboardInterrupt):
        fit(pretrained(), data, out=tmp_path, checkpoint_seconds=0, callbacks=stop, **how)
    (resumed := pretrained())[1].reset_running_stats()
    fit(resumed, data, out=tmp_path, resume=True)
    assert_same(weights(resumed), weights(unbroken))


def from_scratch():
    (model := pretrained())[0].reset_parameters()
    model[1].reset_running_stats()
    return model


def test_a_timed_run_favours_fine_levels_and_freezes_early_layers_there(monkeypatch, tmp_path):
    def note(event):
        if event["event"] == "stage":
            kernels.append([model[index].weight.clone() for index in (0, 3)])

    model, kernels, data = from_scratch(), [], bright_or_dark(8, (32, 32))
    run, plan = fit_by_cells(model, data, 150, monkeypatch, tmp_path, callbacks=note)
    shares = [0.04, 0.12, 0.2, 0.24, 0.22, 0.16, 0.02]
    assert [stage["share"] for stage in plan] == pytest.approx(shares)
    moved = [[not a.equal(b) for a, b in zip(*pair, strict=True)] for pair in pairwise(kernels)]
    assert moved == [[True, True]] * 4 + [[False, True]] * 2
    assert not model[0].weight.equal(kernels[-1][0])
    assert run.metrics["accuracy"] == 1


def test_giving_up_the_coarse_levels_leaves_no_layer_frozen(monkeypatch, tmp_path):
    inputs, labels = torch.zeros(8, 1, 32, 32), torch.arange(8) % 2
    run, plan = fit_by_cells(from_scratch(), (inputs, labels), 150, monkeypatch, tmp_path)
    assert events(tmp_path, "decision")[0]["to_full"]
    assert any(stage["trained"] for stage in plan)
    assert not any(plan[stage["stage"]]["trained"] for stage in run.summary["stages"])


@pytest.mark.parametrize(
    ("change", "seconds"),
    [
        (lambda model: None, 40),
        (lambda model: model[3].requires_grad_(False), 90),
        (lambda model: model.insert(3, Checkpointed(model.pop(3))), 90),
    ],
    ids=["a short run", "the user froze a layer", "a reentrant checkpoint"],
)
def test_no_layer_settles_where_that_could_do_harm(change, seconds, monkeypatch, tmp_path):
    change(model := from_scratch())
    _, plan = fit_by_cells(model, bright_or_dark(8, (32, 32)), seconds, monkeypatch, tmp_path)
    assert len(plan) == 6
    assert not any(stage["trained"] for stage in plan)


@pytest.mark.parametrize(("seconds", "edges"), [(3000, [32]), (300, [16, 24, 32])])
def test_a_long_run_has_one_size_of_window(seconds, edges, monkeypatch, tmp_path):
    model, data, plan = dense(outputs=1), waves(4, (64, 64)), []

    def leave_once_planned(event):
        plan.extend(event["plan"])
        raise InterruptedError

    options = {"task": "denoise", "callbacks": [leave_once_planned]}
    with pytest.raises(InterruptedError):
        fit_by_cells(model, data, seconds, monkeypatch, tmp_path, **options)
    assert [stage["level"]["window"][0] for stage in plan] == edges


@pytest.mark.parametrize(
    ("overhead", "exchange", "given", "size"),
    [
        (0.1, 0, False, 32),
        (5, 0, False, 64),
        (0.1, 5, False, 64),
        (99, 0, False, 128),
        (99, 0, True, 32),
    ],
)
def test_a_batch_grows_only_where_that_is_nearly_free(overhead, exchange, given, size):
    probe = SimpleNamespace(
        budget=Budget("seconds", 60),
        batch_is_given=given,
        full=Level((32, 32)),
        work=lambda level: math.prod(level.grid),
        pass_seconds=lambda level: overhead + exchange + math.prod(level.grid) / 64,
        epoch_size=10_000,
        data_ranks=1,
        loading_seconds=0,
        has_filled=False,
        reasons=[],
    )
    assert _with_larger_batch(probe, Stage(Level((8, 8)), 0.1, 32)).batch_size == size


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({}, 128),
        ({"update_seconds": lambda: 0.02}, 64),
        ({"update_seconds": lambda: 0.01}, 32),
        ({"update_seconds": lambda: 0.3}, 128),
        ({"budget": Budget("seconds", 30)}, 64),
        ({"budget": Budget("steps", 1000)}, 32),
        ({"epoch_size": 600}, 64),
        ({"batch_is_given": True}, 32),
        ({"lr_is_given": True}, 32),
        ({"loading_seconds": 0.01}, 32),
        ({"budget": Budget("seconds", 10), "update_seconds": None}, 32),
        ({"trained_weights": 10**5}, 32),
    ],
)
def test_a_batch_grows_while_the_update_takes_a_quarter_of_a_step(changes, size):
    facts = {
        "budget": Budget("seconds", 100),
        "update_seconds": lambda: 0.05,
        "batch_seconds": lambda level, size: size / 1000,
        "trained_weights": 10**6,
        "epoch_size": 10_000,
        "batch_is_given": False,
        "lr_is_given": False,
        "loading_seconds": 0,
        "on_cpu": True,
    }
    probe = SimpleNamespace(accumulate=1, has_filled=False, reasons=[], **facts | changes)
    stage = with_batch_for_update(probe, Stage(Level((8, 8)), 1.0, 32))
    assert (stage.batch_size, stage.lr_factor) == (size, math.sqrt(size / 32))
    assert len(probe.reasons) == (size > 32)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 64),
        ({"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.05}, 64),  # As in its config.yaml.
        ({"lr": 2e-3}, 32),
        ({"optimizer": "muon"}, 32),
    ],
)
def test_a_model_of_many_weights_trains_with_the_larger_batch(options, size, monkeypatch, tmp_path):
    monkeypatch.setattr("coarsefine.executors.replica.Replica.time_update", lambda self: 0.001)
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.Flatten(), nn.Linear(16, 2))
    model.unused = nn.Parameter(torch.zeros(10**6))
    data = torch.randn(512, 1, 8), torch.arange(512) % 2
    monkeypatch.setattr("coarsefine.methods.common.filling.FEWEST_UPDATES", 1)
    monkeypatch.setattr("coarsefine.methods.common.filling.COSTLY_UPDATE", 0.01)
    _, plan = fit_by_cells(model, data, 1, monkeypatch, tmp_path, **options)
    assert [stage["batch_size"] for stage in plan] == [size]
