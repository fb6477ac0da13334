"""Runs whose files have wrappers' prefixes and pickled functions still open and resume."""

import shutil
from pathlib import Path

import pytest
import torch
from described import DATA, Described, wrapped
from helpers import events, fit

import coarsefine as cf

STORED = Path(__file__).parents[1] / "fixtures" / "wrapped-1"


@pytest.mark.parametrize("wrap", [wrapped, lambda model: model])
def test_they_go_into_the_plain_and_the_wrapped_model(tmp_path, wrap):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    due = torch.load(STORED / "parameters.pt")
    opened = cf.load(tmp_path / "finished", wrap(Described()), "cpu").model
    torch.testing.assert_close(list(opened.parameters()), due, rtol=0, atol=0)
    fit(resumed := wrap(Described()), DATA, DATA, out=tmp_path / "unfinished", resume=True)
    assert events(tmp_path / "unfinished", "resume")[0]["step"] > 0
    torch.testing.assert_close(resumed.eval()(DATA[0]), opened(DATA[0]), rtol=0, atol=0.05)
    assert fit(Described(), DATA, steps=1, out=tmp_path / "finished", overwrite=True).steps == 1
