import json
import re
from functools import partial
from itertools import count

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, weights
from test_sources import Counting
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

import coarsefine as cf
from coarsefine.methods import METHODS

DATA = bright_or_dark()
FILES = {
    *("config.yaml", "events.jsonl", "summary.json"),
    *("model.safetensors", "checkpoint.pt", "report.html"),
}


def loss_that(act, at, probes=1):
    """Cross-entropy that does something else at one step, after the probe's whole batches."""
    steps = count(-probes)

    def loss(outputs, targets):
        value = F.cross_entropy(outputs, targets)
        due = outputs.requires_grad and len(targets) > 2 and next(steps) == at
        return act(value) if due else value

    return loss


def interrupt(_):
    raise KeyboardInterrupt


def assert_resumes_exactly(folder, data, at, make=flat, probes=1, **options):
    options = {"loss": F.cross_entropy, "augment": cf.Augment(), "steps": 20, **options}
    unbroken, resumed = make(), make(seed=5)
    expected = fit(unbroken, data, **options)
    broken = {**options, "loss": loss_that(interrupt, at, probes), "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(make(), data, out=folder, **broken)
    run = fit(resumed, data, out=folder, resume=True, **options)
    assert [event["step"] for event in events(folder, "resume")] == [at]
    assert_same(weights(resumed), weights(unbroken))
    assert (run.metrics, run.steps) == (expected.metrics, expected.steps)
    assert len(events(folder, "stage")) == len(expected.summary["stages"])


@pytest.mark.filterwarnings("ignore:One process runs", "ignore:The 2 stages are uneven")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("at", [0, 3, 7, 19])
def test_every_method_resumes_exactly(method, at, tmp_path):
    probes = 1 + 3 * (method == "layer-parallel")
    assert_resumes_exactly(tmp_path, DATA, at, probes=probes, method=method, batch_size=10)


@pytest.mark.parametrize("fusion", ["aligned", "published"])
@pytest.mark.parametrize("at", range(1, 17, 2))
def test_a_fusion_resumes_exactly_from_either_model(fusion, at, tmp_path):
    method = cf.MRMF(2, fusion=fusion, dense_share=0.3, patience=1, lrs=[0.02, 0.01, 0.005])
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.9)
    assert_resumes_exactly(tmp_path, DATA, at, method=method, batch_size=10, scheduler=scheduler)


@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": lambda opt, steps: lr_scheduler.OneCycleLR(opt, 0.01, total_steps=steps)},
        {"scheduler": lambda opt: lr_scheduler.MultiStepLR(opt, [4, 12]), "optimizer": SGD},
        {"scheduler": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.5)},
        {"tuning": cf.Tuning(layout="channels-last")},
        {"steps": None, "epochs": 10},
    ],
)
def test_resume_under_other_settings(options, tmp_path):
    assert_resumes_exactly(tmp_path, DATA, 7, **options)


def test_resume_with_a_frozen_head_and_the_users_own_layout(tmp_path):
    def make(seed=0):
        rest = flat(seed=seed)
        rest[-1].requires_grad_(False)
        stem = nn.Conv2d(1, 3, 1), nn.Conv2d(3, 1, 3, padding=1)
        return nn.Sequential(*stem, rest).to(memory_format=torch.channels_last)

    assert_resumes_exactly(tmp_path, DATA, 7, make)
    model = make()
    fit(model, DATA, steps=1)
    assert not model[1].weight.is_contiguous()


@pytest.mark.parametrize("loader", [False, True])
def test_resume_with_data_that_augments_itself(loader, tmp_path):
    data = Counting(lambda: torch.rand(()))
    assert_resumes_exactly(tmp_path, DataLoader(data, 10, shuffle=True) if loader else data, 7)


@pytest.mark.filterwarnings("ignore:Probing took")
def test_a_timed_run_resumes_with_its_clock(tmp_path):
    options = {"seconds": 1.5, "out": tmp_path, "method": "plain", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(flat(), DATA, loss=loss_that(interrupt, 5), **options)
    saved = torch.load(tmp_path / "checkpoint.pt")
    run = fit(flat(), DATA, resume=True, **options)
    assert events(tmp_path, "resume")[0]["seconds"] == saved["seconds"]
    assert run.steps >= saved["position"]["current"][0]["steps"] > 0


def test_the_run_folder(tmp_path):
    model = flat()
    run = fit(model, DATA, DATA, steps=20, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == FILES | {".lock"}
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], summary["steps"]) == (1, 20)
    assert (summary["metrics"], summary["seconds"]) == (run.metrics, run.seconds)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["steps"] == 20
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 7


