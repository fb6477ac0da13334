"""Training in bfloat16 on the CPU. Where the machine lacks the type, torch emulates it."""

from contextlib import nullcontext

import pytest
import torch
from helpers import (
    CONV,
    POOL,
    assert_same,
    bright_or_dark,
    events,
    fit,
    flat,
    pooled,
    time_steps_by,
    waves,
    weights,
)
from scenarios import stop_after
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import coarsefine as cf
from coarsefine.executors.precision import Precision
from coarsefine.executors.replica import Replica
from coarsefine.planning import kernel_checks
from coarsefine.surgery.convolutions import Convolution

pytestmark = pytest.mark.filterwarnings(
    "ignore:Probing took", "ignore:One process", "ignore:The . st"
)
MIXED = cf.Tuning(mixed_precision=True)


@pytest.fixture(autouse=True)
def capable(monkeypatch):
    monkeypatch.setattr("coarsefine.executors.precision.has_bfloat16", lambda _: True)


def types_seen(model):
    """Fills with the type of the first layer's output, and whether the model was training."""
    seen = []
    model[0].register_forward_hook(lambda layer, _, y: seen.append((y.dtype, layer.training)))
    return seen


def fussy():
    def refuse(_, args):
        if args[0].dtype == torch.bfloat16:
            raise TypeError("no kernel for this type")

    model = pooled()
    model[2].register_forward_pre_hook(refuse)
    return model


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The type that a timed run takes, on a clock by which bfloat16 is `gain` times as fast."""

    def choose(gain, model=None, data=None, **options):
        now, model = [0.0], model or pooled()

        def advance(_, args, y):
            now[0] += 1 / gain if y.dtype == torch.bfloat16 else 1

        model[0].register_forward_hook(advance)
        time_steps_by(lambda: now[0], monkeypatch)
        fit(model, data or bright_or_dark(8), seconds=0.05, method="plain", out=tmp_path, **options)
        return events(tmp_path, "start")[0]["half"]

    return choose


@pytest.mark.parametrize(("gain", "half"), [(0.5, None), (1.1, None), (1.4, "bfloat16")])
def test_it_is_used_where_it_is_clearly_faster(chosen, gain, half):
    assert chosen(gain) == half


@pytest.mark.parametrize("layout", ["auto", "channels-first", "channels-last"])
@pytest.mark.parametrize(("gain", "half"), [(0.9, None), (1.4, "bfloat16")])
def test_a_slow_first_pass_does_not_count_against_float32(
    tmp_path, monkeypatch, layout, gain, half
):
    now, warm, model = [0.0], set(), pooled()

    def advance(layer, args, y):
        kernel = len(y), y.dtype, layer.weight.stride()
        now[0] += (1 / gain if y.dtype == torch.bfloat16 else 1) + (0 if kernel in warm else 4)
        warm.add(kernel)

    model[0].register_forward_hook(advance)
    time_steps_by(lambda: now[0], monkeypatch)
    monkeypatch.setattr("coarsefine.planning.probe.Probe.is_short", lambda *_: False)
    tuning = cf.Tuning(layout=layout)
    fit(model, bright_or_dark(8), steps=2, method="plain", out=tmp_path, tuning=tuning)
    assert events(tmp_path, "start")[0]["half"] == half


def test_it_is_used_for_a_regression_unless_it_causes_the_error(chosen):
    assert chosen(2, data=(waves(8), torch.randn(8, 2))) == "bfloat16"
    model, x = nn.Sequential(nn.Conv2d(1, 1, 1)), waves(8)
    assert chosen(2, model, (x, model(x).detach() + 1e-4), overwrite=True) is None


@pytest.mark.parametrize(("spread", "half"), [(1, None), (0, "bfloat16")])
def test_it_is_not_used_where_it_would_round_a_channel_away(chosen, spread, half):
    x, y = bright_or_dark(8)
    data = torch.cat([x, 290.3 + spread * x], 1), y
    assert chosen(2, pooled(channels=2), data, loss=torch.nn.functional.cross_entropy) == half


@pytest.fixture
def float16_only(monkeypatch):
    """Make the CPU start in float16, as an older GPU does."""

    def on_an_older_gpu(precision, device, allowed, set_up=Precision.__init__, **options):
        set_up(precision, device, allowed, **options)
        precision.can_use_bfloat16, precision.dtype = False, torch.float16 if allowed else None

    monkeypatch.setattr(Precision, "__init__", on_an_older_gpu)
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda _, enabled: scaler("cpu", enabled=enabled))


@pytest.mark.parametrize(("mean", "scale"), [(5000, 1), (7e4, 1e4)])
def test_inputs_that_float16_cannot_hold_train_in_float32(float16_only, tmp_path, mean, scale):
    x, y = bright_or_dark(8, (8, 8))
    data, options = (mean + scale * x, y), {"steps": 4, "method": "plain"}
    assert fit(pooled(), (x, y), **options).summary["half"] == "float16"
    with pytest.raises(cf.CoarsefineWarning, match=r"float16.*Standardise"):
        fit(pooled(), data, tuning=MIXED, **options)
    fit(exact := pooled(), data, tuning=cf.Tuning(mixed_precision=False), **options)
    options |= {"out": tmp_path, "checkpoint_seconds": 0}
    with stop_after(lambda controller: controller.total_steps == 2):
        fit(pooled(), data, **options)
    run = fit(resumed := pooled(), data, resume=True, **options)
    assert run.summary["half"] is None
    assert "No float16" in " ".join(events(tmp_path, "start")[0]["reasons"])
    torch.testing.assert_close(weights(resumed), weights(exact))


def test_a_layer_that_first_runs_without_gradients_is_still_trained():
    class Twice(torch.nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                super().forward(x)
            return super().forward(x)

    before = weights(model := Twice(*pooled()))
    fit(model, bright_or_dark(), steps=3, optimizer=torch.optim.SGD, tuning=MIXED)
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_it_is_not_used_when_turned_off(chosen):
    assert chosen(2, tuning=cf.Tuning(mixed_precision=False)) is None


def test_a_cpu_without_it_stays_at_full_precision(chosen, monkeypatch):
    monkeypatch.setattr("coarsefine.executors.precision.has_bfloat16", lambda _: False)
    assert chosen(2, tuning=MIXED) is None


def test_a_model_that_fails_in_it_trains_without_unless_it_was_asked_for(chosen):
    assert chosen(2, fussy()) is None
    with pytest.raises(cf.CoarsefineError, match=r"no kernel for this type.*mixed_precision off"):
        fit(fussy(), bright_or_dark(), steps=3, tuning=MIXED)


@pytest.mark.parametrize(
    "method",
    ["plain", "auto", "progressive", "mrt", "mrmf", "mge", "full-multiscale", "layer-parallel"],
)
def test_each_method_learns_in_it_and_is_evaluated_in_float32(method):
    seen = types_seen(model := flat())
    data = bright_or_dark(), bright_or_dark(seed=1)
    run = fit(model, *data, steps=40, batch_size=8, lr=0.01, method=method, tuning=MIXED)
    assert run.metrics["accuracy"] == 1
    assert [dtype for dtype, training in seen if training][-1] == torch.bfloat16
    assert {dtype for dtype, training in seen if not training} == {torch.float32}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_a_resumed_run_keeps_it(tmp_path):
    options = {"steps": 12, "method": "progressive", "tuning": MIXED}
    fit(unbroken := flat(), bright_or_dark(), **options)
    options |= {"out": tmp_path, "checkpoint_seconds": 0}
    with stop_after(lambda controller: controller.total_steps == 5):
        fit(flat(), bright_or_dark(), **options)
    run = fit(resumed := flat(seed=1), bright_or_dark(), resume=True, **options | {"tuning": None})
    assert run.summary["half"] == "bfloat16"
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_layer_stage_is_sent_what_it_would_get_in_one_piece(dims, tmp_path):
    sent, method = [], cf.LayerParallel(cuts=["2"], downsample=2, serial=0)
    for mixed in (False, True):
        options = {"tuning": cf.Tuning(mixed_precision=mixed), "out": tmp_path / str(mixed)}
        fit(
            pooled(dims),
            bright_or_dark(32, [round(4096 ** (1 / dims))] * dims),
            steps=4,
            method=method,
            **options,
        )
        sent.append(events(options["out"], "layers")[0]["parts"][0]["sent_bytes"])
    assert sent[1] == pytest.approx(sent[0] / 2, rel=0.02)


@pytest.mark.parametrize("coupling", ["penalty", "augmented-lagrangian"])
def test_stored_couplings_learn_in_it(coupling):
    options = {"epochs": 12, "batch_size": 8, "lr": 0.01, "tuning": MIXED}
    run = fit(flat(), bright_or_dark(), method=cf.LayerParallel(coupling), **options)
    assert (run.metrics["accuracy"], run.summary["half"]) == (1, "bfloat16")


def test_a_volume_two_cells_deep_gets_the_step_of_full_precision(recwarn):
    """Only a CPU with bfloat16 has the faulty kernel. Others pass by rounding alone."""

    def step(mixed):
        model = pooled(3, channels=16)
        before, data = (
            model[0].weight.detach().clone(),
            (torch.randn(8, 16, 2, 3, 3), torch.arange(8) % 2),
        )
        options = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "method": "plain", "steps": 2}
        fit(model, data, tuning=cf.Tuning(mixed_precision=mixed), **options)
        return model[0].weight.detach() - before

    exact = step(False)
    assert (step(True) - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize(
    ("function", "grid", "positional", "named", "is_unsafe"),
    [
        (torch.conv1d, (1,), (2, 1), {}, True),
        (torch.conv1d, (3,), (), {"stride": 4, "padding": [1]}, True),
        (torch.conv1d, (2,), (2, 1), {}, False),
        (torch.conv2d, (8, 1), ((2, 2), (1, 1)), {}, True),
        (torch.conv2d, (8, 1), ((2, 1), (1, 1)), {}, False),
        (torch.conv2d, (8, 1), ((2, torch.tensor([2])), 1), {}, True),
        (torch.conv2d, (1, 8), (2, 1), {}, False),
        (torch.conv2d, (1, 1), (1, "same"), {}, False),
        (torch.conv2d, (1, 1), (), {}, False),
        (torch.conv3d, (8, 1, 8), (2,), {"padding": 1}, True),
        (torch.conv3d, (1, 8, 8), (2, 1), {}, False),
        (torch.conv_transpose2d, (1, 1), (2, 1), {}, True),
        (torch.conv_transpose2d, (1, 1), (2, 0), {}, False),
        (torch.conv_transpose2d, (2, 2), (3, 1), {}, False),
    ],
)
def test_a_padded_axis_shorter_than_its_stride_is_unsafe(
    function, grid, positional, named, is_unsafe
):
    args = torch.ones(2, 4, *grid), torch.ones(4, 4, *[3] * len(grid)), None, *positional
    assert Convolution.of(function, args, named).is_unsafe_in_cpu_bfloat16 == is_unsafe


@pytest.mark.parametrize(
    ("channels", "grid", "kernel", "is_unsafe"),
    [
        (3, (4, 8, 8), 7, True),
        (3, (8, 4, 8), 7, True),
        (3, (7, 7, 4), 7, False),
        (3, (2, 2, 2), 3, False),
        (1, (1, 8, 8), 3, True),
        (2, (1, 8, 8), 3, False),
    ],
)
def test_some_thin_volumes_are_unsafe(channels, grid, kernel, is_unsafe):
    shapes = (2, channels, *grid), (16, channels, kernel, kernel, kernel)
    convolution = Convolution(torch.conv3d, *shapes, (1, "same"), ())
    assert convolution.is_unsafe_in_cpu_bfloat16 == is_unsafe


def test_a_convolution_is_found_with_named_tensors_and_without_a_batch_axis():
    x, weight = torch.ones(1, 4, 8, 8), torch.ones(6, 4, 3, 3)
    expected = Convolution(torch.conv2d, (1, 4, 8, 8), (6, 4, 3, 3), (), (("padding", 1),))
    for args, named in [
        ((x[0], weight), {}),
        ((x,), {"weight": weight}),
        ((), {"input": x, "weight": weight, "bias": None}),
    ]:
        assert Convolution.of(torch.conv2d, args, named | {"padding": 1}) == expected


def strided(dims):
    """Its second convolution is unsafe in bfloat16 on samples two cells wide."""
    layers = CONV[dims](1, 16, 3, 2, 1), nn.ReLU(), CONV[dims](16, 16, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, POOL[dims](1), nn.Flatten(), nn.Linear(16, 2))


def make_bfloat16_faster(monkeypatch):
    """Run each timed pass, and report half the seconds if it was under autocast."""

    def time_gradient(replica, terms):
        replica.gradient(terms)
        return 0.005 if replica.autocasts_at(terms[0].level) else 0.01

    monkeypatch.setattr(Replica, "time_gradient", time_gradient)


@pytest.fixture
def never_unsafe(monkeypatch):
    """Fail where torch might crash: in any backward pass of `strided`'s unsafe convolution."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op == torch.ops.aten.convolution_backward.default:
                inputs, stride = args[1], args[4]
                seen.append((inputs.dtype, min(inputs.shape[2:])))
                if seen[-1] == (torch.bfloat16, 1) and max(stride) > 1:
                    pytest.fail(f"bfloat16 ran on {inputs.shape}")
            return op(*args, **(kwargs or {}))

    seen = []
    make_bfloat16_faster(monkeypatch)
    monkeypatch.setattr("coarsefine.planning.probe.Probe.is_short", lambda *_: False)
    with Watch():
        yield seen


