"""Damaged files, full disks and losses that diverge."""

import errno
import os
from itertools import count
from pathlib import Path

import pytest
import torch
from faults import at_step, loss_that
from helpers import assert_same, bright_or_dark, events, fit, flat, weights
from killing import train

import coarsefine as cf

DATA = bright_or_dark()


class Stop(Exception):
    pass


def stop():
    raise Stop


@pytest.fixture
def unfinished(tmp_path):
    with pytest.raises(Stop):
        train(tmp_path / "run", "plain", augment=at_step(12, stop))
    return tmp_path / "run"


@pytest.mark.parametrize("damage", ["empty", "short", "one bit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(unfinished, tmp_path, damage):
    content = bytearray((file := unfinished / "checkpoint.pt").read_bytes())
    weight = torch.load(file)["executor"]["model"]["6.weight"].numpy().tobytes()
    content[content.index(weight)] ^= 1
    file.write_bytes({"empty": b"", "short": content[:-100], "one bit": content}[damage])
    assert_same(weights(train(unfinished, "plain")), weights(train(tmp_path / "whole", "plain")))
    assert events(unfinished, "resume")[0]["step"] > 3
    assert not (unfinished / "checkpoint.previous.pt").exists()


def test_a_full_disk_leaves_the_last_checkpoint(unfinished, tmp_path, monkeypatch):
    def fill(state, file):
        file.write(b"PK")
        if hasattr(file, "name"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(cf.CoarsefineError, match="No space left"):
        patch.setattr(torch, "save", fill)
        train(unfinished, "plain")
    assert_same(weights(train(unfinished, "plain")), weights(train(tmp_path / "whole", "plain")))


def test_a_checkpoint_cannot_run_code(unfinished, tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (unfinished / "checkpoint.previous.pt").unlink(missing_ok=True)
    state = {"format_version": 2, "identity": {"training data": Planted()}}
    torch.save(state, unfinished / "checkpoint.pt")
    with pytest.raises(cf.CoarsefineError, match="cannot be read"):
        train(unfinished, "plain")
    assert not (tmp_path / "ran").exists()


def test_nan_stops_the_run_and_keeps_a_good_checkpoint(tmp_path):
    model, options = flat(), {"steps": 20, "out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(cf.DivergedError, match=r"step 6, in stage 3 of 5 \(16×16\).*checkpoint"):
        fit(model, DATA, loss=loss_that(lambda value: value * torch.nan, 5), **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert "stage 3 of 5" in (tmp_path / "report.html").read_text()
    assert fit(flat(), DATA, resume=True, **options).steps == 20
    assert events(tmp_path, "resume")[0]["step"] == 5


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    calls, save = count(), torch.save

    def filling(state, file):
        if next(calls) == 6:
            file.write(b"half")
            raise OSError(28, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", filling)
    options = {"steps": 10, "out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(cf.CoarsefineError, match="No space left"):
        fit(flat(), DATA, **options)
    assert fit(flat(), DATA, resume=True, **options).steps == 10
    assert events(tmp_path, "resume")[0]["step"] == 4


def test_a_damaged_checkpoint_is_named(unfinished):
    (unfinished / "checkpoint.previous.pt").unlink(missing_ok=True)
    (unfinished / "checkpoint.pt").write_bytes(b"not a checkpoint")
    with pytest.raises(cf.CoarsefineError, match=r"checkpoint\.pt cannot be read"):
        train(unfinished, "plain")
    assert fit(flat(), DATA, steps=2, out=unfinished, overwrite=True).steps == 2
