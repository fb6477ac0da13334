"""The command with --workers."""

import subprocess
import sys

import h5py
import pytest
from helpers import class_folders, events
from launching import COMMAND, killed

from coarsefine.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback and /proc")


def test_a_killed_worker_ends_the_job_and_the_run_resumes_alone(tmp_path):
    data, out = class_folders(tmp_path / "data"), tmp_path / "run"
    train = ["train", str(data), "--out", str(out), "--device", "cpu"]
    said = killed([*train, "--steps", "120"], lambda: len(events(out, "stage")) > 1, out)
    assert "Rank 1 was ended by SIGKILL" in said
    assert main([*train, "--resume"]) == 0
    assert events(out, "resume")[0]["step"] > 0 and events(out, "end")[0]["steps"] == 120


def test_workers_report_a_mistake_once(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["stuff"] = [1, 2]
    train = "train", tmp_path / "data.h5", "--out", tmp_path / "run", "--steps", "1"
    done = subprocess.run(
        [*COMMAND, *train, "--workers", "2", "--device", "cpu"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("holds: stuff")) == (2, 1)
    assert "Traceback" not in done.stderr


@pytest.mark.filterwarnings("ignore:One process", "ignore:The . stages")
def test_a_killed_stage_ends_the_job_and_is_named(tmp_path):
    data, out = class_folders(tmp_path / "data", size=(16, 16)), tmp_path / "run"
    train = ["train", str(data), "--out", str(out), "--device", "cpu"]
    start = "--method", "layer-parallel", "--steps", "80", "--evaluations", "8"
    said = killed([*train, *start], lambda: len(events(out, "evaluation")) > 1, out)
    assert "Rank 1 was ended by SIGKILL" in said or "layer stage 2 of 2" in said
    assert main([*train, "--resume"]) == 0
    assert events(out, "resume")[0]["step"] >= 19 and events(out, "end")[0]["steps"] == 80
