"""Tests on the stand-in accelerator. `tests/executors/test_stand_in.py` runs them in a process of
their own, since the stand-in cannot be taken out again."""

import json
import random
from collections import Counter
from threading import get_ident

import lightning
import pytest
import stand_in
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, events, fit, flat, pooled, waves, weights
from lightning_module import Module
from scenarios import deep, stop_after, uncached
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.data.patches import PatchSamples
from coarsefine.executors import graphed_update
from coarsefine.executors.replica import Replica
from coarsefine.lightning import CoarseToFine
from coarsefine.models.unet import UNet
from coarsefine.planning.planner import Planner
from coarsefine.planning.probe import Probe
from coarsefine.planning.step_timer import StepTimer
from coarsefine.runtime.devices import forbidding_waits
from coarsefine.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:One process", "ignore:The . stages", "ignore:A par")
DEVICE, state, EXACT = stand_in.DEVICE, stand_in.state, cf.Tuning(mixed_precision=False)
X, Y = bright_or_dark(24, (16, 16))
SGD = {"optimizer": torch.optim.SGD, "lr": 0.05, "batch_size": 4, "steps": 8, "tuning": EXACT}
METHODS = {
    **{name: name for name in ("plain", "auto", "mrt", "mrmf", "full-multiscale", "windows")},
    "mge": cf.MGE(),
    "streaming": cf.LayerParallel(),
    "stored": cf.LayerParallel("augmented-lagrangian", serial=0),
}


@pytest.fixture(autouse=True)
def like_apples_gpu(monkeypatch):
    monkeypatch.setattr(state, "float64", False)


@pytest.fixture
def each_step(monkeypatch):
    """What the stand-in has counted in each step, from drawing its batch to its update."""
    step, found = Trainer._step, []

    def counted(*arguments):
        before = Counter(state.counts)
        result = step(*arguments)
        found.append(state.counts - before)
        return result

    monkeypatch.setattr(Trainer, "_step", counted)
    return found


def on_both(make_model, *data, **options):
    models = make_model(), make_model()
    runs = [
        fit(m, *data, **SGD | options, device=d) for m, d in zip(models, ("cpu", None), strict=True)
    ]
    torch.testing.assert_close(*map(weights, models), atol=1e-4, rtol=1e-3)
    assert runs[1].summary["device"] == "Stand-in"
    assert runs[1].metrics == pytest.approx(runs[0].metrics, rel=1e-3, abs=1e-5, nan_ok=True)
    return runs[1]


def test_it_refuses_mixed_devices_and_counts_waits():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    before = state.counts["waits"]
    assert torch.ones(2).to(DEVICE).sum().item() == 2 and state.counts["waits"] == before + 2


@pytest.mark.parametrize("name", METHODS)
def test_every_method_agrees_with_the_cpu_and_never_waits(name, each_step):
    data = (X, X.square()) if name == "windows" else (X, Y)
    model = (lambda: dense(outputs=1)) if name == "windows" else lambda: deep().float()
    on_both(model, data, data, method=METHODS[name], augment=cf.Augment())
    waits = [counts["waits"] for counts in each_step[8:]]
    assert waits.count(0) >= (5 if "m" in name else 8), each_step[8:]


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "lr": 1e-3, "average": True, "clip": 1},
        {"accumulate": 2, "periodic": True, "class_weights": "balanced"},
        {"tuning": cf.Tuning(mixed_precision=False, resident=False, cache=False)},
    ],
)
def test_options_make_no_wait(options, each_step):
    on_both(
        lambda: nn.Sequential(dense(), pooled(channels=3)[3:5]),
        (X.double(), Y),
        method=cf.Progressive([2]),
        **options,
    )
    assert not any(counts["waits"] for counts in each_step), each_step[8:]


def test_masks_in_patches_and_their_prediction(tmp_path):
    data = list(X[:4]), list((waves(4, (16, 16))[:, 0] > 0).long())
    on_both(dense, data, data, patch=8, method="plain", out=tmp_path, overwrite=True)
    there, here = (cf.load(tmp_path, dense(), device)(X[:2], True) for device in (None, "cpu"))
    torch.testing.assert_close(there, here)


