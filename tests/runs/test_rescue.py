"""Divergences, damaged samples and damaged checkpoints: each message's remedy works."""

import json

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, weights
from torch import nn

import coarsefine as cf
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import read_split

DATA = bright_or_dark(32, (16, 16))


def fit_line(lr, **options):
    """SGD on a quadratic whose curvature is 2: it diverges if and only if the rate is over 1."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 1, bias=False))
    data = torch.ones(4, 1, 1), torch.full((4, 1), 3.0)
    options = {"method": "plain", "steps": 60, "optimizer": torch.optim.SGD} | options
    return fit(model, data, data, lr=lr, **options)


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize(("lr", "tries"), [(3.9, 1), (15.0, 2), (60.0, 3)])
def test_a_divergence_goes_back_with_a_lower_rate(tmp_path, has_folder, lr, tries):
    with pytest.warns(cf.CoarsefineWarning, match="Going back to step 0") as said:
        run = fit_line(lr, out=tmp_path if has_folder else None)
    assert len(said) == run.summary["recoveries"] == tries
    assert run.metrics == pytest.approx(fit_line(lr / 4**tries).metrics, abs=1e-9)
    assert run.steps == 60 and run.metrics["mse"] < 1e-6
    if has_folder:
        assert len(events(tmp_path, "stage")) == 1 and not events(tmp_path, "diverged")


@pytest.mark.filterwarnings("ignore:.*Going back", "ignore:One process runs")
@pytest.mark.parametrize("method", ["progressive", "mrmf", "mge", "layer-parallel"])
def test_every_kind_of_plan_recovers(method):
    steps, seen = iter(range(1000)), []

    def loss(outputs, targets):
        has_gone_back = any(event["event"] == "decision" for event in seen)
        is_due = seen and outputs.requires_grad and next(steps) >= 9 and not has_gone_back
        return F.cross_entropy(outputs, targets) * (np.nan if is_due else 1)

    options = {"method": method, "steps": 16, "batch_size": 8, "checkpoint_seconds": 0}
    run = fit(flat(), bright_or_dark(32), loss=loss, callbacks=[seen.append], **options)
    assert (run.summary["recoveries"], run.steps) == (1, 16) and np.isfinite(run.metrics["loss"])


@pytest.mark.filterwarnings("ignore:.*Going back")
@pytest.mark.parametrize("scheduler", [None, lambda o: torch.optim.lr_scheduler.StepLR(o, 99)])
def test_after_the_last_try_a_lower_rate_resumes(tmp_path, scheduler):
    options = {"out": tmp_path, "resume": True, "scheduler": scheduler}
    with pytest.raises(cf.DivergedError, match=r"1/64 of .* did not help. Lower lr and resume"):
        fit_line(1e5, **options)
    with pytest.raises(cf.DivergedError):
        fit_line(1e4, **options)
    with pytest.raises(cf.CoarsefineError, match="its lr was"):
        fit_line(2e4, **options)
    assert fit_line(0.3, **options).metrics["mse"] < 1e-6
    assert "lr: 0.3" in (tmp_path / "config.yaml").read_text()


@pytest.mark.filterwarnings("ignore:.*Going back")
def test_weights_that_are_exploding_are_not_saved(tmp_path):
    run = fit_line(3.9, out=tmp_path, checkpoint_seconds=0, steps=200)
    [decision] = events(tmp_path, "decision")
    assert decision["step"] < 30 and run.metrics["mse"] < 1e-6


def test_the_time_that_a_divergence_loses_counts(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) / 1000)
    with pytest.warns(cf.CoarsefineWarning, match="Going back"):
        run = fit_line(3.9, steps=None, seconds=4)
    assert run.seconds == pytest.approx(4, rel=0.02) and run.metrics["mse"] < 1e-6


class Breaking(torch.utils.data.Dataset):
    def __init__(self, count, broken=None):
        self.count, self.broken, self.has_started = count, broken, False

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if self.has_started and row == self.broken:
            raise OSError("truncated")
        return DATA[0][row] + 0.1 * torch.randn(()), DATA[1][row]


def test_a_run_resumes_without_the_sample_that_stopped_it(tmp_path):
    data, options = Breaking(32, 31), {"steps": 8, "batch_size": 8, "out": tmp_path, "resume": True}
    with pytest.raises(cf.CoarsefineError, match=r"remove that sample. Then resume"):
        fit(pooled(), data, callbacks=[lambda _: setattr(data, "has_started", True)], **options)
    with pytest.warns(cf.CoarsefineWarning, match="goes on with the training data 31 samples"):
        assert fit(pooled(), Breaking(31), **options).steps == 8
    with pytest.raises(cf.CoarsefineError, match="its training data was 31"):
        fit(pooled(), Breaking(30), **options)


def test_damage_that_shows_when_a_run_is_resumed(tmp_path):
    def stop(event):
        if event["event"] == "stage":
            raise KeyboardInterrupt

    options = {"steps": 4, "batch_size": 8, "out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(pooled(), Breaking(32), callbacks=[stop], **options)
    (damaged := Breaking(32, 31)).has_started = True
    with pytest.raises(cf.CoarsefineError, match="remove that sample"):
        fit(pooled(), damaged, **options)
    with pytest.warns(cf.CoarsefineWarning, match="goes on with the training data"):
        assert fit(pooled(), Breaking(31), **options).steps == 4


def test_the_command_resumes_on_a_mended_file(run, tmp_path, monkeypatch):
    def write(rows):
        with h5py.File(tmp_path / "d.h5", "w") as file:
            file["x"], file["y"] = (part[rows].numpy() for part in DATA)

    def step(*arguments):
        raise cf.errors.DamagedSampleError("Sample 31 is damaged. Remove it.")

    write(slice(32))
    with monkeypatch.context() as patch:
        patch.setattr("coarsefine.training.trainer.Trainer._step", step)
        assert "Then resume" in run("train d.h5 --steps 4 --out r", 2)
    before = read_split(RunFolder("r"))
    write(slice(1, 32))
    run("train d.h5 --out r --resume")
    after = read_split(RunFolder("r"))
    assert "goes on with the" in events(tmp_path / "r", "decision")[-1]["text"]
    assert len(after.held_out) > 1 and set(after.held_out) <= set(before.held_out)


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(b"PK"), lambda f: f.unlink()])
def test_a_finished_run_needs_no_checkpoint(run, tmp_path, damage):
    trained, again = pooled(), pooled(seed=1)
    first = fit(trained, DATA, steps=3, out=tmp_path / "r")
    damage(tmp_path / "r" / "checkpoint.pt")
    with pytest.warns(cf.CoarsefineWarning, match="its weights are used"):
        assert fit(again, DATA, out=tmp_path / "r", resume=True).metrics == first.metrics
    assert_same(weights(again), weights(trained))
    np.savez(tmp_path / "d.npz", x=DATA[0], y=DATA[1])
    run("train d.npz --steps 2 --out c")
    damage(tmp_path / "c" / "checkpoint.pt")
    assert "had already finished" in run("train d.npz --out c --resume")
    assert json.loads((tmp_path / "c" / "summary.json").read_text())["steps"] == 2
