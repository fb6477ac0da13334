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
    picture,
    pooled,
    save,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.data import Subset

import coarsefine as cf
from coarsefine.config.reading import ReadOptions
from coarsefine.data import disk_cache
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.disk_cache import DiskCache, Key
from coarsefine.data.store import Store
from coarsefine.grids.level import Level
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
        return load(tmp_path / "d", ReadOptions(val_fraction=0), Store(disk_gb=1)).train[0][-1]

    assert (last() == 1).all()
    count = len(Store(disk_gb=1).disk.entries())
    before = file.stat()
    save(file, np.full((4, 4), 2, np.uint8))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (last() == 2).all()
    assert len(Store(disk_gb=1).disk.entries()) == count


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
        cache = DiskCache(tmp_path, 10**6)
        assert cache.build(KEY, 0, lambda to: calls.append(1) or filled(to))
        found.append(cache.open(KEY)[0][0, :, 0, 0].tolist())

    threads = [threading.Thread(target=start) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (calls, found) == ([1], [[7, 8, 9]] * 4)


def test_a_killed_or_damaged_entry_is_never_used(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path, 10**6)
    with monkeypatch.context() as patch:  # As after a kill, nothing is tidied.
        patch.setattr(disk_cache, "_remove", lambda folder: None)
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
    cache, (a, b, c) = DiskCache(tmp_path, 4000), (KEY.part(name) for name in "abc")
    assert cache.build(a, 1600, filled) and cache.build(b, 1600, filled)
    assert not cache.build(c, 1600, filled)
    monkeypatch.setattr(disk_cache, "IN_USE", timedelta(-1))
    for entry in cache.entries():
        [os.utime(file, (0, 0)) for file in (entry.folder, *entry.folder.iterdir())]
    held = cache.open(a)
    assert cache.build(c, 1600, filled)
    assert [cache.open(key) is not None for key in (a, b, c)] == [True, False, True]
    cache.remove(cache.entries())
    assert held[0].max() == 9


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert Store(folder=tmp_path / "file", disk_gb=1).cached_arrays(KEY, 0, filled)[0].max() == 9


def test_a_level_that_fits_nowhere_is_made_on_the_fly_with_a_warning(monkeypatch):
    options = {"steps": 4, "method": cf.Progressive([2]), "evaluations": 1}
    fit(expected := pooled(), bright_or_dark(), **options)
    monkeypatch.setattr(Store, "free_on_disk", lambda self: 0)
    with pytest.warns(cf.CoarsefineWarning, match="16×16 .* on the fly"):
        fit(model := pooled(), bright_or_dark(), tuning=cf.Tuning(cache_gb=0), **options)
    assert_same(weights(model), weights(expected))


def folds(root):
    labels = np.random.default_rng(0).permutation(np.arange(12) % 2)
    for n, label in enumerate(labels):
        save(root / f"{n:02}.png", picture((16, 16), n) // 2 + np.uint8(100 * label))
    for fold in range(3):
        splits = ("val" if n % 3 == fold else "train" for n in range(12))
        rows = (f"{n:02}.png,{'ab'[labels[n]]},{'ba'[n % 2]},{s}\n" for n, s in enumerate(splits))
        (root / f"fold{fold}.csv").write_text("file,label,other,split\n" + "".join(rows))
    (root / "all.csv").write_text("".join(f"{n:02}.png,{'ab'[y]}\n" for n, y in enumerate(labels)))


READINGS = st.fixed_dictionaries(
    {"targets": st.sampled_from(["fold0.csv", "fold1.csv", "fold2.csv", "all.csv"])},
    optional={
        "size": st.sampled_from([[12], [16, 12]]),
        "split_seed": st.integers(0, 2),
        "val_fraction": st.just(0.4),
        "own_scale": st.just(True),
        "nodata": st.sampled_from([0.0, 100.0]),
    },
)


def all_that_is_read(root, options, store):
    """The samples of both splits, and those of training on a coarse level that is then cached."""
    loaded = load(root, ReadOptions(**options | {"targets": str(root / options["targets"])}), store)
    samples = ArraySamples(loaded.train, store, loaded.key.part("train"))
    samples.cache_levels([level := Level((6, 6))])
    coarse = samples.fetch(np.arange(samples.count), level).tensors
    samples.close()
    return [*(np.array(x[:]) for x in (*loaded.train, *loaded.val)), *coarse], loaded.description


@given(st.lists(READINGS, min_size=2, max_size=4))
def test_a_warm_cache_changes_no_result_whatever_ran_before(tmp_path, readings):
    if not (root := tmp_path / "d").exists():
        folds(root)
    for options in readings:
        warm, cold = (all_that_is_read(root, options, s) for s in (Store(disk_gb=1), Store()))
        np.testing.assert_equal([*map(np.asarray, warm[0])], [*map(np.asarray, cold[0])])
        assert warm[1] == cold[1]


def test_clearing_a_table_removes_its_decoded_samples(run, tmp_path):
    folds(tmp_path / "d")
    run("cache d/fold0.csv"), run("cache d --targets d/fold1.csv")
    assert "samples" in run("cache d/fold0.csv --list")
    run("cache d/fold0.csv --clear"), run("cache d/fold1.csv --clear")
    assert run("cache --list").startswith("Nothing")


def test_only_what_is_provably_an_entry_is_removed(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path, 2000)
    assert cache.build(KEY, 0, filled)
    [entry] = cache.entries()
    names = (
        "results/0.npy",
        "run.partial/0.npy",
        f"{'a' * 24}/entry.json",
        f"{entry.folder.name}/mine",
    )
    for name in names:
        (cache.folder / name).parent.mkdir(exist_ok=True)
        (cache.folder / name).write_text('{"mine": 1}')
    monkeypatch.setattr(disk_cache, "IN_USE", timedelta(-1))
    assert cache.build(KEY.part("other"), 1600, filled)
    cache.remove(cache.entries())
    left = {str(f.relative_to(cache.folder)) for f in cache.folder.glob("*/*")}
    assert left == set(names)


def test_entries_are_private_and_those_of_format_1_which_were_not_are_removed(tmp_path):
    cache = DiskCache(tmp_path, 10**6)
    (old := cache.folder / ("b" * 24)).mkdir(parents=True)
    (old / "entry.json").write_text('{"source": "d", "what": "samples", "state": [1, "0.1.0", ""]}')
    assert cache.build(KEY, 0, filled)
    [entry] = cache.entries()
    assert entry.folder.stat().st_mode & 0o777 == 0o700 and not old.exists()
