"""Unfinished runs of release 0.1.0 resume to the weights that it reached, and then open."""

import json

import numpy as np
import pytest
from stored_runs import (
    COMMAND_DATA,
    NAMES,
    PYTHON_CALLS,
    STORED,
    assert_resumes_as_released,
    events,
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
