"""Runs of release 0.1.0 keep their split and their way of reading, even where today's differ."""

import json
import shutil

import numpy as np
import pytest
from runs_of_all_data import COMMANDS, NAMES, STORED, predict, train
from stored_runs import events

from coarsefine.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning")
DATA = STORED / "data"


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_run_predicts_the_same(name):
    [expected] = np.load(STORED / "predicted" / f"{name}.npz").values()
    found = predict(name, DATA, STORED / "finished" / name)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1 if name == "denoise" else 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_unfinished_run_resumes_with_its_split_and_preprocessing(name, tmp_path):
    out = shutil.copytree(STORED / "unfinished" / name, tmp_path / name)
    assert train(name, DATA, out) == 0
    ours, theirs = (RunFolder(path).read_summary() for path in (out, STORED / "finished" / name))
    assert 0 < events(out, "resume")[0]["step"] < ours["steps"] == theirs["steps"]
    for fact in "samples", "loss", "patch":
        assert ours[fact] == theirs[fact]
    for fact in "input_shape", "input_mean", "class_names", "own_scale":
        assert ours["data"][fact] == theirs["data"][fact]
    assert ours["metrics"]["loss"] == pytest.approx(theirs["metrics"]["loss"], rel=0.05)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "copies"])
def test_a_finished_run_is_scored_on_the_samples_that_it_held_out(name, run):
    folder = STORED / "finished" / name
    found = json.loads(run(f"evaluate {folder} {DATA / COMMANDS[name][0].split()[0]} --json"))
    stored = RunFolder(folder).read_summary()
    assert (found["split"], found["samples"]) == ("val", stored["samples"]["val"])
    for name, value in stored["metrics"].items():
        assert found["metrics"][name] == (value and pytest.approx(value, rel=1e-3))


def test_a_run_that_starts_from_one_keeps_its_split(run):
    earlier = STORED / "finished" / "fields"
    run(f"train {DATA}/fields.npz --init-from {earlier} --split-seed 7 --steps 1 --out r")
    ours, theirs = (
        json.loads(run(f"evaluate {folder} {DATA}/fields.npz --json")) for folder in ("r", earlier)
    )
    assert ours["samples"] == theirs["samples"] == 2
    with np.load("r/split.npz") as record:
        assert record["val_rows"].tolist() == sorted(np.random.default_rng(0).permutation(12)[:2])
