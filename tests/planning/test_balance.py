from itertools import combinations

import torch
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.planning.balance import Costs
from coarsefine.surgery.cuts import Cut


@given(st.data(), st.integers(2, 8))
def test_the_best_cuts_are_those_of_a_search_through_all(data, length):
    segments = data.draw(st.lists(st.integers(0, 50), min_size=length, max_size=length))
    crossings = data.draw(st.lists(st.integers(0, 9), min_size=length - 1, max_size=length - 1))
    count = data.draw(st.integers(2, length))
    cuts = [Cut(str(n), n, (1,), torch.float32) for n in range(length - 1)]

    def slowest(chosen):
        places = [cut.position for cut in chosen]
        starts, ends = [-1, *places], [*places, length - 1]
        crossing = dict(enumerate(crossings))
        return max(
            sum(segments[a + 1 : b + 1]) + crossing.get(a, 0) + crossing.get(b, 0)
            for a, b in zip(starts, ends, strict=True)
        )

    costs = Costs(cuts, segments, crossings)
    best = costs.best(count)
    assert len(set(best)) == count - 1
    assert slowest(best) == max(costs.stage_costs(best))
    assert slowest(best) == min(map(slowest, combinations(cuts, count - 1)))
