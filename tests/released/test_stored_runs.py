"""Unfinished runs of release 0.1.0 resume to the weights that it reached, and then open."""

import json
import shutil

import numpy as np
import pytest
import yaml
from stored_runs import (
    COMMAND_DATA,
    NAMES,
    PYTHON_CALLS,
    STORED,
    assert_resumes_as_released,
    events,
    resume,
)

from coarsefine.cli.main import main

PREDICTIONS = {
    "classes": ("classes", "guesses.csv"),
    "signals.npz": ("signals.npz", "values.npy"),
    "masks": ("masks/images", "masks"),
    "photos": ("photos", "restored"),
}
"""For each data set, what to predict and where to write it."""


def count_of(predictions):
    if predictions.is_dir():
        return len(list(predictions.rglob("*.png")))
    if predictions.suffix == ".csv":
        return len(predictions.read_text().splitlines()) - 1
    return len(np.load(predictions))


@pytest.mark.parametrize("name", COMMAND_DATA)
def test_a_run_of_the_command_resumes_evaluates_and_predicts(name, tmp_path, capsys):
    out, data = assert_resumes_as_released(name, tmp_path), STORED / "data"
    summary = json.loads((out / "summary.json").read_text())

    capsys.readouterr()
    assert main(["evaluate", str(out), str(data / COMMAND_DATA[name]), "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["samples"] == summary["samples"]["val"]
    assert scored["metrics"] == pytest.approx(summary["metrics"], rel=1e-3)

    source, target = PREDICTIONS[COMMAND_DATA[name]]
    assert main(["predict", str(out), str(data / source), "--out", str(tmp_path / target)]) == 0
    assert count_of(tmp_path / target) == sum(summary["samples"].values())


def test_a_run_on_coarse_label_maps_resumes_with_labels_that_alternate(tmp_path):
    out = resume("progressive", tmp_path)
    [resumed], [end] = events(out, "resume"), events(out, "end")
    assert 0 < resumed["step"] < end["steps"]
    assert np.isfinite(json.loads((out / "summary.json").read_text())["metrics"]["loss"])


@pytest.mark.parametrize("name", PYTHON_CALLS)
def test_a_run_of_fit_resumes(name, tmp_path):
    assert_resumes_as_released(name, tmp_path)


def test_every_stored_run_is_listed_and_stands_where_it_was_meant_to():
    runs = STORED / "runs"
    assert {folder.name for folder in runs.iterdir()} == set(NAMES)
    assert not list(runs.glob("*/summary.json"))
    assert events(runs / "mrmf", "stage")[-1]["model"] == "dense"
    for coupling in ("streaming", "augmented-lagrangian"):
        assert events(runs / coupling, "stage")[-1]["coupling"] == coupling


def copied(name, folder):
    """Returns a folder of stored runs that has a copy of one, and that run's config."""
    shutil.copytree(STORED / "runs" / name, folder / "runs" / name)
    shutil.copytree(STORED / "data", folder / "data")
    return folder, folder / "runs" / name / "config.yaml"


def test_an_edited_config_does_not_change_a_resumed_run(tmp_path):
    stored, config = copied("plain", tmp_path / "stored")
    edits = {"seed": 5, "clip": 1e-6, "average": True}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | edits))
    assert_resumes_as_released("plain", tmp_path, stored)


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_options(tmp_path):
    stored, config = copied("plain", tmp_path / "stored")
    config.with_name("checkpoint.pt").unlink()
    summary = json.loads((resume("plain", tmp_path, stored) / "summary.json").read_text())
    assert summary["model"]["options"]["widths"] == [2, 3]
    assert summary["budget"] == {"unit": "epochs", "amount": 12}
