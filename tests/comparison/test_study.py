import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.comparison.search import Setting
from coarsefine.comparison.speedup import Bounds, median, time_to_reach
from coarsefine.comparison.study import TUNING_SEED, Arm, Study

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


def widened(quality_of_plain, tries=TRIES, widening=4):
    """The report of a study in which `fast` reaches log(30), whatever its setting."""
    plain = Arm({}, tries, 10, [2, 4], widening, batch_sizes=range(2, 100))
    study = Study({"plain": plain, "fast": Arm({}, TRIES[:1], 10)}, 10, [0], "quality", True)
    while wanted := study.ready_trials():
        trial = wanted[0]
        metrics = {"quality": math.log(30) if trial.arm == "fast" else quality_of_plain(trial)}
        study.results[trial] = {"metrics": metrics, "seconds": trial.budget, "warnings": []}
    report = study.report()
    return report["arms"]["plain"], report["speedups"][0], " ".join(report["notes"][1:])


def test_a_baseline_tries_further_until_its_best_setting_is_enclosed():
    def quality(trial):
        return math.log(trial.budget) - abs(math.log(trial.lr / 0.9))

    plain, entry, notes = widened(quality)
    assert (plain["lr"], plain["tries"], notes) == (pytest.approx(0.9), 6, "")
    assert entry["speedup"] == pytest.approx(3)
    assert "plain did best at the highest learning rate" in widened(quality, widening=1)[2]


def test_the_batch_size_is_widened_only_as_far_as_is_possible():
    tries = [Setting(0.01, 16), Setting(0.01, 8)]
    plain, _, notes = widened(lambda trial: math.log(trial.budget / trial.batch_size * 2), tries)
    assert (plain["batch_size"], plain["tries"]) == (2, 4)
    assert "smallest batch size" in notes


def test_a_baseline_on_a_plateau_is_named_unless_a_wider_search_gets_it_off():
    def quality(trial):
        return math.log(trial.budget) if 2e-4 < trial.lr < 5e-4 else -abs(trial.lr - 0.01)

    _, entry, notes = widened(quality, widening=0)
    assert entry["kind"] == "at least" and "plain is on a plateau" in notes
    plain, entry, notes = widened(quality)
    assert (plain["lr"], entry["speedup"], notes) == (0.001 / 3, pytest.approx(3), "")


def test_a_plateau_that_ends_late_is_named_too():
    _, entry, notes = widened(lambda trial: 5 if trial.budget > 20 else -abs(trial.lr - 0.01))
    assert entry["kind"] == "measured" and "plain is on a plateau" in notes


def test_a_baseline_that_diverges_in_every_try_gets_lower_rates():
    def quality(trial):
        return math.log(trial.budget * trial.lr * 9000) if trial.lr < 2e-4 else math.nan

    tries = [Setting(0.003, 8), Setting(0.001, 8), Setting(0.003, 4)]
    plain, entry, _ = widened(quality, tries)
    assert (plain["lr"], entry["speedup"]) == pytest.approx((0.001 / 9, 3))
    assert "plain diverged in every try" in widened(quality, tries, widening=1)[2]


def test_the_first_crossing_counts():
    assert time_to_reach([(1, 0), (4, 1), (8, 0.2), (16, 1)], 0.5) == Bounds(2, 2)


def test_a_median_is_a_bound_only_if_a_bound_could_move_it():
    two, three = Bounds(2, 2), Bounds(3, 3)
    assert median([two, three, Bounds(8, math.inf)]).figure() == (3, "measured")
    assert median([two, three, Bounds(1, math.inf)]).figure() == (2, "at least")