@pytest.mark.filterwarnings("ignore:No mixed precision")
@pytest.mark.parametrize("asked", [True, None])
@pytest.mark.parametrize(
    ("grid", "method"),
    [((2,), "plain"), ((8, 2), "plain"), ((16, 2, 16), "plain"), ((8, 2), "layer-parallel")],
)
def test_an_unsafe_kernel_never_runs_in_bfloat16(never_unsafe, tmp_path, grid, method, asked):
    options = {"method": method, "steps": 4, "tuning": cf.Tuning(mixed_precision=asked)}
    run = fit(strided(len(grid)), bright_or_dark(8, grid), out=tmp_path, **options)
    assert run.summary["half"] is None and (torch.float32, 1) in never_unsafe
    plan = str(events(tmp_path, "start")[0]["reasons"])
    assert "Autocast to bfloat16" not in plan
    assert asked or "wrong results for a kernel of 16×16×3" in plan


@pytest.mark.parametrize("edges", [(2,), (2, 8)])
def test_unsafe_windows_do_not_make_whole_samples_be_timed(never_unsafe, edges):
    options = {"method": cf.Windows(edges), "steps": 6, "tuning": MIXED}
    with pytest.warns(match="No mixed precision"):
        fit(*windowed(), **options)
    assert (torch.bfloat16, 600) not in never_unsafe
    assert ((torch.bfloat16, 8) in never_unsafe) == (8 in edges)


