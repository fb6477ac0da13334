"""The couplings in one process, against autograd and against short versions of their own."""

import copy
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, events, fit, flat, grids, pooled, waves, weights
from scenarios import deep, stop_after, uncached
from torch import nn
from torch.optim import SGD, lr_scheduler

import coarsefine as cf
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.store import Store
from coarsefine.executors.pipeline import stage

pytestmark = pytest.mark.filterwarnings(
    "ignore:One process", "ignore:The . stages", "ignore:A parallel"
)
X, Y = bright_or_dark(24, (16, 16))
X = (X + 3 * waves(24, (16, 16))).double()
STEADY = {"optimizer": SGD, "lr": 0.05, "scheduler": partial(lr_scheduler.StepLR, step_size=999)}
CUTS = {2: ["3"], 3: ["1", "4"], 4: ["0", "3", "6"]}
STORED = "penalty", "augmented-lagrangian"


def smooth():
    """No batch norm and no dropout, so a sample's features are its own."""
    torch.manual_seed(0)
    first = nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 3, 3, 2, 1), nn.Tanh()
    rest = nn.Conv2d(3, 2, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(32, 2)
    return nn.Sequential(*first, *rest).double()


def batches(size, count):
    return islice(ArraySamples((X.numpy(), Y.numpy())).order(size, 0, 0), count)


def trained(model, method, **options):
    fit(model, (X, Y), method=method, **{"batch_size": 6, "steps": 12, **STEADY, **options})
    return weights(model)


@pytest.mark.parametrize("stages", CUTS)
@pytest.mark.parametrize("optimizer", [None, partial(SGD, momentum=0.9)])
def test_a_serial_phase_is_ordinary_training(stages, optimizer):
    """With batch norm, in-place operations after the cuts, and a scheduler that moves momentum."""
    options = {"optimizer": optimizer, "augment": cf.Augment(), "lr": 0.01}
    options["scheduler"] = lambda opt, steps: lr_scheduler.OneCycleLR(opt, 0.01, steps)
    ours = trained(deep(dropout=0), cf.LayerParallel(cuts=CUTS[stages], serial=1), **options)
    torch.testing.assert_close(ours, trained(deep(dropout=0), "plain", **options))


@pytest.mark.parametrize("stages", CUTS)
@pytest.mark.parametrize("delay", [1, 2])
def test_streaming_is_gradient_descent_with_late_gradients(stages, delay):
    model = smooth()
    named = dict(model.named_parameters())
    now = {name: value.detach().clone() for name, value in named.items()}
    before, late = dict(now), {name: [] for name in named}
    later_cuts = {name: [cut for cut in CUTS[stages] if int(cut) >= int(name[0])] for name in named}
    lags = {name: delay * len(cuts) for name, cuts in later_cuts.items()}
    for rows in batches(6, 12):
        ahead = {n: now[n] + lags[n] * (now[n] - before[n]) for n in named}
        outputs = partial(torch.func.functional_call, model, args=X[rows])
        gradient = torch.func.grad(lambda w, f=outputs, y=Y[rows]: F.cross_entropy(f(w), y))(ahead)
        for name in named:
            late[name].append(gradient[name])
            if len(late[name]) > lags[name]:
                before[name], now[name] = now[name], now[name] - 0.05 * late[name].pop(0)
    expected = {name: now[name] - 0.05 * sum(late[name]) for name in named}
    method = cf.LayerParallel(cuts=CUTS[stages], delay=delay)
    torch.testing.assert_close(trained(smooth(), method), expected)


class Watching(SGD):
    """Never moves a weight, and keeps each gradient of the first."""

    def step(self):
        if (gradient := self.param_groups[0]["params"][0].grad) is not None:
            self.seen.append(gradient.clone())


@pytest.mark.parametrize("beta", [0.5, 30])
def test_with_frozen_weights_the_first_stage_gets_the_exact_gradient_one_visit_late(beta):
    """The last stage is linear and so is the loss, so its gradient is the same at λ as at y."""
    model, Watching.seen = (
        nn.Sequential(*smooth()[:4], nn.Flatten(), nn.Linear(192, 2)).double(),
        [],
    )

    def loss(outputs, targets):
        return F.nll_loss(outputs, targets)

    method = cf.LayerParallel("penalty", cuts=["3"], serial=0, beta=beta)
    trained(model, method, optimizer=Watching, loss=loss)
    later = list(batches(6, 12))[4:]
    exact = [torch.autograd.grad(loss(model(X[r]), Y[r]), model[0].weight)[0] for r in later]
    torch.testing.assert_close(Watching.seen, exact)


@pytest.mark.parametrize("coupling", STORED)
def test_the_second_visit_has_the_gradient_of_backpropagation_under_any_loss(coupling):
    """The multiplier has by then taken up the same gradient, and adds it once more."""
    model, Watching.seen = smooth(), []
    trained(model, cf.LayerParallel(coupling, cuts=["3"], serial=0), optimizer=Watching, steps=8)
    factor = 1 if coupling == "penalty" else 2
    for seen, rows in zip(Watching.seen, list(batches(6, 8))[4:], strict=True):
        [exact] = torch.autograd.grad(F.cross_entropy(model(X[rows]), Y[rows]), model[0].weight)
        torch.testing.assert_close(seen, factor * exact)


def test_a_shorter_step_on_the_variables_passes_up_that_share_of_the_gradient():
    model, Watching.seen = smooth(), []
    method = cf.LayerParallel("penalty", cuts=["3"], serial=0, eta=0.25)
    trained(model, method, optimizer=Watching, steps=5)
    *_, rows = batches(6, 5)
    [exact] = torch.autograd.grad(F.cross_entropy(model(X[rows]), Y[rows]), model[0].weight)
    torch.testing.assert_close(Watching.seen, [exact / 4])


def test_a_slow_link_lowers_the_projection(tmp_path):
    trained(smooth(), cf.LayerParallel(cuts=["3"], link_gbps=1e-9), steps=2, out=tmp_path)
    assert events(tmp_path, "start")[0]["plan"][0]["split"]["projected"] < 0.01


def violation(folder, coupling, beta):
    """The mean over the last epoch of a run that hardly moves the weights."""
    method = cf.LayerParallel(coupling, cuts=["3"], serial=0, beta=beta)
    out, seen = folder / f"{coupling} {beta}", []
    send = stage.PipelineStage._finish_batch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            stage.PipelineStage, "_finish_batch", lambda *a: seen.append(a[-1]) or send(*a)
        )
        trained(smooth(), method, steps=40, lr=1e-4, out=out)
    assert any(event.get("violation", 0) > 0 for event in events(out, "loss"))
    return np.mean([value for value in seen if value][-4:])


