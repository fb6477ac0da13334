import json
import re

import numpy as np
import pytest
import safetensors.torch
import yaml
from helpers import assert_same, bright_or_dark, fit, flat, weights

import coarsefine as cf

DATA = bright_or_dark()
FILES = {
    *("config.yaml", "events.jsonl", "summary.json"),
    *("model.safetensors", "checkpoint.pt", "report.html"),
}


def test_the_run_folder(tmp_path):
    model = flat()
    run = fit(model, DATA, DATA, steps=20, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == FILES | {".lock", "split.npz"}
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], summary["steps"]) == (1, 20)
    assert (summary["metrics"], summary["seconds"]) == (run.metrics, run.seconds)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["steps"] == 20
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * (1 + 5 + 6)  # Levels, worst.


def test_a_run_is_never_overwritten_unasked(tmp_path):
    first, other = flat(), flat(seed=1)
    run = fit(first, DATA, steps=4, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(cf.CoarsefineError, match="already holds a run"):
        fit(other, DATA, steps=4, out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="label"):
        fit(other, (DATA[0], DATA[1] + 1), steps=4, out=tmp_path, overwrite=True)
    assert fit(other, DATA, steps=4, out=tmp_path, resume=True).metrics == run.metrics
    assert_same(weights(other), weights(first))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert fit(other, DATA, steps=6, out=tmp_path, overwrite=True).steps == 6
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_numpy_numbers_and_paths_can_be_stored(tmp_path):
    method = cf.MRMF(np.int64(1), dense_share=np.float64(0.2), threshold=np.float64(0.1), split=4)
    tuning = cf.Tuning(cache_dir=tmp_path, threads=np.int64(1))
    how = {"method": method, "tuning": tuning, "stop_at": np.float32(2), "out": tmp_path / "run"}
    due = fit(flat(), DATA, DATA, steps=10, **how)
    assert fit(flat(), DATA, DATA, steps=10, resume=True, **how).metrics == due.metrics