def windowed():
    """A model whose second convolution gets one cell from a window of two, and its data."""
    layers = nn.Conv1d(1, 16, 3, 2, 1), nn.Conv1d(16, 16, 3, 2, 1), nn.Conv1d(16, 1, 1)

    class Restoring(nn.Sequential):
        def forward(self, x):
            return x + nn.functional.interpolate(super().forward(x), x.shape[2:])

    return Restoring(*layers), (torch.randn(8, 1, 600), torch.randn(8, 1, 600))


def test_a_coarse_level_with_an_unsafe_kernel_leaves_autocast_to_the_others(never_unsafe):
    options = {"method": cf.Progressive([2]), "steps": 6, "tuning": MIXED}
    with pytest.warns(match="No mixed precision at 16×2 after all"):
        run = fit(strided(2), bright_or_dark(8, (32, 4)), **options)
    assert run.summary["half"] == "bfloat16"
    assert {(torch.float32, 1), (torch.bfloat16, 2)} <= set(never_unsafe)


@pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning")
def test_bfloat16_is_timed_at_full_resolution_if_the_level_to_time_is_unsafe(
    never_unsafe, monkeypatch
):
    monkeypatch.setattr("coarsefine.planning.step_timer.SLOW_SAMPLE", -1)
    monkeypatch.setattr("coarsefine.planning.step_timer.SLOW_SHARE", -1)
    run = fit(strided(2), bright_or_dark(8, (32, 4)), method="plain", seconds=0.5)
    assert run.summary["half"] == "bfloat16" and (torch.float32, 1) in never_unsafe