@pytest.mark.parametrize("grid", [(3000,), (16, 16, 16)])
def test_the_report_shows_signals_and_volumes(grid, tmp_path):
    metrics = {"<b>$x^$": lambda out, y: 0.5}
    fit(pooled(len(grid)), bright_or_dark(8, grid), steps=5, out=tmp_path, metrics=metrics)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure>") == len(events(tmp_path, "start")[0]["plan"]) > 1
    assert "&lt;b&gt;$x^$" in page


def test_a_run_is_never_overwritten_unasked(tmp_path):
    first, other = flat(), flat(seed=1)
    run = fit(first, DATA, steps=4, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(cf.CoarsefineError, match="already holds a run"):
        fit(other, DATA, steps=4, out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="label"):
        fit(other, (DATA[0], DATA[1] + 1), steps=4, out=tmp_path, overwrite=True)
    assert fit(other, DATA, steps=4, out=tmp_path, resume=True).metrics == run.metrics
    assert_same(weights(other), weights(first))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert fit(other, DATA, steps=6, out=tmp_path, overwrite=True).steps == 6
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("budget", {"steps": 5}),
        ("method", {"method": "plain"}),
        ("lr", {"lr": 0.5}),
        ("model", {"model": pooled()}),
        ("training data", {"train": bright_or_dark(seed=1)}),
    ],
)
def test_resuming_something_else_is_refused(name, change, tmp_path):
    options = {"model": flat(), "train": DATA, "steps": 4, "out": tmp_path, "resume": True}
    fit(**options)
    with pytest.raises(cf.CoarsefineError, match=f"its {name} was"):
        fit(**options | change)


def test_nan_stops_the_run_and_keeps_a_good_checkpoint(tmp_path):
    model, options = flat(), {"steps": 20, "out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(cf.DivergedError, match=r"step 6, in stage 2 of 6 \(12×12\).*checkpoint"):
        fit(model, DATA, loss=loss_that(lambda value: value * torch.nan, 5), **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert "stage 2 of 6" in (tmp_path / "report.html").read_text()
    assert fit(flat(), DATA, resume=True, **options).steps == 20
    assert events(tmp_path, "resume")[0]["step"] == 5


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    calls, save = count(), torch.save

    def filling(state, file):
        if next(calls) == 6:
            file.write(b"half")
            raise OSError(28, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", filling)
    options = {"steps": 10, "out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(cf.CoarsefineError, match="No space left"):
        fit(flat(), DATA, **options)
    assert fit(flat(), DATA, resume=True, **options).steps == 10
    assert events(tmp_path, "resume")[0]["step"] == 4


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes(b"not a checkpoint")
    with pytest.raises(cf.CoarsefineError, match=r"checkpoint\.pt cannot be read"):
        fit(flat(), DATA, steps=4, out=tmp_path, resume=True)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_level_loss_and_time_left(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("coarsefine.report.progress.LINE_SECONDS", 0)
    fit(flat(), DATA, steps=20, progress=True)
    printed = capsys.readouterr()
    assert re.search(r"stage 1/6 8×8 .*loss [\d.]+, .* left", printed.err)
    assert ("\x1b[" in printed.err, printed.out) == (terminal, "")


def test_numpy_numbers_and_paths_can_be_stored(tmp_path):
    method = cf.MRMF(np.int64(1), dense_share=np.float64(0.2), threshold=np.float64(0.1), split=4)
    tuning = cf.Tuning(cache_dir=tmp_path, threads=np.int64(1))
    how = {"method": method, "tuning": tuning, "stop_at": np.float32(2), "out": tmp_path / "run"}
    due = fit(flat(), DATA, DATA, steps=10, **how)
    assert fit(flat(), DATA, DATA, steps=10, resume=True, **how).metrics == due.metrics
