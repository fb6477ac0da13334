"""What `auto` measures of real models and data, and the runs that follow from it."""

import pytest
import torch
from helpers import (
    CONV,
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
from torch.utils.data import Dataset

import coarsefine as cf
from coarsefine.data.patch_size import shortened


def test_a_ladder_that_saves_little_is_only_for_smooth_inputs():
    smooth, labels = waves(16, (256,)), torch.arange(16) % 2
    assert grids(fit(pooled(1), (smooth, labels), steps=20))[0] == (64,)
    assert grids(fit(pooled(1), (smooth + torch.randn_like(smooth), labels), steps=20)) == [(256,)]


@pytest.mark.parametrize(("dilation", "edge"), [(1, 32), (70, 64)])
def test_windows_grow_with_what_the_model_sees(dilation, edge):
    model = nn.Conv2d(1, 1, 3, padding=dilation, dilation=dilation)
    nn.init.zeros_(model.weight)
    run = fit(model, waves(4, (128, 128)), task="denoise", steps=4)
    assert [stage["window"] for stage in run.summary["stages"]] == [(edge, edge)]


def test_a_model_that_sees_everything_ends_on_whole_samples():
    model = nn.Sequential(*dense(outputs=1), nn.InstanceNorm2d(1))
    run = fit(model, waves(4, (64, 64)), task="denoise", steps=20)
    assert [stage["window"] for stage in run.summary["stages"]][-2:] == [(32, 32), None]


def add_noise(inputs, targets):
    return inputs + torch.randn_like(inputs), targets


def cut_a_hole_beyond_any_window(inputs, targets):
    return inputs.index_fill(-1, torch.arange(inputs.shape[-1])[200:], 0), targets


@pytest.mark.parametrize(
    ("augment", "scale", "expected"),
    [
        (add_noise, 1, True),
        (add_noise, 0, False),
        (cf.Augment(), 1, False),
        (cut_a_hole_beyond_any_window, 1, False),
    ],
)
def test_clean_inputs_that_augment_corrupts_are_a_restoration(augment, scale, expected):
    x, model = waves(4, (256, 256)), nn.Conv2d(1, 1, 3, padding=1)
    x[[0, -1]] *= scale
    plan = cf.plan(model, (x, x), augment=augment, seconds=10, resolution="auto")
    assert ("a restoration is about the finest detail" in str(plan)) == expected


def test_a_pretrained_model_is_spared_the_grids_that_it_does_not_recognise(tmp_path):
    (checked := pooled())(stripes(8, 0)[0])
    assert min(grids(fit(checked, stripes(64, 0), steps=20))) == (8, 8)
    fit(model := pooled(), stripes(64, 0), method="plain", steps=150, lr=1e-2)
    run = fit(model, stripes(64, 2), stripes(64, 3), steps=40, out=tmp_path)
    assert min(grids(run)) > (16, 16)
    assert "correlation of only" in " ".join(events(tmp_path, "start")[0]["reasons"])
    assert run.metrics["accuracy"] > 0.95


class WithCoordinates(nn.Module):
    def forward(self, x):
        return x + torch.linspace(-1, 1, x.shape[-1])


def test_the_stride_is_that_of_the_deepest_map_and_not_of_a_gate_on_its_mean():
    layers = [nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(2, 2, 3, 2, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Conv2d(2, 2, 1), nn.Flatten())
    found = cf.plan(model, (torch.randn(8, 1, 64, 64), torch.arange(8) % 2), steps=4)
    assert found["fingerprint"]["stride"] == 8


def strided():
    return nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2))


@pytest.mark.filterwarnings("ignore:Probing took")
@pytest.mark.parametrize(
    ("make_model", "budget", "window"),
    [
        (strided, {"seconds": 0.5}, True),
        (strided, {"steps": 6}, False),
        (lambda: strided().insert(0, WithCoordinates()), {"seconds": 0.5}, False),
    ],
)
def test_large_label_maps_get_windows_if_time_counts_and_position_does_not(
    make_model, budget, window, tmp_path
):
    images = waves(2, (384, 384))
    fit(make_model(), (images, (images[:, 0] > 0).long()), evaluations=1, out=tmp_path, **budget)
    last = events(tmp_path, "start")[0]["plan"][-1]["level"]
    assert (last["grid"], bool(last["window"])) == ([384, 384], window)


@pytest.mark.parametrize("has_coordinates", [False, True])
def test_a_field_of_fine_detail_gets_windows_unless_position_counts(
    has_coordinates, monkeypatch, tmp_path
):
    noise, model = torch.randn(4, 1, 128, 128), dense(outputs=1)
    if has_coordinates:
        model.insert(0, WithCoordinates())
    _, [stage] = fit_by_cells(model, (noise, noise), 60, monkeypatch, tmp_path)
    assert (stage["level"]["window"] is None) == has_coordinates


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


class LowModes(nn.Module):
    def forward(self, x):
        return x + torch.fft.irfft2(torch.fft.rfft2(x)[..., :4, :4], x.shape[2:])


@pytest.mark.parametrize(
    ("layer", "takes_windows"),
    [(nn.GroupNorm(2, 4), True), (nn.InstanceNorm2d(4), True), (Gate(), True), (LowModes(), False)],
)
def test_statistics_of_a_whole_field_do_not_rule_out_windows(layer, takes_windows):
    noise = torch.randn(4, 1, 128, 128)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), layer, nn.Conv2d(4, 1, 3, padding=1))
    found = cf.plan(model, (noise + torch.randn_like(noise), noise), seconds=60)["fingerprint"]
    assert (found["sees_all"], found["takes_windows"]) == (True, takes_windows)
    assert found["view"] == (6 if takes_windows else None)