def make_wrong(monkeypatch, edges):
    """Give bfloat16 convolutions wrong results on grids with one of these edges."""
    right = kernel_checks._results

    def faulty(convolution, device, dtype, channels_last):
        is_hit = dtype == torch.bfloat16 and convolution.input_shape[2] in edges
        return [2 * x if is_hit else x for x in right(convolution, device, dtype, channels_last)]

    monkeypatch.setattr(kernel_checks, "_results", faulty)


@pytest.mark.parametrize("method", [cf.Progressive([2]), cf.MGE(2, allocation="published")])
@pytest.mark.parametrize("wrong", [(), (16,), (32,), (16, 32)])
def test_only_the_levels_with_a_wrong_kernel_give_up_autocast(monkeypatch, method, wrong):
    def note(layer, inputs, output):
        if "stage" in events_so_far and output.requires_grad:
            seen.add((inputs[0].shape[-1], output.dtype))

    make_wrong(monkeypatch, wrong)
    model, seen, events_so_far = pooled(), set(), []
    model[0].register_forward_hook(note)
    options = {"callbacks": [lambda event: events_so_far.append(event["event"])]}
    with pytest.warns(match="wrong results for a kernel of 6×1×3×3") if wrong else nullcontext():
        fit(model, bright_or_dark(8), method=method, tuning=MIXED, steps=6, **options)
    assert seen == {(edge, torch.float32 if edge in wrong else torch.bfloat16) for edge in (16, 32)}


