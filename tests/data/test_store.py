import numpy as np
import pytest
from helpers import class_folders, dense, fit, waves

import coarsefine as cf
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


def test_values_and_arrays_share_one_budget(tmp_path):
    store, made = Store(1e-6, tmp_path), []

    def value(name, size, required=False):
        return store.cached(name, lambda: made.append(name) or np.zeros(size, np.uint8), required)

    array = store.allocate((500,), np.uint8)
    for _ in range(2):
        value("fits", 400), value("too large", 400), value("required", 400, required=True)
    assert made == ["fits", "too large", "required", "too large"]
    assert store.free_bytes == 1000 - array.nbytes - 2 * 400


def test_reading_restoring_and_training_draw_on_one_budget(run, tmp_path, monkeypatch):
    opened, usual = [], Store.__init__

    def note(store, *arguments, **options):
        usual(store, *arguments, **options)
        if store.folder == tmp_path / "cache":
            opened.append(store)

    monkeypatch.setattr(Store, "__init__", note)
    class_folders(tmp_path / "data", size=(8, 8))
    run(f"train data --steps 1 --method plain --out r --cache-dir {tmp_path / 'cache'}")
    assert len(opened) == 1
    tuning = cf.Tuning(cache_dir=str(tmp_path / "cache"))
    fit(dense(outputs=1), waves(4), task="deblur", steps=1, method="plain", tuning=tuning)
    assert len(opened) == 2