@pytest.mark.parametrize("method", ["progressive", "layer-parallel"])
def test_resuming_with_dropout_and_a_resized_head(tmp_path, method):
    whole, resumed, data = flat(16), flat(16), (X, Y)
    options = {"method": method, "steps": 8, "batch_size": 4, "device": None}
    fit(whole, data, **options)
    with stop_after(lambda controller: controller.total_steps == 5):
        fit(flat(16), data, out=tmp_path, checkpoint_seconds=0, **options)
    fit(resumed, data, out=tmp_path, resume=True, **options)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_a_float64_model_stays_on_the_cpu():
    assert fit(deep(), (X, Y), steps=1, device=None).summary["device"] == "cpu"


def test_a_lambda_that_holds_weights_on_the_device():
    held, masks = torch.tensor([1.0, 2, 3]).to(DEVICE), (X[:, 0] > 0).long()
    masks[:, 0] = 255

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets, held, ignore_index=255)

    assert fit(dense(), (X, masks), loss=loss, steps=2, device=None).metrics["accuracy"] > 0


def test_own_loops_and_lightning():
    model, loader = flat(16).to(DEVICE), DataLoader(TensorDataset(X, Y), 8)
    optimizer, seen = cf.Muon(model.parameters()), []
    for inputs, targets in cf.CoarseLoader(loader, model, optimizer, epochs=1):
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        seen.append(inputs.shape[-1])
    assert seen[0] < seen[-1] == 16

    class Accelerator(lightning.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device): ...

    strategy = lightning.pytorch.strategies.SingleDeviceStrategy(DEVICE, Accelerator())
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        max_epochs=1, strategy=strategy, callbacks=[CoarseToFine()], **quiet
    )
    model.register_forward_pre_hook(lambda _, x: seen.append((x[0].device, x[0].shape[-1])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        trainer.fit(Module(model), loader)
    assert {(DEVICE, 8), (DEVICE, 16)} <= set(seen)


@pytest.mark.parametrize("form", [lambda data: data, lambda data: uncached(data, batch_size=4)])
def test_restriction_is_on_the_device_and_resident_data_is_copied_once(each_step, form):
    data = form((X, Y))
    fit(pooled(), data, **SGD, method=cf.Progressive([2]), device=None)
    copied = {counts["bytes copied"] for counts in each_step}
    assert copied == {Y[:4].nbytes + (0 if isinstance(data, tuple) else X[:4].nbytes)}


def test_too_little_memory_accumulates_and_keeps_the_data_on_the_host(monkeypatch, each_step):
    x = waves(64, (64, 64))
    monkeypatch.setattr(state, "memory", state.used + 5_000_000)
    with pytest.warns(cf.CoarsefineWarning, match="accumulated over passes of (4|8)"):
        on_both(
            lambda: dense(outputs=1), (x, -x), method=cf.Progressive([2]), batch_size=32, steps=4
        )
    assert each_step[-1]["bytes copied"] == 2 * x[:32].nbytes


def test_graphs_give_the_eager_weights(each_step, tmp_path):
    before, tuning = state.counts["replays"], cf.Tuning(mixed_precision=False, graphs=True)
    eager, graphed = flat(16), flat(16)
    options = SGD | {"method": cf.Progressive([2]), "evaluations": 4, "average": True}
    fit(eager, (X, Y), (X, Y), **options, device=None)
    fit(graphed, (X, Y), (X, Y), **options | {"tuning": tuning}, device=None, out=tmp_path)
    assert all("takes a step from" in event["text"] for event in events(tmp_path, "decision"))
    torch.testing.assert_close(weights(graphed), weights(eager))
    assert [counts["replays"] for counts in each_step] == [0] * 8 + [1] * 8
    assert state.counts["replays"] > before


def trained_with(graphs, optimizer, model=None, **options):
    tuning, model = cf.Tuning(mixed_precision=False, graphs=graphs), model or pooled()
    options = {"method": "plain", "clip": 0.1, "average": True, "device": None} | options
    fit(model, (X, Y), **SGD | {"optimizer": optimizer, "lr": 0.01, "tuning": tuning} | options)
    return weights(model)


def without_conv_bias():
    """Before batch norm a bias has only rounding for a gradient, which Adam would follow."""
    model = pooled()
    model[0].bias = None
    return model


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_recorded_update_follows_the_schedule_and_resumes_exactly(each_step, tmp_path, optimizer):
    graphed = trained_with(True, optimizer, without_conv_bias())
    # What is left is to fill in the batch and the rate, to keep the loss, and to average.
    assert each_step[-1]["replays"] == 2 and each_step[-1]["launches"] < 10
    assert not each_step[-1]["waits"]
    on_cpu = trained_with(False, optimizer, without_conv_bias(), device="cpu")
    torch.testing.assert_close(graphed, on_cpu)
    with stop_after(lambda controller: controller.total_steps == 5):
        trained_with(True, optimizer, without_conv_bias(), out=tmp_path, checkpoint_seconds=0)
    resumed = trained_with(True, optimizer, without_conv_bias(), out=tmp_path, resume=True)
    torch.testing.assert_close(resumed, graphed, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("fault", "why"), [(lambda graph: graph.pop(), "other weights"), (lambda _: 1 / 0, "failed")]
)
def test_a_wrong_recording_of_the_update_leaves_no_trace(monkeypatch, tmp_path, fault, why):
    def faulty(*arguments, record=graphed_update.captured):
        graph, result = record(*arguments)
        fault(graph)
        return graph, result

    expected = trained_with(True, "muon", steps=4)
    monkeypatch.setattr(graphed_update, "captured", faulty)
    found = trained_with(True, "muon", steps=4, out=tmp_path)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert why in events(tmp_path, "decision")[-1]["text"]


def test_an_update_whose_momentum_is_scheduled_is_not_replayed(each_step):
    def scheduler(optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)

    trained_with(True, "muon", scheduler=scheduler)
    assert [counts["replays"] for counts in each_step] == [1] * 8


def small_unet():
    torch.manual_seed(0)
    return UNet(2, 1, 3, (4, 8, 16, 32), (1, 1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_pads_kernels_into_one_stack_and_agrees_with_the_cpu(layout):
    here, there = (small_unet().to(device, memory_format=layout) for device in ("cpu", DEVICE))
    optimizers = [cf.Muon(model.parameters(), block_rows=16) for model in (here, there)]
    for _ in range(2):
        for ours, theirs in zip(here.parameters(), there.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.to(DEVICE)
        before = state.counts["launches"]
        for optimizer in optimizers:
            optimizer.step()
    assert state.counts["launches"] - before <= 35 + 2 * 15  # It has 15 kernels.
    torch.testing.assert_close(weights(there.cpu()), weights(here), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("asked", "searches"), [(True, 8), (None, 0)])
def test_only_trained_shapes_are_searched_and_none_in_a_short_run(
    monkeypatch, each_step, asked, searches
):
    monkeypatch.setattr(state, "algorithms", {})
    monkeypatch.setattr(Probe, "is_short", lambda *_: False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = state.counts["searches"]
    options = SGD | {"tuning": cf.Tuning(mixed_precision=False, cudnn_benchmark=asked)}
    fit(dense(outputs=1), (X, X), (X, X), method=cf.Progressive([2]), **options, device=None)
    # Two levels, two convolutions, forward and backward.
    in_steps = sum(one["searches"] for one in each_step)
    assert state.counts["searches"] - before == in_steps == searches
    assert any(counts["guessed convolutions"] for counts in each_step) != bool(asked)
    assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic


def test_no_arm_of_a_comparison_searches(monkeypatch, each_step):
    monkeypatch.setattr(state, "algorithms", {})
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    options = {"seeds": 1, "tries": [], "ladder": [0.5], "optimizer": "adamw", "progress": False}
    cf.compare(pooled, (X, Y), (X[:2], Y[:2]), seconds=0.02, **options)
    assert each_step and not any(state.algorithms.values())


def started(model, data, **options):
    """Return the start event of a run, which ends there."""

    def stop(event):
        raise KeyError(event)

    with pytest.raises(KeyError) as stopped:
        fit(model, data, callbacks=[stop], device=None, **options)
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("tuning", "coarse_bytes", "full_bytes"),
    [
        ({}, 8, 8),  # Only a sample's number goes to the device.
        ({"resident": False}, 4 * 64 + 8, 4 * 256 + 8),
        ({"resident": False, "cache": False}, 4 * 256 + 8, 4 * 256 + 8),
    ],
)
def test_a_levels_cost_includes_the_update_and_the_making_of_its_batch(
    monkeypatch, tuning, coarse_bytes, full_bytes
):
    """A pass takes a second for each cell of its grid, and a batch one for each byte it copies."""

    def seconds_of(work, device, repeats=1):
        before = state.counts["bytes copied"]
        work()
        return state.counts["bytes copied"] - before

    monkeypatch.setattr("coarsefine.planning.step_timer.seconds_of", seconds_of)
    monkeypatch.setattr(Probe, "is_short", lambda *_: False)
    monkeypatch.setattr(Replica, "time_gradient", lambda _, terms: terms[0].batch.grid[0] ** 2)
    monkeypatch.setattr(Replica, "time_update", lambda *_: 128)
    options = SGD | {"tuning": cf.Tuning(mixed_precision=False, **tuning)}
    start = started(pooled(), (X, Y), **options, method=cf.Progressive([2]))
    assert start["costs"] == [(64 + 128 + 4 * coarse_bytes) / (256 + 128 + 4 * full_bytes), 1]


def test_a_step_is_priced_without_the_launches_that_its_graphs_will_save(monkeypatch):
    def fixed_cost(model, graphs=None):
        tuning = cf.Tuning(mixed_precision=False, graphs=graphs)
        return started(model, (X, Y), seconds=60, tuning=tuning)["fingerprint"]["pace"]["fixed"]

    def seconds_of(work, device, repeats=1):
        before = state.counts["launches"]
        work()
        return 1e-5 * (state.counts["launches"] - before)

    monkeypatch.setattr("coarsefine.executors.replica.seconds_of", seconds_of)
    hooked = pooled()
    hooked[0].register_forward_hook(lambda *_: None)  # Only its update can be recorded.
    assert 5 * fixed_cost(pooled()) < fixed_cost(hooked) < fixed_cost(pooled(), graphs=False)


def test_a_run_goes_on_if_nothing_can_be_recorded_while_it_is_planned(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no room for a graph")

    monkeypatch.setattr("coarsefine.executors.graphs.captured", refuse)
    assert started(pooled(), (X, Y), seconds=60)["fingerprint"]["pace"]["fixed"] > 0


def test_a_level_is_left_out_if_gathering_its_samples_takes_most_of_a_step(monkeypatch):
    def grids(gathering):
        monkeypatch.setattr(StepTimer, "making_seconds", lambda *_: gathering)
        start = started(pooled(), data, method="progressive", seconds=60, tuning=EXACT)
        return {tuple(stage["level"]["grid"]) for stage in start["plan"]}

    monkeypatch.setattr(Replica, "time_gradient", lambda _, x: 1e-6 * x[0].batch.inputs.numel())
    monkeypatch.setattr(Replica, "time_update", lambda *_: 0)
    data = bright_or_dark(8, (32, 32))
    assert grids(0) > grids(0.01) == {(32, 32)}


def test_a_step_gets_no_more_patches_than_the_host_can_cut(monkeypatch):
    """The device takes 3 ms for up to a million cells. The host takes 0.1 ms for a patch."""

    def batch_size(cutting):
        def seconds_of(work, device, repeats=1):
            return cutting * len(work())

        monkeypatch.setattr("coarsefine.planning.step_timer.seconds_of", seconds_of)
        start = started(dense(), cases, patch=32, seconds=5, resolution=2, tuning=EXACT)
        return start["plan"][0]["batch_size"]

    def time_gradient(replica, terms):
        return 3e-3 * (1 + terms[0].batch.inputs.numel() / 1e6)

    monkeypatch.setattr(Replica, "time_gradient", time_gradient)
    monkeypatch.setattr(Replica, "time_update", lambda *_: 0)
    cases = list(x := waves(4, (40, 40))), list((x[:, 0] > 0).long())
    assert batch_size(0) > 256 and 16 <= batch_size(1e-4) <= 32


@pytest.mark.parametrize(
    ("options", "waits"), [({}, 0), ({"task": "multi-label"}, 0), ({"loss": F.mse_loss}, 1)]
)
def test_padded_patches_are_cut_ahead_and_wait_only_for_a_users_loss(
    monkeypatch, each_step, options, waits
):
    threads, fetch = set(), PatchSamples.fetch
    monkeypatch.setattr(PatchSamples, "fetch", lambda *x: threads.add(get_ident()) or fetch(*x))
    x = [X[n, :, : 6 + n, : 14 - n] for n in range(4)]
    data = x, [(one > 0).float() for one in x]
    on_both(lambda: dense(outputs=1), data, patch=12, method="plain", steps=2, **options)
    assert each_step[-1]["waits"] == waits and len(threads) > 1


@pytest.mark.parametrize("option", ["loss", "step"])
def test_a_tensor_that_is_left_on_the_cpu_is_named_as_the_cause(option):
    def loss(outputs, targets):
        return ((outputs - targets) * torch.ones(16, 16)).square().mean()

    def step(model, batch):
        return loss(model(batch[0]), batch[1])

    given = {option: {"loss": loss, "step": step}[option]}
    with pytest.raises(cf.CoarsefineError, match=r"run is on standin.*pass device='cpu'"):
        fit(dense(outputs=1), (X, X), **given, **SGD, method="plain", device=None)
    assert fit(dense(outputs=1), (X, X), **given, **SGD, method="plain", device="cpu").steps == 8


def test_the_unet_stays_in_bfloat16_under_autocast():
    model, types = small_unet().to(DEVICE), []
    model.up[-1].merge.register_forward_pre_hook(lambda _, x: types.append(x[0].dtype))
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.no_grad():
        types.append(F.interpolate(X[:2].to(DEVICE).bfloat16(), (32, 32)).dtype)
        model(X[:2].to(DEVICE))
    assert types == [torch.float32, torch.bfloat16]


def test_calibration_is_budgeted_at_the_speed_of_float32(monkeypatch):
    def seconds_of(work, device, repeats=1):
        return 1 if work.args[-1] else slowdown

    monkeypatch.setattr("coarsefine.planning.step_timer.seconds_of", seconds_of)
    monkeypatch.setattr(Replica, "time_gradient", lambda *_: 0.01)
    found, calibration = [], Planner._calibration
    monkeypatch.setattr(Planner, "_calibration", lambda *x: found.append(calibration(*x)) or (1, 1))
    for slowdown in (1, 3):  # noqa: B007
        started(pooled(), (X, Y), method="plain", seconds=600)
    assert found[1] == pytest.approx((found[0][0], 3 * found[0][1]))


@pytest.mark.filterwarnings("error")
def test_forbidding_waits_is_silent_and_always_undone():
    with pytest.raises(RuntimeError, match="synchronises"), forbidding_waits(DEVICE):
        torch.ones(1, device=DEVICE).item()
    assert not state.strict


def test_a_graph_follows_what_a_callback_changes():
    def trained(graphs):
        def change(event):
            model[5].p = 0.9 if event.get("step", 0) > 2 else 0.1

        model, tuning = flat(16), cf.Tuning(mixed_precision=False, graphs=graphs)
        options = SGD | {"method": "plain", "evaluations": 4, "tuning": tuning}
        fit(model, (X, Y), (X[:4], Y[:4]), callbacks=[change], device=None, **options)
        return weights(model)

    torch.testing.assert_close(trained(True), trained(False))


def test_both_graphs_can_be_replayed_after_they_are_recorded_anew(each_step):
    def change(event):
        if event["event"] == "evaluation" and event["step"] == 4:
            model[1].eps = made[-1].param_groups[0]["weight_decay"] = 0.02

    def optimizer(parameters):
        made.append(cf.Muon(parameters))
        return made[-1]

    model, made = without_conv_bias(), []
    options = SGD | {"optimizer": optimizer, "lr": None, "method": "plain", "evaluations": 2}
    options |= {"tuning": cf.Tuning(mixed_precision=False, graphs=True), "callbacks": [change]}
    fit(model, (X, Y), (X[:4], Y[:4]), **options, device=None)
    # The pass is first recorded before its stage, and the update within it.
    assert sum(counts["captures"] for counts in each_step) == 3 and each_step[-1]["replays"] == 2


def test_missing_cells_are_left_out_as_on_the_cpu():
    y = X.masked_fill(torch.rand(X.shape) < 0.2, float("nan"))
    on_both(lambda: dense(outputs=1), (X, y), method=cf.Progressive([2]), steps=4)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda self, x: x * float(x.mean() < 9), "synchronises"),
        (lambda self, x: x * (1 + random.random()), "draws from"),
        (lambda self, x: x * setattr(self, "n", getattr(self, "n", 0) + 1).__bool__(), "Python's"),
    ],
)
def test_a_pass_that_no_graph_can_repeat_runs_eagerly(tmp_path, change, why):
    model = nn.Sequential(type("Layer", (nn.Module,), {"forward": change})(), pooled())
    fit(
        model,
        (X, Y),
        method="plain",
        steps=2,
        tuning=cf.Tuning(graphs=True),
        device=None,
        out=tmp_path,
    )
    [decision] = events(tmp_path, "decision")
    assert why in decision["text"] and "Training goes on without it" in decision["text"]


@pytest.mark.parametrize("has_tf32", [False, True])
def test_a_precise_fit_gives_up_rounding_and_a_rough_one_keeps_it(monkeypatch, tmp_path, has_tf32):
    monkeypatch.setattr("coarsefine.executors.precision.has_tf32", lambda device: has_tf32)
    monkeypatch.setattr("coarsefine.runtime.devices.has_tf32", lambda device: has_tf32)
    monkeypatch.setattr(state, "tf32", has_tf32)
    x, options = torch.randn(8, 1, 16), {"method": "plain", "steps": 200, "device": None}
    options |= {"optimizer": torch.optim.SGD, "lr": 0.3, "tuning": cf.Tuning(graphs=False)}
    precise = fit(nn.Conv1d(1, 1, 1), (x, 3.3 * x + 101), out=tmp_path, **options)
    assert precise.metrics["mse"] < 1e-8 and precise.summary["half"] is None
    assert len(events(tmp_path, "decision")) == 1 + has_tf32
    if not has_tf32:
        rough = fit(nn.Conv1d(1, 1, 1), (x, x + torch.randn_like(x)), **options | {"steps": 60})
        assert rough.summary["half"] == "bfloat16"


@pytest.mark.parametrize(
    ("mean", "refused"), [(0, []), (30, ["bfloat16"]), (3000, ["bfloat16", "TF32"])]
)
def test_inputs_get_the_first_precision_that_holds_them(monkeypatch, tmp_path, mean, refused):
    monkeypatch.setattr("coarsefine.executors.precision.has_tf32", lambda device: True)
    data = mean + torch.randn(8, 1, 8, 8), Y[:8]
    fit(pooled(), data, steps=1, method="plain", device=None, out=tmp_path)
    reasons = " ".join(events(tmp_path, "start")[0]["reasons"])
    assert [name for name in ("bfloat16", "TF32") if f"No {name}: the inputs" in reasons] == refused
    stored = torch.load(tmp_path / "checkpoint.pt", map_location="cpu")["executor"]
    assert (stored["bfloat16"], stored["tf32"]) == (not refused, "TF32" not in refused)


def test_a_model_with_an_fft_trains_in_full_precision():
    class Fourier(nn.Module):
        def forward(self, x):
            return torch.fft.irfft2(torch.fft.rfft2(x), x.shape[2:])

    model = nn.Sequential(nn.Conv2d(1, 1, 1), Fourier())
    assert fit(model, (X, X), steps=2, method="plain", device=None).summary["half"] is None


def test_doctor(run):
    # The stand-in runs the CPU's bfloat16 kernels, which are unsafe on the grids of a smaller edge.
    found = json.loads(run("doctor --json --edge 32"))
    statuses = {name: check["status"] for name, check in found["checks"].items()}
    assert statuses.pop("TF32") == "absent" and set(statuses.values()) == {"ok"}
    assert found["device"] == "Stand-in" and len(found["throughput"]) == 3