@pytest.mark.filterwarnings("ignore:No mixed precision")
@pytest.mark.parametrize("wrong", [(32,), (16, 32)])
def test_a_level_with_a_wrong_kernel_stays_in_float32_after_a_resume(monkeypatch, tmp_path, wrong):
    make_wrong(monkeypatch, wrong)
    options = {"method": cf.Progressive([2]), "tuning": MIXED, "steps": 6, "evaluations": 1}
    fit(whole := pooled(), bright_or_dark(8), **options)
    options |= {"out": tmp_path, "checkpoint_seconds": 0}
    with stop_after(lambda controller: controller.total_steps == 2):
        fit(pooled(), bright_or_dark(8), **options)
    run = fit(resumed := pooled(), bright_or_dark(8), resume=True, **options)
    assert run.summary["half"] == (None if 16 in wrong else "bfloat16")
    assert_same(weights(resumed), weights(whole))


@pytest.mark.filterwarnings("ignore:No mixed precision")
def test_autocast_is_checked_again_once_channels_last_is_given_up(monkeypatch):
    def faulty(convolution, device, dtype, channels_last):
        edge, found = convolution.input_shape[2], right(convolution, device, dtype, channels_last)
        is_hit = edge == 16 if channels_last else (edge, dtype) == (32, torch.bfloat16)
        return [2 * x if is_hit else x for x in found]

    right, model, log = kernel_checks._results, pooled(), []
    monkeypatch.setattr(kernel_checks, "_results", faulty)
    model[0].register_forward_hook(lambda _, x, y: log.append(y.dtype))
    options = {"method": cf.Progressive([2]), "callbacks": [lambda e: log.append(e["event"])]}
    tuning = cf.Tuning(mixed_precision=True, layout="channels-last")
    fit(model, bright_or_dark(8), tuning=tuning, steps=4, **options)
    after_planning = log[log.index("stage") :]
    assert torch.float32 in after_planning and torch.bfloat16 not in after_planning


def test_rounding_is_watched_on_a_level_that_has_autocast(monkeypatch):
    def share(replica, batch, level):
        watched.append(level.grid)
        return 0.0

    watched = []
    make_wrong(monkeypatch, (32,))
    monkeypatch.setattr("coarsefine.training.rounding.rounding_share", share)
    make_bfloat16_faster(monkeypatch)
    monkeypatch.setattr("coarsefine.planning.probe.Probe.is_short", lambda *_: False)
    data, method = (waves(4), torch.randn(4, 2)), cf.MGE(2, allocation="published")
    fit(pooled(), data, method=method, steps=30)
    assert set(watched) == {(16, 16)}


@pytest.mark.filterwarnings("ignore:No mixed precision")
def test_a_pipeline_gives_up_autocast_on_every_level_if_one_has_a_wrong_kernel(monkeypatch):
    make_wrong(monkeypatch, (16,))
    method = cf.LayerParallel(progressive=cf.Progressive([2]))
    run = fit(pooled(), bright_or_dark(8), method=method, tuning=MIXED, steps=6)
    assert run.summary["half"] is None
