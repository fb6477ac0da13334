import re

import numpy as np
import pytest
import torch.nn.functional as F
from helpers import (
    assert_same,
    bright_or_dark,
    class_folders,
    dense,
    events,
    fit,
    flat,
    pooled,
    waves,
    weights,
)

import coarsefine as cf
from coarsefine.cli.main import main

DATA, VAL = bright_or_dark(16), bright_or_dark(10, seed=1)
FIELDS = waves(8), waves(8, seed=1)
QUICK = {"steps": 6, "batch_size": 4, "evaluations": 1}


def test_evaluate_gives_what_a_plain_pass_gives_and_changes_nothing():
    before = weights(model := flat())
    metrics = cf.evaluate(model, VAL, device="cpu")
    assert_same(weights(model), before)
    assert model.training
    outputs = model.eval()(VAL[0])
    assert metrics["loss"] == pytest.approx(F.cross_entropy(outputs, VAL[1]).item())
    assert metrics["accuracy"] == pytest.approx((outputs.argmax(1) == VAL[1]).float().mean().item())


@pytest.mark.parametrize("options", [{}, {"resolution": 2}, {"patch": 16}, {"task": "denoise"}])
def test_evaluate_agrees_with_the_run(options, tmp_path):
    data = FIELDS[0] / 2 + 0.5 if "task" in options else FIELDS
    run = fit(dense(outputs=1), data, data, out=tmp_path, **options, **QUICK)
    scoring = {name: value for name, value in options.items() if name != "resolution"}
    assert cf.evaluate(run.model, data, **scoring) == pytest.approx(run.metrics, rel=1e-4)
    assert cf.evaluate(cf.load(tmp_path, dense(outputs=1)), data) == pytest.approx(
        run.metrics, rel=1e-4
    )


def test_a_run_on_files_names_its_worst_samples_and_is_scored_on_a_path(tmp_path):
    data, out = class_folders(tmp_path / "data"), tmp_path / "run"
    assert main(["train", str(data), "--steps=4", f"--out={out}"]) == 0
    worst = events(out, "inspection")[0]["worst"]
    assert worst and all((data / one["sample"]).is_file() for one in worst)
    assert all(one["sample"].startswith(["dark", "light"][one["true"][0]]) for one in worst)
    page = (out / "report.html").read_text()
    assert worst[0]["sample"] in page and re.search("<h2>(.*?)<", page)[1] == "Learning curve"
    expected = events(out, "end")[0]["metrics"]
    assert cf.evaluate(cf.load(out), data) == pytest.approx(expected, rel=1e-3)


def test_plan_gives_the_stages_that_fit_takes_and_changes_nothing():
    before = weights(model := flat())
    planned = cf.plan(model, DATA, steps=40, device="cpu")
    assert_same(weights(model), before)
    run = fit(model, DATA, steps=40)
    found = [(one["stage"]["level"]["grid"], one["steps"]) for one in planned["stages"]]
    taken = [(list(stage["grid"]), stage["steps"]) for stage in run.summary["stages"]]
    assert [grid for grid, _ in found] == [grid for grid, _ in taken] and len(found) > 1
    np.testing.assert_allclose([n for _, n in found], [n for _, n in taken], atol=1)


def test_history_has_a_row_for_each_evaluation():
    run = fit(pooled(), DATA, VAL, **QUICK | {"evaluations": 3})
    assert [row["step"] for row in run.history] == [2, 4, 6]
    assert run.history[-1].items() >= run.metrics.items()
    assert all(row["train_loss"] > 0 and row["lr"] > 0 for row in run.history)


def test_names_for_trackers_are_plain_and_distinct():
    names = ["loss", "dice[left atrium]", "f1[a/b]", "f1[a:b]", "rmse[Ω (m)]", "f1[..]"]
    found = cf.loggable(dict(zip(names, range(6), strict=True)))
    assert list(found)[:3] == ["loss", "dice/left_atrium", "f1/a_b"] and len(found) == 6
    assert all(re.fullmatch(r"[\w-]+(/[\w-]+)?", name) for name in found)
