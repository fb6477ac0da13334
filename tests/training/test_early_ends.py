"""Keeping the best model, patience, stopping from a callback, and training on from a run."""

import json

import pytest
import torch
from helpers import (
    assert_same,
    bright_or_dark,
    class_folders,
    events,
    fit,
    flat,
    grids,
    pooled,
    weights,
)
from safetensors.torch import load_file

import coarsefine as cf

TRAIN, VAL = bright_or_dark(16), bright_or_dark(8, seed=1)
WRONG = VAL[0], 1 - VAL[1]
"""Its loss rises as the model learns."""
RUN = {"steps": 20, "batch_size": 4, "evaluations": 10, "method": cf.Progressive([2])}


def stop_at(step, kind="evaluation"):
    return lambda event: "stop" if event["event"] == kind and event["step"] >= step else None


@pytest.mark.parametrize("average", [False, True])
def test_the_best_model_is_the_one_that_was_evaluated(tmp_path, average):
    options = {"keep": "best", "metric": "loss", "out": tmp_path, "average": average}
    run = fit(model := flat(), TRAIN, WRONG, **options, **RUN)
    best = min(events(tmp_path, "evaluation"), key=lambda event: event["metrics"]["loss"])
    assert run.summary["kept_step"] == best["step"] < run.steps
    loss = torch.nn.functional.cross_entropy(model.eval()(WRONG[0]), WRONG[1]).item()
    assert run.metrics["loss"] == pytest.approx(best["metrics"]["loss"]) == pytest.approx(loss)


def test_patience_counts_only_at_the_last_level():
    run = fit(flat(), TRAIN, WRONG, patience=2, metric="loss", **RUN)
    stages = [(stage["steps"], stage["ended"]) for stage in run.summary["stages"]]
    assert stages == [(10, "budget"), (6, "patience")]


@pytest.mark.parametrize(("step", "steps"), [(8, [8, 2]), (14, [10, 4])])
def test_a_callback_stops_the_run_but_never_on_a_coarse_grid(step, steps):
    run = fit(flat(), TRAIN, VAL, callbacks=[stop_at(step)], **RUN)
    assert [stage["steps"] for stage in run.summary["stages"]] == steps
    assert grids(run)[-1] == (32, 32)


def test_any_event_may_stop_a_run_and_other_answers_do_not():
    assert fit(pooled(), TRAIN, callbacks=[stop_at(0, "stage")], **RUN).steps == 2
    assert fit(pooled(), TRAIN, callbacks=[lambda event: True], **RUN).steps == 20


@pytest.mark.parametrize(
    ("options", "killed"),
    [({"keep": "best", "patience": 2, "metric": "loss"}, 14), ({"callbacks": [stop_at(8)]}, 10)],
)
def test_an_early_end_is_the_same_after_a_resume(tmp_path, options, killed):
    expected = fit(whole := flat(), TRAIN, WRONG, **options, **RUN)

    def kill(event):
        if event["event"] == "evaluation" and event["step"] >= killed:
            raise KeyboardInterrupt

    dying = options | {"callbacks": [*options.get("callbacks", []), kill], "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fit(flat(), TRAIN, WRONG, checkpoint_seconds=0, **dying, **RUN)
    run = fit(resumed := flat(), TRAIN, WRONG, out=tmp_path, resume=True, evaluations=10)
    assert (run.steps, run.metrics) == (expected.steps, expected.metrics)
    assert_same(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("val", "options", "message"),
    [
        (None, {"keep": "best"}, "need val"),
        (VAL, {"patience": 1, "metric": "acuracy"}, "accuracy"),
        (VAL, {"metric": "loss"}, "is for keep"),
    ],
)
def test_what_cannot_be_judged_is_refused(val, options, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(pooled(), TRAIN, val, steps=1, **options)


def test_a_finished_run_trains_on_or_starts_another_task(run, tmp_path):
    class_folders(tmp_path / "a"), class_folders(tmp_path / "b", ("x", "y", "z"), seed=1)
    run('train a --steps 6 --model-options {"widths":[4,8]} --out first')
    assert "--init-from" in run("train a --steps 12 --out first --resume", status=2)
    run("train a --steps 2 --init-from first --out longer")
    run("train b --steps 2 --init-from first --out other --lr 1e-9")
    first, longer, other = (
        json.loads((tmp_path / name / "summary.json").read_text())
        for name in ("first", "longer", "other")
    )
    assert len(longer["stages"]) == 1 and longer["model"] == first["model"]
    assert "optimizer: muon\n" in (tmp_path / "longer/config.yaml").read_text()
    assert other["data"]["input_mean"] == first["data"]["input_mean"]
    before, after = (load_file(f"{name}/model.safetensors") for name in ("first", "other"))
    torch.testing.assert_close(after["stem.0.weight"], before["stem.0.weight"])
    assert len(after["head.bias"]) == 3
    assert "would replace" in run("train a --steps 2 --init-from first --out first", status=2)
