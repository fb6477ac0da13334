import json
import math
import os
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import bright_or_dark, mask_folders, pooled, waves
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import coarsefine as cf
from coarsefine.comparison.trials import Workload
from coarsefine.methods.plain import Plain

DATA = bright_or_dark(), bright_or_dark(seed=1)


def compare(make_model=pooled, val=DATA[1], **options):
    quick = {"seconds": 0.1, "seeds": 1, "ladder": [2], "metric": "loss", "device": "cpu"}
    return cf.compare(make_model, DATA[0], val, **quick | options)


def test_a_comparison_states_its_cost_and_resumes(tmp_path, monkeypatch, capsys):
    ran, real = [], Workload.run

    def run(self, trial):
        ran.append(trial)
        if len(ran) == 4:
            raise KeyboardInterrupt
        return real(self, trial)

    monkeypatch.setattr(Workload, "run", run)
    with pytest.raises(KeyboardInterrupt):
        compare(out=tmp_path)
    assert capsys.readouterr().err.startswith("This will train for at least 1.5 s and at most 2.7")
    result = compare(out=tmp_path)
    assert len(ran) == len(set(ran)) + 1
    stored = json.loads((tmp_path / "compare.json").read_text())
    assert len(stored["trials"]) == len(set(ran))
    assert result.speedups == {"progressive": stored["speedups"][0]["speedup"]}
    assert str(result) == (tmp_path / "compare.txt").read_text()
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(cf.CoarsefineError, match="had validation data"):
        compare(val=DATA[0], out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="had accumulate"):
        compare(accumulate=2, out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="had first loss"):
        compare(augment=lambda x, y: (-x, y), out=tmp_path)


def test_a_try_that_diverges_loses_the_tuning():
    constant = partial(LambdaLR, lr_lambda=lambda _: 1)  # A run of one step has the rate too.
    result = compare(tries=[{"lr": 1e60}, {"lr": 0.01}], scheduler=constant, widening=0)
    assert {arm["lr"] for arm in result.data["arms"].values()} == {0.01}


def test_the_total_gain_is_over_adamw_and_the_method_gain_over_the_same_optimizer(monkeypatch):
    """Each trial is scripted: Muon is twice as fast as AdamW, and the levels 1.5 times."""

    def train_model(model, data, config, output):
        pace = {"adamw": 1, "muon": 2}[config.optimizer]
        pace *= 1 if isinstance(config.method, Plain) else 1.5
        metrics = {"loss": -math.log(pace * config.seconds)}
        kept = defaultdict(list, metrics=metrics, seconds=config.seconds, work_units=1)
        return SimpleNamespace(summary=kept)

    monkeypatch.setattr("coarsefine.comparison.trials.train_model", train_model)
    result = compare(tries=[], ladder=[2, 4])
    assert result.total_gain == {"progressive": pytest.approx(3)}
    assert result.method_gain == result.speedups == {"progressive": pytest.approx(1.5)}
    assert [arm["lr"] for arm in result.data["arms"].values()] == pytest.approx([1e-2, 1e-2, 1e-3])
    assert "Total gain of progressive, over plain-adamw: 3.0×" in str(result)
    for kept in ({"tries": [], "lr": 0.1}, {"tries": [{"lr": 0.1}]}):
        result = compare(ladder=[2, 4], **kept)
        assert list(result.data["arms"]) == ["plain", "progressive"]
        assert result.total_gain == result.method_gain == {"progressive": pytest.approx(1.5)}


def test_a_try_whose_batch_does_not_fit_loses_the_tuning():
    def make_model():
        def scarce(module, given):
            if len(given[0]) > 32:
                raise ValueError("too many samples")

        (model := pooled()).register_forward_pre_hook(scarce)
        return model

    result = compare(make_model, tries=[{"batch_size": 40}, {"batch_size": 8}], widening=0, lr=0.01)
    assert {arm["batch_size"] for arm in result.data["arms"].values()} == {8}
    assert "The try with a batch of 40 failed" in str(result)


def test_trials_run_in_several_processes(tmp_path):
    def make_model():
        (tmp_path / str(os.getpid())).touch()
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    result = compare(make_model, tries=[], jobs=2, seeds=2)
    assert result.data["arms"]["progressive"]["budgets"][0]["seeds"] == [0, 1]
    assert {int(file.name) for file in tmp_path.iterdir()} - {os.getpid()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": None}, "held-out"),
        ({"make_model": pooled()}, "new model each time"),
        ({"methods": ["plain"]}, "besides the baseline"),
        ({"tries": {"plain": [{}], "progressive": [{}, {"lr": 1}]}}, "same number of tries"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metrics": {"gap": lambda out, y: 0}, "metric": None}, "higher_is_better"),
        ({"make_model": partial(nn.Sequential, pooled())}, "share weights"),
        ({"scheduler": lambda opt, steps: OneCycleLR(opt, 0.1, steps)}, "its own learning rate"),
        ({"epochs": 3}, "got 'epochs'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        compare(**options)


def test_each_arm_has_the_batch_that_fit_would_give_it():
    clean, model = waves(8, (128, 128)), partial(nn.Conv2d, 1, 1, 3, padding=1)
    how = {"seconds": 0.05, "seeds": 1, "tries": [], "ladder": [], "progress": False}
    arms = cf.compare(model, clean, clean, methods=["windows"], task="denoise", **how).data["arms"]
    assert [arm["batch_size"] for arm in arms.values()] == [2, 8, 2]


def test_a_resumed_comparison_keeps_the_chosen_rate_and_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr("coarsefine.planning.recipe.is_pretrained", lambda model: True)
    first = compare(tries=[], out=tmp_path).data
    assert {trial["lr"] for trial in first["trials"]} == {2e-4}
    monkeypatch.setattr("coarsefine.runs.setup.usual_batch_size", lambda *_: (4, "it was slow"))
    assert len(compare(tries=[], out=tmp_path).data["trials"]) == len(first["trials"])
    del first["usual"]  # As in a released record.
    (tmp_path / "compare.json").write_text(json.dumps(first))
    assert len(compare(tries=[], out=tmp_path, lr=2e-4).data["trials"]) == len(first["trials"])


def test_a_method_that_stays_coarse_is_also_raced_against_plain_on_its_grid():
    result = compare(methods=["auto"], resolution=2, tries=[], optimizer="adamw")
    coarse = {t["arm"] for t in result.data["trials"] if t["resolution"]}
    assert coarse == {"auto", "plain-at-2"} and set(result.data["arms"]) == coarse | {"plain"}
    ratios = [entry["speedup"] for entry in result.data["speedups"]]
    assert len(ratios) == 2 and result.expert_gain == {"auto": min(ratios)}
    assert "Against an expert" in str(result)


def test_a_resumed_comparison_keeps_its_augmentation(run, tmp_path):
    mask_folders(tmp_path / "data")
    command = (
        "compare data --seconds 0.05 --seeds 1 --tries [] --ladder 2 --optimizer adamw --out c"
    )
    first = run(f"{command} --flip --shift 0.25")
    assert run(command) == first
