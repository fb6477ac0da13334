"""`auto` ends on frozen batch norm where the targets are quantities."""

import pytest
import torch
from helpers import assert_same, bright_or_dark, events, fit, flat, pooled, stripes, waves, weights
from torch import nn

HOW = {"steps": 20, "batch_size": 4, "evaluations": 4}


@pytest.fixture(autouse=True)
def in_short_runs_too(monkeypatch):
    monkeypatch.setattr("coarsefine.methods.auto.constants.STEPS_BEFORE_FREEZING", 0)


def means(count=24, grid=(8, 8)):
    inputs = waves(count, grid)
    return inputs, inputs.mean((2, 3))


def field_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1))


def frozen_stages(folder):
    return [stage["freezes_norms"] for stage in events(folder, "start")[0]["plan"]]


@pytest.mark.parametrize("is_field", [False, True])
def test_the_statistics_that_training_ends_on_are_those_of_the_result(is_field):
    inputs, targets = means()
    model = field_model() if is_field else pooled(outputs=1)
    norm, seen = model[1], []

    def record(*_):
        if torch.is_grad_enabled():
            seen.append((norm.training, norm.running_var.clone()))

    norm.register_forward_pre_hook(record)
    data = inputs, 2 * inputs if is_field else targets
    fit(model, data, callbacks=lambda event: model.train(), **HOW)
    modes, variances = zip(*seen[-20:], strict=True)
    assert modes == (True,) * 10 + (False,) * 10
    assert all(torch.equal(one, norm.running_var) for one in variances[10:])
    assert norm.training == model.training


def test_freezing_removes_the_bias_that_small_batches_leave():
    def error(method):
        torch.manual_seed(0)
        layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(1), nn.Linear(1, 1)
        how = {"steps": 300, "batch_size": 2, "lr": 0.03, "evaluations": 1}
        return fit(nn.Sequential(*layers), means(64), method=method, **how).metrics["mse"]

    assert error("auto") < error("plain") / 100


def test_classes_and_pretrained_models_keep_batch_statistics(tmp_path):
    fit(pooled(), bright_or_dark(grid=(8, 8)), out=tmp_path / "a", **HOW)
    fit(pooled(outputs=1), means(), pretrained=True, out=tmp_path / "b", **HOW)
    assert not any(frozen_stages(tmp_path / "a") + frozen_stages(tmp_path / "b"))


def test_training_on_from_a_run_ends_frozen_too(tmp_path):
    fit(pooled(outputs=1), means(), out=tmp_path / "a", **HOW)
    fit(pooled(outputs=1), means(), init_from=tmp_path / "a", out=tmp_path / "b", **HOW)
    assert frozen_stages(tmp_path / "b") == [False, True]


def test_a_run_that_is_stopped_on_a_coarse_grid_refits_with_batch_statistics(tmp_path):
    def stop(event):
        return "stop" if event["event"] == "evaluation" else None

    model, modes = flat(), []
    model[1].register_forward_pre_hook(
        lambda norm, _: modes.append(norm.training) if torch.is_grad_enabled() else None
    )
    inputs, targets = means(grid=(32, 32))
    how = HOW | {"steps": 100, "callbacks": stop, "out": tmp_path}
    run = fit(model, (inputs, targets.repeat(1, 2)), **how)
    last = run.summary["stages"][-1]
    assert frozen_stages(tmp_path)[last["stage"]] and all(modes[-last["steps"] :])


def test_a_failed_review_does_not_move_to_frozen_statistics(tmp_path):
    inputs, labels = stripes(64, 0)
    how = {"steps": 1100, "batch_size": 8, "lr": 1e-2, "evaluations": 1}
    run = fit(pooled(outputs=1), (inputs, 0.5 + labels[:, None]), out=tmp_path, **how)
    first, last = run.summary["stages"]
    frozen = frozen_stages(tmp_path)
    assert first["ended"] == "decision" and any(frozen) and not frozen[last["stage"]]


@pytest.mark.parametrize("evaluation", [1, 2, 3])
def test_it_resumes_exactly_before_at_and_after_freezing(tmp_path, evaluation):
    seen = []

    def stop(event):
        seen.append(event["event"])
        if seen.count("evaluation") == evaluation:
            raise KeyboardInterrupt

    fit(unbroken := pooled(outputs=1), means(), **HOW)
    with pytest.raises(KeyboardInterrupt):
        fit(pooled(outputs=1), means(), out=tmp_path, checkpoint_seconds=0, callbacks=stop, **HOW)
    fit(resumed := pooled(outputs=1), means(), out=tmp_path, resume=True)
    assert_same(weights(resumed), weights(unbroken))
