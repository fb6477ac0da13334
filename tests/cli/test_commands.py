import csv
import json

import numpy as np
import pytest
from helpers import class_folders, mask_folders, save, waves
from PIL import Image

OWN_MODEL = """
from torch import nn

def make(num_classes):
    return nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten(), nn.Linear(128, num_classes))
"""


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_classes_from_training_to_prediction(run, tmp_path):
    names = ("<script>", "=1+1")
    class_folders(tmp_path / "data", names, count=10)
    facts = json.loads(run("inspect data --json"))
    assert (facts["classes"], facts["input_shape"]) == (list(names), [3, 32, 32])
    assert facts["splits"]["val"]["class_counts"] == [2, 2]
    assert "16 samples, values 0 to 249" in run("inspect data")

    run("train data --out run --steps 20")
    assert summary(tmp_path / "run")["metrics"]["accuracy"] == 1
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
    scored = json.loads(run("evaluate run data --json"))
    assert scored["metrics"] == pytest.approx(summary(tmp_path / "run")["metrics"], abs=1e-3)
    assert scored["samples"] == 4
    assert "20 samples (all)" in run("evaluate run data --split all")

    save(tmp_path / "new/=1+1/big.png", np.full((50, 70), 200, np.uint8))
    assert "1 samples (all): accuracy 1," in run("evaluate run new")
    run("predict run new --out guess.csv")
    with (tmp_path / "guess.csv").open() as file:
        [row] = csv.DictReader(file)
    assert (row["sample"], row["class"]) == ("'=1+1/big.png", "'=1+1")
    assert "--overwrite" in run("predict run new --out guess.csv", 2)
    assert "already holds a run" in run("train data --out run --steps 20", 2)


def test_masks_from_training_to_prediction(run, tmp_path):
    mask_folders(tmp_path / "data", foreground=255)
    run("train data --out run --steps 30 --size 16 24 --batch-size 4")
    scored = json.loads(run("evaluate run data --json"))["metrics"]
    assert scored == pytest.approx(summary(tmp_path / "run")["metrics"], abs=1e-2)
    run("predict run data/images --out guess")
    assert "one of the inputs" in run("predict run data/images --out data/images --overwrite", 2)
    assert "must be one too" in run("predict run data/images --out guess.csv", 2)
    guess, truth = (np.asarray(Image.open(tmp_path / f / "3.png")) for f in ("guess", "data/masks"))
    assert (guess == truth).mean() > 0.85


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (waves(12, (70,)).numpy(), 1000 + 50 * waves(12, (70,)).numpy()[:, 0, :3]),
        (waves(12, (9, 17, 11)).numpy(), waves(12, (9, 17, 11)).numpy()[:, 0]),
        (waves(12, (15, 22)).numpy(), waves(12, (30, 44)).numpy()),
    ],
    ids=["vectors", "volumes", "finer fields"],
)
def test_arrays_from_training_to_prediction(run, tmp_path, x, y):
    np.save("x.npy", x)
    np.save("y.npy", y)
    run("train x.npy --targets y.npy --out run --steps 40 --val-fraction 0 --batch-size 4")
    run("predict run x.npy --out guess.npy")
    error = np.mean((np.load("guess.npy").reshape(y.shape) - y) ** 2)
    assert error == pytest.approx(summary(tmp_path / "run")["metrics"]["mse"], rel=1e-2)
    assert error < y.var()


def test_an_own_model_is_imported_only_when_named(run, tmp_path):
    class_folders(tmp_path / "data")
    (tmp_path / "own_network.py").write_text(OWN_MODEL)
    run("train data --out run --steps 10 --model own_network:make")
    assert len(summary(tmp_path / "run")["stages"]) > 1
    assert "--model own_network:make" in run("evaluate run data", 2)
    assert "--model own_network:make" in run("train data --out run --resume", 2)
    assert "accuracy" in run("evaluate run data --model own_network.py:make")
    assert "has no attribute" in run("train data --out b --steps 1 --model own_network:typo", 2)


def test_compare(run, tmp_path):
    class_folders(tmp_path / "data")
    config = "define: {half: {name: progressive, factors: [2]}}\ntries: [{lr: 1e-3}]\n"
    (tmp_path / "c.yaml").write_text(config + "ladder: {plain: []}")
    table = run("compare data --methods plain --config c.yaml --seconds 0.2 --seeds 1 --out c")
    assert "Speed-up of half over plain" in table
    assert (tmp_path / "c/compare.txt").read_text() in table


def test_the_demo_reports_what_it_measured(run, tmp_path, monkeypatch):
    monkeypatch.setattr("coarsefine.cli.commands.demo.TRAIN", 50)
    monkeypatch.setattr("coarsefine.cli.commands.demo.VAL", 4)
    monkeypatch.setattr("coarsefine.cli.commands.demo.EDGE", 64)
    printed = run("demo --seconds 0.3 --out demo")
    [entry] = json.loads((tmp_path / "demo/compare.json").read_text())["speedups"]
    assert f"{entry['speedup']:.1f}×" in printed


def test_no_name_in_a_table_of_predictions_is_a_formula(run, tmp_path):
    class_folders(tmp_path / "data", ("+a", "-a", "=a", "@a", "a=b"), count=2, size=(8, 8))
    run("train data --out run --steps 1 --method plain")
    run("predict run data --out guess.csv")
    with (tmp_path / "guess.csv").open() as file:
        folders = {row["sample"].partition("/")[0] for row in csv.DictReader(file)}
    assert folders == {"'+a", "'-a", "'=a", "'@a", "a=b"}
