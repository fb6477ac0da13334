"""What `auto` chooses, and when it gives up its coarse stages."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, bright_or_dark, dense, events, fit, grids, pooled, waves, weights
from torch import nn

import coarsefine as cf
from coarsefine.config.budget import Budget
from coarsefine.grids.level import Level
from coarsefine.methods.auto import _with_larger_batch
from coarsefine.plan import Stage
from coarsefine.training.reviews import Finding

LONG = {"steps": 700, "batch_size": 8, "lr": 1e-2, "evaluations": 1}


def stripes(count, seed):
    """Stripes one cell wide, across or down. Every coarser grid averages them away."""
    generator = torch.Generator().manual_seed(seed)
    labels, line = torch.arange(count) % 2, (-1.0) ** torch.arange(32)
    pattern = torch.where(labels[:, None, None] == 1, line[:, None], line[None])
    signs = torch.randn(count, 1, 1, generator=generator).sign()
    return (0.5 * signs * pattern + torch.randn(count, 32, 32, generator=generator))[
        :, None
    ], labels


def decisions(folder):
    return [(event["step"], event["text"]) for event in events(folder, "decision")]


def test_coarse_grids_that_teach_are_kept(tmp_path):
    run = fit(pooled(), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path, **LONG)
    assert [grid[0] for grid in grids(run)] == [8, 12, 16, 20, 24, 32]
    assert {event["to_full"] for event in events(tmp_path, "decision")} == {False}


def test_a_grid_that_teaches_nothing_is_given_up(tmp_path):
    run = fit(pooled(), stripes(64, 0), stripes(128, 1), out=tmp_path, **LONG)
    assert grids(run) == [(8, 8), (32, 32)]
    assert [stage["steps"] for stage in run.summary["stages"]] == [50, 650]
    assert run.metrics["accuracy"] > 0.95
    assert "8×8 has taught nothing" in (tmp_path / "report.html").read_text()


def test_a_handover_that_loses_what_was_learned_ends_the_ladder(tmp_path):
    class Fickle(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.shape[-1] == 8 else -x)

    run = fit(Fickle(*pooled()), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path, **LONG)
    [(_, text)] = decisions(tmp_path)
    assert "from 8×8 to 12×12 loses what was learned" in text
    assert grids(run) == [(8, 8), (32, 32)]
    assert run.metrics["accuracy"] == 1


@pytest.mark.parametrize("last", [49, 50])
def test_a_resumed_run_repeats_the_decision(tmp_path, last):
    data, how = (stripes(64, 0), stripes(128, 1)), LONG
    fit(whole := pooled(), *data, out=tmp_path / "a", **how)

    class Stop(Exception):
        pass

    class Stopping(torch.optim.AdamW):
        def step(self):
            if int(next(iter(self.state.values()), {"step": 0})["step"]) == last:
                raise Stop
            super().step()

    def adam(kind):
        return lambda parameters: kind(
            parameters, 1e-2, (0.8, 0.999), weight_decay=0.05, fused=True
        )

    Stopping.__name__ = "AdamW"
    with pytest.raises(Stop):
        fit(
            pooled(),
            *data,
            out=tmp_path / "b",
            optimizer=adam(Stopping),
            checkpoint_seconds=0,
            **how,
        )
    fit(resumed := pooled(), *data, out=tmp_path / "b", resume=True, **how)
    assert decisions(tmp_path / "a") == decisions(tmp_path / "b")
    assert_same(weights(whole), weights(resumed))


def test_the_gain_is_measured_from_the_constant_guess():
    """A least-squares predictor that explains 0.6 of the variance, and 0.3 at the next level."""
    generator = torch.Generator().manual_seed(0)
    a, b, rest = (
        torch.randn(3, 8, 100_000, generator=generator)
        * torch.tensor([0.3, 0.3, 0.4]).sqrt()[:, None, None]
    )
    y = a + b + rest
    pairs = (a + b, y), (a + b, y.roll(1, 1)), (a, y)
    found = Finding(*((guess - truth).square().mean(1).tolist() for guess, truth in pairs))
    assert found.kept == pytest.approx(0.5, abs=0.01)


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
        reasons=[],
    )
    assert _with_larger_batch(probe, Stage(Level((8, 8)), 0.1, 32)).batch_size == size


def test_the_report_says_when_a_coarser_grid_was_enough(tmp_path):
    how = {"steps": 200, "lr": 1e-2, "evaluations": 4}
    fit(pooled(), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path / "easy", **how)
    assert "already reached the final quality" in (tmp_path / "easy/report.html").read_text()
    method = cf.Progressive([2], shares=[1, 3])
    fit(pooled(), stripes(64, 0), stripes(64, 1), method=method, out=tmp_path / "fine", **how)
    assert "already reached" not in (tmp_path / "fine/report.html").read_text()


@pytest.mark.parametrize("method", ["auto", "mrmf", "full-multiscale", "layer-parallel"])
@pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning")
def test_plan_shows_what_train_then_does(run, tmp_path, method):
    x, y = bright_or_dark()
    np.savez("d.npz", x=x, y=y)
    (tmp_path / "c.yaml").write_text(f"steps: 100\nmethod: {method}\nevaluations: 1\nbatch_size: 4")
    planned = json.loads(run("plan d.npz --config c.yaml --json"))["stages"]
    assert "A step" in run("plan d.npz --config c.yaml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "d.npz"]
    run("train d.npz --config c.yaml --out r")
    [start] = events(tmp_path / "r", "start")
    assert [one["stage"]["level"] for one in planned] == [s["level"] for s in start["plan"]]
    assert sum(one["steps"] for one in planned) == pytest.approx(100, abs=3)


def test_plan_counts_the_activations_that_autograd_keeps(run, tmp_path):
    np.savez("d.npz", x=waves(40), y=waves(40, seed=1))
    layers = "nn.Conv2d(1, 8, 1), nn.Tanh(), nn.Conv2d(8, 1, 1)"
    (tmp_path / "own.py").write_text(f"from torch import nn\nm = lambda: nn.Sequential({layers})")
    line = "plan d.npz --model own.py:m --method plain --steps 9 --batch-size 10 --json"
    [stage] = json.loads(run(line))["stages"]
    # The input, tanh's result, and the loss's two arguments.
    assert stage["activation_bytes"] == 10 * 32 * 32 * 4 * (1 + 8 + 2)
    assert stage["weight_bytes"] == 4 * 4 * (16 + 9)
