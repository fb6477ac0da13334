from functools import partial

import pytest
import torch
import torch.nn.functional as F
from counting import Counting
from faults import loss_that
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, weights
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

import coarsefine as cf
from coarsefine.methods import METHODS

DATA, UNBROKEN = bright_or_dark(), {}


def interrupt(_):
    raise KeyboardInterrupt


def assert_resumes_exactly(folder, data, at, make=flat, probes=1, key=None, **options):
    """Calls with one `key` share their unbroken run."""
    options = {"loss": F.cross_entropy, "augment": cf.Augment(), "steps": 20, **options}
    if key is None or key not in UNBROKEN:
        UNBROKEN[key] = (model := make()), fit(model, data, **options)
    (unbroken, expected), resumed = UNBROKEN[key], make(seed=5)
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
    probes = 4 if method == "layer-parallel" else 1
    assert_resumes_exactly(
        tmp_path, DATA, at, probes=probes, key=method, method=method, batch_size=10
    )


@pytest.mark.parametrize("fusion", ["aligned", "published"])
@pytest.mark.parametrize("at", range(1, 17, 2))
def test_a_fusion_resumes_exactly_from_either_model(fusion, at, tmp_path):
    method = cf.MRMF(2, fusion=fusion, dense_share=0.3, patience=1, lrs=[0.02, 0.01, 0.005])
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.9)
    assert_resumes_exactly(
        tmp_path, DATA, at, key=fusion, method=method, batch_size=10, scheduler=scheduler
    )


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


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("budget", {"steps": 5}),
        ("method", {"method": "plain"}),
        ("lr", {"lr": 0.5}),
        ("model", {"model": pooled()}),
        ("training data", {"train": bright_or_dark(seed=1)}),
        ("validation data", {"val": DATA}),
    ],
)
def test_resuming_something_else_is_refused(name, change, tmp_path):
    options = {"model": flat(), "train": DATA, "steps": 4, "out": tmp_path, "resume": True}
    fit(**options)
    with pytest.raises(cf.CoarsefineError, match=f"its {name} was"):
        fit(**options | change)


def test_one_changed_value_is_other_data(tmp_path):
    x, y = bright_or_dark()
    fit(flat(), (x, y), steps=2, out=tmp_path)
    x[17, 0, 3, 3] += 1
    with pytest.raises(cf.CoarsefineError, match="its training data was"):
        fit(flat(), (x, y), steps=2, out=tmp_path, resume=True)


def test_the_same_method_with_another_option_is_another_run(tmp_path):
    options = {"steps": 4, "out": tmp_path, "resume": True}
    fit(flat(), DATA, method=cf.Progressive([2]), **options)
    with pytest.raises(cf.CoarsefineError, match="its method's factors was"):
        fit(flat(), DATA, method=cf.Progressive([4]), **options)
