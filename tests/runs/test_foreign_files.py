"""A user's own files are never replaced or removed, whatever their names."""

import io
import shutil

import pytest
import safetensors.torch
import torch
from helpers import bright_or_dark, fit, pooled

import coarsefine as cf

DATA = bright_or_dark(16, (8, 8))
torch.save({"format_version": 1, "epoch": 3}, CHECKPOINT := io.BytesIO())
MINE = {
    "config.yaml": b"format_version: 1\nproject: mine\n",
    "events.jsonl": b'{"event": "start"}\n',
    "checkpoint.pt": CHECKPOINT.getvalue(),
    "checkpoint.previous.pt": CHECKPOINT.getvalue(),
    "model.safetensors": safetensors.torch.save({"weight": torch.ones(1)}),
    "summary.json": b'{"format_version": 1}',
    "report.html": b"<!doctype html>\n<html>Mine</html>",
    ".lock": b"mine",
}


def train(out, **options):
    return fit(pooled(), DATA, steps=2, method="plain", out=out, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run")).out


@pytest.mark.parametrize("option", ["resume", "overwrite"])
@pytest.mark.parametrize("name", [*MINE, "split.npz"])
@pytest.mark.parametrize("is_text", [False, True])
def test_a_file_of_the_user_is_left(tmp_path, name, option, is_text):
    (tmp_path / name).write_bytes(b"notes" if is_text else MINE.get(name, b""))
    before = contents(tmp_path)
    with pytest.raises(cf.CoarsefineError, match=f"{name} was not written by a run"):
        train(tmp_path, **{option: True})
    assert contents(tmp_path).items() >= before.items()


@pytest.mark.parametrize("name", MINE)
def test_also_among_a_runs_files(finished, tmp_path, name):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(MINE[name])
    before = contents(tmp_path)
    with pytest.raises(cf.CoarsefineError, match=f"{name} was not written by a run"):
        train(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors", "report.html"])
def test_a_copy_of_one_of_a_runs_files_is_the_users(finished, tmp_path, name):
    shutil.copy(finished / name, tmp_path)
    with pytest.raises(cf.CoarsefineError, match="was not written by a run"):
        train(tmp_path, overwrite=True)


def test_partial_files_of_the_user_are_left(tmp_path):
    for name in MINE:
        (tmp_path / f"{name}.partial").write_bytes(b"mine")
    before = contents(tmp_path)
    train(tmp_path)
    assert contents(tmp_path).items() >= before.items()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["compare.json", "compare.txt", "compare.png"])
def test_a_comparison_leaves_files_of_the_user(run, tmp_path, name, overwrite):
    (tmp_path / name).write_bytes(b'{"format_version": 1}')
    with pytest.raises(cf.CoarsefineError, match="was not written by a comparison"):
        cf.compare(pooled, DATA, DATA, seconds=0.1, out=tmp_path, overwrite=overwrite)
    assert "was not written" in run("demo --out ." + " --overwrite" * overwrite, 2)
    assert contents(tmp_path) == {name: b'{"format_version": 1}'}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_logs_of_others_stay_visible(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("mine", 1.0, 5)
    for _ in range(2):
        train(None, tensorboard=tmp_path)
    assert [e.step for e in EventAccumulator(str(tmp_path)).Reload().Scalars("mine")] == [5]
    for folder in "run-2", "run-3":
        assert EventAccumulator(str(tmp_path / folder)).Reload().Scalars("train/loss")
