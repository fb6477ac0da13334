"""A comparison and simulated files of release 0.1.0 still open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import h5py
import pytest

STORED = Path(__file__).parents[1] / "fixtures" / "formats-1"
COMPARE = "compare data.npz --config compare.yaml"


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def copied(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def test_a_stored_comparison_keeps_its_trials_and_adds_only_new_ones(run, tmp_path, copied):
    run(f"{COMPARE} --seeds 1 --seconds 0.05 --tries [] --out fresh")
    record = read(path := tmp_path / "race" / "compare.json")
    record["setup"]["processor"] = read(tmp_path / "fresh" / "compare.json")["setup"]["processor"]
    path.write_text(json.dumps(record))

    def outcomes(trials):
        keys = "arm", "budget", "seed", "lr", "batch_size", "metrics", "seconds", "steps"
        return [[trial[key] for key in keys] for trial in trials]

    assert "Speed-up of progressive over plain" in run(f"{COMPARE} --seeds 1 --out race")
    again = read(path)
    assert again.keys() >= record.keys() and again["complete"]
    assert outcomes(again["trials"]) == outcomes(record["trials"])
    assert again["speedups"][0]["speedup"] == pytest.approx(record["speedups"][0]["speedup"])

    run(f"{COMPARE} --seeds 2 --out race")
    trials = read(path)["trials"]
    assert outcomes(trial for trial in trials if trial["seed"] != 1) == outcomes(record["trials"])
    assert {trial["arm"] for trial in trials if trial["seed"] == 1} == {"plain", "progressive"}


def test_the_simulator_gives_the_stored_traces_at_their_rate(run, tmp_path, copied):
    run("simulate neuron --samples 4 --sampling-rate 4000 --out new.h5")
    with h5py.File(tmp_path / "neuron.h5") as stored, h5py.File(tmp_path / "new.h5") as new:
        assert new["stimulus"][:] == pytest.approx(stored["stimulus"][:])
        early = slice(None), slice(240)  # Later, rounding can decide a spike near its threshold.
        assert new["train_frames"][early] == pytest.approx(stored["train_frames"][early], abs=0.05)


@pytest.mark.parametrize(
    ("file", "shape", "targets", "samples"),
    [
        ("cosmology.h5", [4, 6, 6, 6], "unitPar", {"train": 7, "val": 1}),
        ("neuron.h5", [4, 1600], "train_unitStar_par", {"train": 2, "val": 1}),
    ],
)
def test_a_stored_simulation_is_read_and_trained_on(
    run, tmp_path, copied, file, shape, targets, samples
):
    with h5py.File(tmp_path / file) as stored:
        names = list(stored[targets].attrs["names"])
    facts = json.loads(run(f"inspect {file} --json"))
    assert (facts["task"], facts["input_shape"], facts["target_names"]) == ("regress", shape, names)
    assert {split: found["samples"] for split, found in facts["splits"].items()} == samples

    (tmp_path / "tiny.yaml").write_text("model_options: {widths: [2, 4]}\ndevice: cpu\n")
    run(f"train {file} --config tiny.yaml --method plain --steps 2 --out run")
    summary = read(tmp_path / "run" / "summary.json")
    assert (summary["steps"], summary["samples"]) == (2, samples)
