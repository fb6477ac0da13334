import numpy as np
import pytest
from helpers import bright_or_dark, events, fit, flat

from coarsefine.tasks.goal import direction

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


def test_a_metrics_direction_comes_from_whole_words():
    names = ["terrain_iou", "MulticlassAccuracy", "f1", "MeanSquaredError", "loss"]
    assert [direction(name, {}) for name in names] == [True, True, True, False, False]


@pytest.mark.parametrize("stop_at", [1.0, {"loss": 0.2}, {"accuracy": 1, "loss": 0.3}])
def test_a_run_ends_at_its_goal_with_the_model_that_reached_it(tmp_path, stop_at):
    run = fit(model := flat(), TRAIN, VAL, steps=400, stop_at=stop_at, out=tmp_path)
    *earlier, reaching, last = events(tmp_path, "evaluation")
    assert run.summary["reached"] is True
    assert run.steps == reaching["step"] == 20 * (len(earlier) + 1) < 200
    assert run.metrics == reaching["metrics"] == last["metrics"]
    assert (model.eval()(VAL[0]).argmax(1) == VAL[1]).float().mean() == run.metrics["accuracy"]


@pytest.mark.parametrize("flag", ["2", '{"loss":-1}'])
def test_a_goal_that_is_missed_costs_the_whole_budget(run, tmp_path, flag):
    np.savez("d.npz", x=TRAIN[0], y=TRAIN[1])
    run(f"train d.npz --steps 6 --stop-at {flag} --out r")
    [end] = events(tmp_path / "r", "end")
    assert (end["reached"], end["steps"]) == (False, 6)
