"""The jobs of `golden.py` compute what they did in release 0.1.0, which wrote `golden-1.npz`."""

import sys
from pathlib import Path

import golden
import numpy as np
import pytest

RELEASED = golden.load(Path(__file__).parents[1] / "fixtures" / "golden-1.npz")
PARTLY_FLOAT32 = "command", "full-multiscale-published"


def assert_as_released(name, result):
    """Other CPU instructions move weights by 1e-14 in float64, and by 1e-7 in float32.

    Some metrics are computed in float32 whatever the model's type.
    """
    assert result.keys() == RELEASED[name].keys()
    tolerance = 1e-5 if name in PARTLY_FLOAT32 else 1e-8
    for part, expected in RELEASED[name].items():
        relative = 0 if part == "weights" else 1e-5
        np.testing.assert_allclose(
            result[part], expected, rtol=relative, atol=tolerance, err_msg=f"{part} of {name}"
        )


@pytest.fixture(scope="module")
def on_two_ranks():
    return golden.results_on_two_ranks()


@pytest.mark.parametrize("name", golden.ONE_PROCESS)
def test_one_process_trains_as_released(name, monkeypatch):
    if name == "full-multiscale-adaptive":
        # The release narrowed the blur on coarse grids. test_restoration.py tests the correction,
        # and all else in this job must be as it was.
        monkeypatch.setattr("coarsefine.tasks.problem.Problem.degraded_at", lambda _, x, level: x)
    assert_as_released(name, golden.result_of(name))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback")
@pytest.mark.parametrize("name", golden.TWO_RANKS)
def test_two_ranks_train_as_released(name, on_two_ranks):
    assert_as_released(name, on_two_ranks[name])


def test_no_released_job_has_been_dropped():
    assert RELEASED.keys() == golden.ONE_PROCESS.keys() | golden.TWO_RANKS.keys()


def test_the_exact_comparison_finds_one_changed_bit():
    mrt = RELEASED["mrt"] | {"weights": np.nextafter(RELEASED["mrt"]["weights"], np.inf)}
    [line] = golden.differences(RELEASED | {"mrt": mrt}, RELEASED)
    assert line.startswith("mrt: weights by up to")
