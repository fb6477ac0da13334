"""No sample that a run has trained on is scored as held out, whatever happens to the data."""

import json
import shutil

import numpy as np
import pytest
from helpers import bright_or_dark, fit, picture, pooled, read, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coarsefine import CoarsefineWarning
from coarsefine.data import fingerprints
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import read_split

QUICK = '--steps 1 --method plain --model-options {"widths":[2]}'
X = np.random.default_rng(0).random((60, 1, 6, 6), np.float32)
Y, PATIENTS = np.arange(60) // 3 % 2, np.arange(60) // 3


def sides(run_folder, inputs=X):
    """The numbers of the samples that a run has trained on, and of those that it held out."""
    record = read_split(RunFolder(run_folder))
    found = fingerprints.of_arrays(inputs, record.hashed_values)
    return [
        set(np.flatnonzero(np.isin(found, x)).tolist()) for x in (record.trained, record.held_out)
    ]


def scored(run, line):
    found = json.loads(run(f"evaluate {line} --json"))
    return found["split"], found["samples"]


def summary(folder):
    return RunFolder(folder).read_summary()


def test_init_from_keeps_the_split_under_any_seed_and_with_more_samples(run):
    np.savez("few.npz", x=X[:40], y=Y[:40])
    np.savez("more.npz", x=X[::-1], y=Y[::-1])
    run(f"train few.npz {QUICK} --split-seed 3 --out a")
    run("train few.npz --steps 1 --init-from a --split-seed 4 --out b")
    run("train more.npz --steps 1 --init-from b --out c")
    (trained, held), later = sides("a"), sides("c")
    assert sides("b") == [trained, held] and len(trained) + len(held) == 40
    assert later[0] > trained and later[1] > held and later[0].isdisjoint(later[1])


def test_what_any_earlier_run_trained_on_stays_out_of_validation(run):
    np.savez("first.npz", x=X[:20], y=Y[:20])
    np.savez("second.npz", x=X[20:], y=Y[20:])
    np.savez("fold.npz", x_train=X[40:], y_train=Y[40:], x_val=X[:20], y_val=Y[:20])
    run(f"train first.npz {QUICK} --out a")
    run("train second.npz --steps 1 --init-from a --out b")
    run("train fold.npz --steps 1 --init-from b --out c")
    assert sides("c")[1] == sides("a")[1]
    assert summary("c")["samples"]["val"] == summary("a")["samples"]["val"]
    assert scored(run, "a fold.npz") == ("val", len(sides("a")[1]))
    assert scored(run, "a fold.npz --split val") == ("val", 20)


