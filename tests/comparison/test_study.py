import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.comparison.speedup import Bounds, median, time_to_reach
from coarsefine.comparison.study import TUNING_SEED, Arm, Setting, Study

TRIES = [Setting(0.001, 8), Setting(0.01, 8), Setting(0.1, 8)]


def simulated(gain, higher=True):
    """A study in which quality is the log of time, and the method is `gain` times faster."""
    arms = {"plain": Arm({}, TRIES, 10, [0.25, 0.5, 2, 4, 8]), "fast": Arm({}, TRIES, 10)}
    study = Study(arms, 10, [0, 1, 2], "quality", higher)
    least, most = study.cost()
    while wanted := study.ready_trials():
        trial = wanted[0]
        pace, best = (gain, 0.1) if trial.arm == "fast" else (1, 0.01)
        quality = math.log(trial.budget * pace) - (0 if trial.lr == best else 1) + trial.seed
        metrics = {"quality": quality if higher else -quality}
        study.results[trial] = {"metrics": metrics, "seconds": trial.budget, "warnings": []}
    assert least <= sum(trial.budget for trial in study.results) <= most
    return study


@given(st.floats(0.26, 7.9), st.booleans())
def test_a_known_speed_up_is_recovered(gain, higher):
    report = simulated(gain, higher).report()
    [entry] = report["speedups"]
    assert (entry["speedup"], entry["kind"]) == (pytest.approx(gain), "measured")
    assert [arm["lr"] for arm in report["arms"].values()] == [0.01, 0.1]
    assert report["notes"] == ["fast did best at the highest learning rate tried. Try further."]


@pytest.mark.parametrize(("gain", "figure"), [(30, (8, "at least")), (0.1, (0.25, "at most"))])
def test_nothing_is_extrapolated(gain, figure):
    [entry] = simulated(gain).report()["speedups"]
    assert (entry["speedup"], entry["kind"]) == figure


def test_the_baseline_runs_at_the_neighbouring_budgets_and_no_more():
    trials = simulated(3).results
    assert {t.budget for t in trials if t.arm == "plain" and t.seed == 0} == {10, 20, 40}
    assert sorted(t.arm for t in trials if t.seed == TUNING_SEED) == ["fast"] * 3 + ["plain"] * 3


def test_the_first_crossing_counts():
    assert time_to_reach([(1, 0), (4, 1), (8, 0.2), (16, 1)], 0.5) == Bounds(2, 2)


def test_a_median_is_a_bound_only_if_a_bound_could_move_it():
    two, three = Bounds(2, 2), Bounds(3, 3)
    assert median([two, three, Bounds(8, math.inf)]).figure() == (3, "measured")
    assert median([two, three, Bounds(1, math.inf)]).figure() == (2, "at least")