def test_the_violation_falls_as_beta_rises_and_is_lower_with_multipliers(tmp_path):
    penalty, lagrangian = ([violation(tmp_path, c, beta) for beta in (2, 8, 32)] for c in STORED)
    assert penalty[0] > 2 * penalty[1] > 4 * penalty[2]
    assert all(ours < theirs / 2 for ours, theirs in zip(lagrangian, penalty, strict=True))


@pytest.mark.parametrize("coupling", ["streaming", *STORED])
@pytest.mark.parametrize("at", [1, 5, 9, 14, 19])
def test_a_checkpoint_or_an_evaluation_changes_nothing_and_a_run_resumes(coupling, at, tmp_path):
    method = cf.LayerParallel(coupling, stages=3, serial=0.2, progressive=cf.Progressive([2]))
    options = {"steps": 20, "batch_size": 10, "optimizer": None, "augment": cf.Augment()}
    unbroken = trained(deep(), method, evaluations=1, **options)
    options |= {"out": tmp_path, "checkpoint_seconds": 0, "evaluations": 7}
    with stop_after(lambda controller: controller.total_steps == at):
        trained(deep(), method, **options)
    assert_same(trained(deep(seed=1), method, resume=True, **options), unbroken)
    assert [event["step"] for event in events(tmp_path, "resume")] == [at]


def test_variables_on_the_disk_give_the_same_result(tmp_path):
    method, cache = cf.LayerParallel("augmented-lagrangian"), tmp_path / "cache"
    spilled = trained(deep(), method, tuning=cf.Tuning(cache_gb=0, cache_dir=str(cache)))
    assert_same(spilled, trained(deep(), method))
    assert list(cache.iterdir()) == []


def test_the_hybrid_alternates_and_augments_only_in_its_serial_phases():
    sizes = []

    def augment(inputs, targets):
        sizes.append(len(inputs))
        return inputs, targets

    method = cf.LayerParallel("penalty", serial=0.5, serial_first=0.2, alternations=2)
    summary = fit(deep(), (X, Y), method=method, steps=20, batch_size=6, augment=augment).summary
    phases = [(stage["coupling"][0], stage["steps"]) for stage in summary["stages"]]
    assert phases == [("s", 2), ("p", 5), ("s", 4), ("p", 5), ("s", 4)]
    assert sizes[sizes.index(8) :].count(6) == 10  # After the probe's batches.


