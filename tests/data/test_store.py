import numpy as np
import pytest

from coarsefine import CoarsefineError
from coarsefine.data.store import Store


def test_the_store_spills_to_disk_and_leaves_nothing(tmp_path):
    store = Store(1e-6, tmp_path / "cache")
    first = store.allocate((200,), np.float32)
    assert first.flags.owndata
    assert not store.allocate((200,), np.float32).flags.owndata
    assert list((tmp_path / "cache").iterdir()) == []
    del first
    assert store.allocate((200,), np.float32).flags.owndata


def test_a_cache_that_fits_nowhere_is_refused(tmp_path):
    with pytest.raises(CoarsefineError, match="COARSEFINE_CACHE"):
        Store(0, tmp_path).allocate((2**55,), np.uint8)
