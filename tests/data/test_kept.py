"""The cache that outlives a run."""

import os
import threading
from datetime import timedelta

import numpy as np
import pytest
from helpers import (
    assert_same,
    bright_or_dark,
    class_folders,
    fit,
    mask_folders,
    pooled,
    save,
    weights,
)
from safetensors.torch import load_file
from torch.utils.data import Subset

import coarsefine as cf
from coarsefine.config.reading import ReadOptions
from coarsefine.data import kept
from coarsefine.data.kept import KeptArrays, Key
from coarsefine.data.store import Store
from coarsefine.io.loading import load

KEY = Key("data", "samples")
TRAIN = 'train d --method {"name":"progressive","factors":[2]} --epochs 4 --evaluations 1'


@pytest.fixture(autouse=True)
def own_cache(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("COARSEFINE_CACHE", str(tmp_path / "cache"))


def filled(allocator, value=7):
    allocator.allocate((5,), np.uint8)  # What is not returned is not kept.
    cells = allocator.allocate((4, 3, 10, 10), np.uint8, channels_last=True)
    cells[:] = np.arange(3)[:, None, None] + value
    return [cells, np.arange(3)]


@pytest.mark.parametrize("make", [class_folders, mask_folders])
def test_a_second_start_decodes_and_restricts_nothing(run, tmp_path, monkeypatch, make):
    make(tmp_path / "d")
    run(f"{TRAIN} --out cold")
    assert "samples, train, inputs, at" in run("cache --list")
    monkeypatch.setattr("PIL.Image.open", None)
    monkeypatch.setattr("coarsefine.data.pyramid.resample", None)
    run(f"{TRAIN} --out warm")
    assert_same(load_file("warm/model.safetensors"), load_file("cold/model.safetensors"))


def test_the_command_builds_what_training_uses_and_clears_it(run, tmp_path, monkeypatch):
    class_folders(tmp_path / "d"), class_folders(tmp_path / "other")
    assert "at 16×16" in run("cache d")
    run("cache other")
    monkeypatch.setattr("coarsefine.data.pyramid.resample", None)
    run(f"{TRAIN} --out r")
    run("cache other --clear")
    assert "other" not in (listing := run("cache --list")) and "headers" in listing
    run("cache --clear")
    assert run("cache --list").startswith("Nothing")


def test_a_changed_file_is_noticed_though_its_size_and_date_are_kept(tmp_path):
    for name in "a/0", "a/1", "b/0", "b/1":
        save(file := tmp_path / f"d/{name}.bmp", np.full((4, 4), 1, np.uint8))

    def last():
        return load(tmp_path / "d", ReadOptions(val_fraction=0), Store(kept_gb=1)).train[0][-1]

    assert (last() == 1).all()
    before = file.stat()
    save(file, np.full((4, 4), 2, np.uint8))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (last() == 2).all()
    assert len(Store(kept_gb=1).kept.entries()) == 2


def test_a_python_dataset_is_kept_only_under_its_users_key(tmp_path):
    data = Subset(list(zip(*bright_or_dark(8), strict=True)), range(8))
    options = {"steps": 2, "method": "plain", "evaluations": 1}
    fit(expected := pooled(), data, **options)
    assert not (tmp_path / "cache").exists()
    for _ in range(2):
        fit(model := pooled(), data, tuning=cf.Tuning(cache_key="v1"), **options)
        assert_same(weights(model), weights(expected))
        data.dataset = None


def test_runs_that_start_together_build_once(tmp_path):
    calls, found = [], []

    def start():
        cache = KeptArrays(tmp_path, 10**6)
        assert cache.build(KEY, 0, lambda to: calls.append(1) or filled(to))
        found.append(cache.open(KEY)[0][0, :, 0, 0].tolist())

    threads = [threading.Thread(target=start) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (calls, found) == ([1], [[7, 8, 9]] * 4)


def test_a_killed_or_damaged_entry_is_never_used(tmp_path, monkeypatch):
    cache = KeptArrays(tmp_path, 10**6)
    with monkeypatch.context() as patch:  # As after a kill, nothing is tidied.
        patch.setattr(kept, "_remove", lambda folder: None)
        with pytest.raises(ZeroDivisionError):
            cache.build(KEY, 0, lambda to: [filled(to), 1 / 0])
    assert cache.open(KEY) is None and cache.entries()[0].source == "(unfinished)"
    assert cache.build(KEY, 0, filled)
    [entry] = cache.entries()
    assert sorted(file.name for file in entry.folder.iterdir()) == ["0.npy", "1.npy", "entry.json"]
    os.truncate(entry.folder / "0.npy", 500)
    assert cache.open(KEY) is None
    assert cache.build(KEY, 0, filled) and cache.open(KEY)[0].max() == 9


def test_the_limit_removes_the_least_recently_used_that_is_not_in_use(tmp_path, monkeypatch):
    cache, (a, b, c) = KeptArrays(tmp_path, 4000), (KEY.part(name) for name in "abc")
    assert cache.build(a, 1600, filled) and cache.build(b, 1600, filled)
    assert not cache.build(c, 1600, filled)
    monkeypatch.setattr(kept, "IN_USE", timedelta(-1))
    for entry in cache.entries():
        [os.utime(file, (0, 0)) for file in (entry.folder, *entry.folder.iterdir())]
    held = cache.open(a)
    assert cache.build(c, 1600, filled)
    assert [cache.open(key) is not None for key in (a, b, c)] == [True, False, True]
    cache.remove(cache.entries())
    assert held[0].max() == 9


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert Store(folder=tmp_path / "file", kept_gb=1).kept_arrays(KEY, 0, filled)[0].max() == 9


def test_a_level_that_fits_nowhere_is_made_on_the_fly_with_a_warning(monkeypatch):
    options = {"steps": 4, "method": cf.Progressive([2]), "evaluations": 1}
    fit(expected := pooled(), bright_or_dark(), **options)
    monkeypatch.setattr(Store, "free_on_disk", lambda self: 0)
    with pytest.warns(cf.CoarsefineWarning, match="16×16 .* on the fly"):
        fit(model := pooled(), bright_or_dark(), tuning=cf.Tuning(cache_gb=0), **options)
    assert_same(weights(model), weights(expected))
