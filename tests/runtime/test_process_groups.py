from hypothesis import given
from hypothesis import strategies as st

from coarsefine.runtime.distributed import ProcessGroup


@given(st.integers(0, 100), st.integers(1, 9))
def test_shares_cover_a_batch_evenly(count, size):
    parts = [
        range(count)[ProcessGroup(tuple(range(size)), rank).shard(count)] for rank in range(size)
    ]
    assert [row for part in parts for row in part] == list(range(count))
    assert max(map(len, parts)) == len(parts[0]) <= min(map(len, parts)) + 1
