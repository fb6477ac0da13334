import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.estimators.allocation import Measurement, allocate, batch_multiples


def measurement(differences, signal=0.0, overhead=0.0):
    count = len(differences) + 1
    costs = [4.0**-index for index in range(count)]
    return Measurement(signal, [1.0] * count, differences, costs, overhead, 0.0)


@given(st.floats(0.08, 0.5), st.integers(1, 64))
def test_batches_follow_the_square_root_of_variance_over_cost(difference, batch_size):
    ideal = math.sqrt((1 / 0.25) / (difference / 1.25))
    assert batch_multiples(measurement([difference]), batch_size, 2) == (1, round(ideal))


@pytest.mark.parametrize(
    ("found", "count"),
    [
        (measurement([0.001, 0.001]), 3),
        (measurement([0.01, 1.0]), 2),
        (measurement([0.9, 0.9]), 1),
        (measurement([0.001, 0.001], signal=1.0), 1),
        (measurement([0.1, 0.1], overhead=1000.0, signal=0.2), 1),
    ],
)
def test_levels_that_do_not_pay_are_dropped(found, count):
    assert len(allocate(found, 4, chunked=False)) == count


def test_no_batch_needs_much_more_memory_than_the_finest():
    assert batch_multiples(measurement([1e-9, 1e-3]), 4, 3) == (1, 8, 32)