@pytest.mark.parametrize("coupling", ["streaming", *STORED])
def test_each_coupling_learns_and_gives_the_model_back(coupling):
    model, data = flat(), bright_or_dark()
    shapes, classes = {k: v.shape for k, v in weights(model).items()}, list(map(type, model))
    method = cf.LayerParallel(coupling, progressive=True)
    run = fit(model, data, bright_or_dark(seed=1), method=method, steps=40, batch_size=12, lr=0.01)
    assert run.metrics["accuracy"] == 1 and len(set(grids(run))) > 2
    assert {k: v.shape for k, v in weights(model).items()} == shapes
    assert list(map(type, model)) == classes and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_filter_saves_what_it_says(dims, tmp_path):
    figures = []
    for factor in (1, 2):
        method = cf.LayerParallel("penalty", cuts=["2"], serial=0, downsample=factor)
        out, data = tmp_path / str(factor), bright_or_dark(12, (8,) * dims)
        fit(pooled(dims), data, method=method, steps=5, batch_size=4, out=out)
        figures.append(events(out, "layers")[0]["parts"])
    for whole, filtered in zip(*figures, strict=True):
        assert whole["sent_bytes"] - filtered["sent_bytes"] == filtered["saved_bytes"] > 0
    stored = [parts[0]["auxiliary_bytes"] for parts in figures]
    assert stored == [12 * 6 * 8**dims * 2, 12 * 6 * 4**dims * 2]
    page = (out / "report.html").read_text()
    assert all(text in page for text in ("Saved by the filter", "violation", "not a measurement"))


def test_a_short_last_batch_is_trained_on_as_it_is():
    ours, theirs = deep(dropout=0), deep(dropout=0)
    for model, method in ((ours, cf.LayerParallel(stages=3, serial=1)), (theirs, "plain")):
        fit(model, uncached((X[:23], Y[:23]), batch_size=10), method=method, epochs=2, **STEADY)
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_frozen_layers_stay_as_they_are():
    model = deep()
    model[:4].requires_grad_(False)
    before = copy.deepcopy(model)
    for coupling in ("streaming", "penalty"):
        trained(model, cf.LayerParallel(coupling, cuts=CUTS[3]))
    assert torch.equal(model[3].weight, before[3].weight)
    assert not torch.equal(model[4].weight, before[4].weight)


@pytest.mark.parametrize("coupling", ["streaming", "penalty"])
def test_a_loss_that_diverges_leaves_a_good_checkpoint(coupling, tmp_path):
    calls = iter(range(999))

    def loss(outputs, targets):
        bad = len(targets) == 6 and outputs.requires_grad and next(calls) >= 10
        return F.cross_entropy(outputs, targets) * (np.nan if bad else 1)

    method, options = cf.LayerParallel(coupling, serial=0), {"out": tmp_path, "steps": 20}
    with pytest.raises(cf.DivergedError):
        trained(deep(), method, loss=loss, checkpoint_seconds=0, **options)
    resumed = trained(deep(), method, loss=F.cross_entropy, resume=True, **options)
    assert_same(resumed, trained(deep(), method, steps=20, loss=F.cross_entropy))


def test_a_phase_too_short_for_the_gradient_to_climb_is_warned_of():
    with pytest.warns(cf.CoarsefineWarning) as caught:
        trained(deep(), cf.LayerParallel("penalty", stages=4, serial=0), steps=15)
    assert any("shorter than 4 epochs" in str(warning.message) for warning in caught)


def test_what_cannot_work_is_refused(monkeypatch):
    model, stored = deep(), cf.LayerParallel("penalty")
    with pytest.raises(cf.CoarsefineError, match="stores a variable for each sample"):
        fit(model, uncached((X, Y), batch_size=6), method=stored, steps=2)
    with pytest.raises(cf.CoarsefineError, match="LBFGS"):
        trained(model, "layer-parallel", optimizer=torch.optim.LBFGS)
    with pytest.raises(cf.CoarsefineError, match="reads the model's weights"):
        trained(model, stored, loss=lambda o, t: F.cross_entropy(o, t) + model[0].weight.norm())
    monkeypatch.setattr(Store, "free_on_disk", lambda store: 1000)
    with pytest.raises(cf.CoarsefineError, match="auxiliary variables need"):
        trained(model, stored, tuning=cf.Tuning(cache_gb=0))
    assert_same(weights(model), weights(deep()))
