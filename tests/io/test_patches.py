from itertools import product

import numpy as np
import pytest
from helpers import picture, save, waves

from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.io.loading import load


def read(path, **options):
    return load(path, ReadOptions(**{"task": "denoise", "val_fraction": 0} | options), Store())


def test_patches_cover_each_file_and_no_file_is_in_two_splits(tmp_path):
    for number, size in enumerate([(40, 70), (70, 40), (33, 33), (32, 64)]):
        cells = number * 10_000 + np.arange(size[0] * size[1]).reshape(size)
        save(tmp_path / f"{number}.png", cells.astype(np.uint16))
    loaded = read(tmp_path, patch=[32], val_fraction=0.5)
    train, val = (set(np.unique(pair[1] // 10_000)) for pair in (loaded.train, loaded.val))
    assert len(train) == len(val) == 2 and not train & val
    assert len(np.unique(read(tmp_path, patch=[32]).train[1])) == 2 * 2800 + 32 * 32 + 32 * 64


@pytest.mark.parametrize("names", [("noisy", "clean"), ("LR", "HR"), ("before", "after")])
def test_pairs_stay_aligned(names, tmp_path):
    for number, size in enumerate([(21, 30), (33, 20)]):
        small = picture(size, number)
        save(tmp_path / names[0] / f"{number}.png", small)
        save(tmp_path / names[1] / f"{number}.tif", small.repeat(3, 0).repeat(3, 1))
    options = {"task": "super-resolve", "patch": [50]}
    if names[0] == "before":
        with pytest.raises(CoarsefineError, match=r"look like pairs.*--input-key"):
            read(tmp_path, **options)
        options |= {"input_key": "before", "target_key": "after"}
    loaded = read(tmp_path, **options)
    inputs, targets = loaded.train
    assert loaded.description.corruption.paired and inputs.shape[2:] == (16, 16)
    assert np.array_equal(inputs.repeat(3, 2).repeat(3, 3), targets)


@pytest.mark.parametrize(
    ("keys", "paired"),
    [(["x"], False), (["frames_a"], False), (["x", "labels"], False), (["noisy", "clean"], True)],
)
@pytest.mark.filterwarnings("ignore:These arrays")
def test_arrays_are_clean_or_paired(keys, paired, tmp_path):
    x = waves(4, (8, 8))[:, 0].numpy()
    np.savez(
        tmp_path / "d.npz", **dict(zip(keys, [x, x + 1 if paired else np.arange(4)], strict=False))
    )
    loaded = read(tmp_path / "d.npz")
    assert loaded.description.corruption.paired == paired
    assert np.array_equal(loaded.train[1][:, 0], x + 1 if paired else x)


@pytest.mark.parametrize(
    "sides",
    [
        ("train/a/blur/{}", "train/a/sharp/{}"),
        ("set_LR/X2/{}x2", "set_HR/{}"),
        ("{}/NOISY_010", "{}/GT_010"),
        ("{}_noisy", "{}_clean"),
        ("hazy/1{}", "gt/{}"),
        ("noisy/{}", "blurred/{}", "clean/{}"),
    ],
)
def test_degraded_files_never_pass_for_clean(sides, tmp_path):
    for side, number in product(sides, range(3)):
        save(tmp_path / f"{side.format(number)}.png", picture((16, 16)))
    with pytest.raises(CoarsefineError, match="--input-key"):
        read(tmp_path)


def test_stacks_in_split_folders_with_and_without_a_channel_axis(tmp_path):
    x = waves(4, (8, 8)).numpy()
    for split, noise in ("train", 2), ("val", 1):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "noisy.npy", x + noise)
        np.save(tmp_path / split / "clean.npy", x[:, 0])
    assert np.array_equal(read(tmp_path).val, [x + 1, x])
    np.save(tmp_path / "train" / "clean.npy", x[:, 0, :7])
    with pytest.raises(CoarsefineError, match="inputs are 8×8, but the targets are 7×8"):
        read(tmp_path)