def far_sighted(dims, gap, *first):
    layers = CONV[dims](1, 2, 3, padding=gap, dilation=gap), nn.ReLU(), CONV[dims](2, 2, 1)
    return nn.Sequential(*first, *layers)


def takes_windows(model, inputs, targets):
    return cf.plan(model, (inputs, targets), steps=4, batch_size=2)["fingerprint"]["takes_windows"]


@pytest.mark.parametrize(("grid", "gap"), [((400, 400), 100), ((100, 100, 100), 35)])
def test_a_model_that_sees_far_takes_windows_of_larger_samples(grid, gap):
    inputs = torch.randn(2, 1, *grid)
    assert takes_windows(far_sighted(len(grid), gap), inputs, (inputs[:, 0] > 0).long())


@pytest.mark.parametrize("hidden_by", ["a wide view", "a norm", "a last layer of zeros"])
def test_nothing_hides_that_position_counts(hidden_by):
    torch.manual_seed(0)
    inputs = torch.randn(2, 1, 400, 400)
    model = far_sighted(2, 100 if hidden_by == "a wide view" else 1, WithCoordinates())
    if hidden_by == "a norm":
        model.insert(2, nn.InstanceNorm2d(2))
    if hidden_by == "a last layer of zeros":
        nn.init.zeros_(model[-1].weight)
    before = weights(model)
    assert not takes_windows(model, inputs, (inputs[:, 0] > 0).long())
    assert_same(weights(model), before)


def test_a_norm_of_each_sample_does_not_move_a_model_to_a_finer_grid():
    def factor(norm):
        model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), norm, nn.Conv2d(2, 1, 3, padding=1))
        grids = cf.plan(model, (fields, fields), steps=5000, resolution="auto")["grids"]
        return next(one["factor"] for one in grids if one["chosen"])

    fields = waves(4, (128, 128))
    assert factor(nn.GroupNorm(1, 2)) == factor(nn.BatchNorm2d(2)) > 1


class AtLeast(nn.Module):
    def __init__(self, edge):
        super().__init__()
        self.edge = edge

    def forward(self, x):
        assert min(x.shape[2:]) >= self.edge
        return x


@pytest.mark.filterwarnings("ignore:Probing took")
def test_a_window_that_fails_does_not_rule_out_its_grid():
    noise = torch.randn(2, 1, 400, 400)
    model, data = strided().insert(0, AtLeast(100)), (noise, (noise[:, 0] > 0).long())
    [planned] = cf.plan(model, data, seconds=1, resolution=2, batch_size=16)["stages"]
    level = planned["stage"]["level"]
    assert (list(level["grid"]), level["window"]) == ([200, 200], None)


def pretrained():
    """Its statistics and its kernels look trained."""
    torch.manual_seed(0)
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))
    model[1].running_var.fill_(2)
    model[0].weight.data += torch.linspace(-1, 1, 8).view(8, 1, 1, 1)
    model[3].weight.data += torch.linspace(-0.1, 0.1, 16).view(16, 1, 1, 1)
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


def test_a_random_decoder_is_never_frozen(tmp_path):
    model = pretrained()
    model.pop(7)
    model.extend([nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)])
    first, *_ = trained_in_each_stage(model, tmp_path)
    assert first == {"7.weight", "7.bias", "9.weight", "9.bias"}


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


@pytest.mark.filterwarnings("ignore:The loss gives no gradient")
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


@pytest.fixture
def stages(monkeypatch, tmp_path):
    """Return each stage's window and batch size, from a run on patches of 96×96."""

    def planned(model, data=None, **options):
        x = waves(4, (100, 100))
        data = data or (x, (x[:, 0] > 0).long())
        _, plan = fit_by_cells(model, data, 60, monkeypatch, tmp_path, patch=96, **options)
        return [(stage["level"]["window"], stage["batch_size"]) for stage in plan]

    return planned


def test_patches_are_small_in_a_short_run(stages):
    assert stages(dense(outputs=2)) == [([40, 48], 9)]


def test_a_small_batch_of_the_users_gets_larger_patches(stages):
    assert stages(dense(outputs=2), batch_size=2) == [([80, 96], 2)]


def test_a_model_that_normalises_over_the_patch_ends_on_larger_ones(stages):
    (small, _), (large, _) = stages(dense(outputs=2).insert(1, nn.InstanceNorm2d(8)))
    assert small == [40, 48] and (large is None or large >= [80, 96])


def test_batch_norm_ends_with_the_statistics_of_the_patches_that_it_trained_on():
    x = torch.zeros(2, 1, 200, 200)
    x[..., 90:110, 90:110] = 1
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 2, 1))
    fit(model, (x, x[:, 0].long()), patch=200, method=cf.Windows(4), batch_size=30, steps=2)
    # The square has 1% of the cells, and a third of the small patches lie on it.
    assert model[0].running_mean.item() == pytest.approx(1 / 3, abs=0.07)


def test_a_patch_is_shortened_where_it_is_longest_in_space():
    assert shortened((160, 176, 9), 2**13, (1.5, 1.5, 10)) == (32, 40, 6)
    assert shortened((53, 59), 32**2, None) == (32, 32)
    assert shortened((5, 5), 0.5, None) == (1, 1)


class Noisy(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        x = waves(1, (100, 100), row)[0]
        return x + torch.rand(()), (x[0] > 0).long()


def test_a_dataset_that_is_loaded_for_each_patch_keeps_few_large_ones(stages):
    assert stages(dense(outputs=2), Noisy()) == [(None, 8)]