def test_init_from_takes_size_and_group_where_they_apply(run, tmp_path):
    for n in range(24):
        save(tmp_path / "d" / "ab"[n // 12] / f"patient{n // 3}_{n}.png", picture((9 + n, 12), n))
        save(tmp_path / "other" / "ab"[n // 12] / f"{n}.png", picture((9 + n, 12), 50 + n))
    run(f"train d {QUICK} --size 8 --group patient[0-9]+ --out a")
    for data, group in ("d", "patient[0-9]+"), ("other", None):
        run(f"train {data} --steps 1 --init-from a --out {data}-run")
        config = RunFolder(f"{data}-run").read_config()
        assert (config["size"], config["group"]) == ([8], group)


def test_evaluate_follows_added_samples_and_corrected_groups(run):
    np.savez("d.npz", x=X[:54], y=Y[:54], patient=PATIENTS[:54])
    run(f"train d.npz {QUICK} --group patient --out a")
    trained, held = sides("a")
    assert scored(run, "a d.npz") == ("val", len(held))

    patients = PATIENTS.copy()
    patients[[min(held), 59]] = PATIENTS[min(trained)]
    np.savez("d.npz", x=X, y=Y, patient=patients)
    assert scored(run, "a d.npz") == ("val", len(held) - 1 + 5)
    assert scored(run, "a d.npz --split train") == ("train", len(trained))
    assert scored(run, "a d.npz --split all") == ("all", 60)
    np.savez("d.npz", x=X[[*trained]], y=Y[[*trained]], patient=PATIENTS[[*trained]])
    assert scored(run, "a d.npz") == ("train", len(trained))
    np.savez("d.npz", x=X[:54], y=Y[:54])
    assert scored(run, "a d.npz") == ("val", len(held))


def test_files_are_known_under_other_names_and_in_other_formats(run, tmp_path):
    for n in range(20):
        save(tmp_path / "d" / "ab"[n % 2] / f"{n}.png", picture((8, 8), n))
    run(f"train d {QUICK} --out a")
    shutil.copytree("d", "moved")
    for file in [*(tmp_path / "moved").glob("*/*")]:
        with Image.open(file) as image:
            image.save(file.with_name(f"x{99 - int(file.stem)}.bmp"))
        file.unlink()
    assert scored(run, "a moved") == ("val", summary("a")["samples"]["val"])


def test_copies_in_a_given_split_are_not_scored(run):
    np.savez("d.npz", x_train=X[:40], y_train=Y[:40], x_val=X[30:], y_val=Y[30:])
    run(f"train d.npz {QUICK} --out a")
    assert sides("a") == [set(range(40)), set(range(40, 60))]
    assert "10 of the 30 samples in val" in summary("a")["warnings"][0]
    np.savez("d.npz", x_train=X, y_train=Y, x_val=X[:9].astype("d"), y_val=Y[:9])
    run(f"train d.npz {QUICK} --out b")
    assert summary("b")["metrics_on"] == "train"


def test_fit_points_out_copies_and_what_an_earlier_run_trained_on(tmp_path):
    inputs, labels = bright_or_dark(24, (8, 8))
    first, second = (inputs[:12], labels[:12]), (inputs[12:], labels[12:])
    options = {"steps": 1, "method": "plain"}
    with pytest.warns(CoarsefineWarning, match="2 of the 14 samples in val are identical"):
        fit(pooled(), first, (inputs[10:], labels[10:]), **options)
    fit(pooled(), first, second, out=tmp_path / "a", **options)
    with pytest.warns(CoarsefineWarning, match="12 of the 12 samples in val are identical"):
        fit(pooled(), second, first, init_from=tmp_path / "a", **options)


@given(st.integers(0, 999), st.integers(1, 4))
def test_a_drawn_split_cuts_no_group_or_copy_and_trains_on_every_class(tmp_path, seed, copies):
    rng = np.random.default_rng(seed)
    rows, labels = rng.integers(60, size=60) if copies > 2 else np.arange(60), Y.copy()
    labels[rng.integers(60, size=3)] = [2, 3, 4]
    labels = np.unique(labels[rows], return_inverse=True)[1]
    np.savez(tmp_path / "d.npz", x=X[rows], y=labels, patient=PATIENTS[rows])
    data = read(tmp_path / "d.npz", group="patient", split_seed=seed)
    number = {sample.tobytes(): n for n, sample in enumerate(X)}
    train, val = ({PATIENTS[number[x.tobytes()]] for x in s[0][:]} for s in (data.train, data.val))
    assert val and train.isdisjoint(val)
    assert set(data.train[1].tolist()) == set(labels.tolist())


def test_copies_stay_on_one_side_of_a_drawn_split(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.tile(X[:20], (3, 1, 1, 1)), y=np.tile(Y[:20], 3))
    data = read(tmp_path / "d.npz")
    train, val = ({sample.tobytes() for sample in split[0][:]} for split in (data.train, data.val))
    assert len(data.val[1]) == 3 * len(val) > 0 and train.isdisjoint(val)


@pytest.mark.parametrize("seed", range(6))
def test_a_class_that_one_mask_has_is_trained_on(tmp_path, seed):
    masks = (X[:6, 0] > 0.5).astype(np.uint8)
    masks[2, 0, 0] = 2
    np.savez(tmp_path / "d.npz", x=X[:6], y=masks)
    data = read(tmp_path / "d.npz", split_seed=seed, val_fraction=0.5)
    assert data.train[1][:].max() == 2 and len(data.val[1]) == 3


@pytest.mark.parametrize("below", ["", "axial"])
def test_the_slices_of_a_patients_folder_stay_together(tmp_path, below):
    for n in range(24):
        folder = tmp_path / "ab"[n // 12] / f"patient{n // 3}" / below
        save(folder / f"{n}.png", np.maximum(picture((8, 8), n) * np.eye(8, dtype="u1"), n // 3))
    with pytest.warns(CoarsefineWarning, match="8 folders.*one case"):
        data = read(tmp_path)
    train, val = (set(split[0][:].min((1, 2, 3)).tolist()) for split in (data.train, data.val))
    assert val and train.isdisjoint(val)


def test_sparse_samples_differ_even_where_only_a_part_is_hashed():
    samples = np.zeros((8, 1, 64, 64), np.uint8)
    samples[np.arange(8), 0, 0, np.arange(8)] = 1
    assert len(set(fingerprints.of_arrays(samples, 64).tolist())) == 8
