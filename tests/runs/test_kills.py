"""Runs that are killed, and runs that get in each other's way."""

import os
import random
import signal
import time

import pytest
from helpers import assert_same, weights
from killing import start, train

import coarsefine as cf
from coarsefine.methods import METHODS

KILLS = int(os.environ.get("COARSEFINE_KILLS", "1"))


@pytest.mark.parametrize("method", METHODS)
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path, method):
    steps, moments = 12 * KILLS, random.Random(method)
    whole = train(tmp_path / "whole", method, steps=steps)
    for _ in range(KILLS):
        process = start(tmp_path / "run", method, steps=steps)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
    assert_same(weights(whole), weights(train(tmp_path / "run", method, steps=steps)))
    assert list(tmp_path.glob("cache/*")) == []


def test_two_runs_share_a_cache_but_never_a_folder(tmp_path):
    process = start(tmp_path / "run", "auto", steps=10**6)
    try:
        while not (tmp_path / "run/checkpoint.pt").exists():
            time.sleep(0.01)
        for how in ({}, {"resume": False, "overwrite": True}):
            with pytest.raises(cf.CoarsefineError, match="Another process is writing"):
                train(tmp_path / "run", "auto", **how)
        beside = train(tmp_path / "other", "auto")
    finally:
        process.kill()
        process.join()
    assert_same(weights(beside), weights(train(tmp_path / "alone", "auto")))
