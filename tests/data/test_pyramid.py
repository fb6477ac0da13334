import numpy as np
import pytest
import torch

from coarsefine.data import pyramid
from coarsefine.data.pyramid import Pyramid
from coarsefine.data.store import Store
from coarsefine.grids.level import RULES
from coarsefine.grids.resample import resample
from coarsefine.runtime.clock import Stopwatch


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("memory_gb", [1, 0])
def test_each_sample_is_restricted_once(rule, memory_gb, monkeypatch):
    full = np.random.default_rng(0).normal(size=(10, 2, 12, 12)).astype(np.float32)
    counts = []
    monkeypatch.setattr(pyramid, "resample", lambda x, *a: counts.append(len(x)) or resample(x, *a))
    levels = Pyramid(full, Store(memory_gb), Stopwatch())
    levels.cache_levels([((5, 6), rule)])
    for rows in ([3, 1, 3], [1, 2], list(range(10)), [9, 0]):
        expected = resample(torch.from_numpy(full[rows]), (5, 6), rule)
        torch.testing.assert_close(levels.fetch(np.array(rows), (5, 6), rule), expected)
    assert sum(counts) == 10


@pytest.mark.parametrize("dtype", ["uint8", ">u2", "int16"])
def test_integers_are_rounded_only_where_that_is_harmless(dtype):
    rng, rows = np.random.default_rng(0), np.arange(4)
    wide = rng.integers(0, 256, (4, 1, 16, 16)).astype(dtype)
    assert not Pyramid(wide, Store(), Stopwatch()).fetch(rows, (8, 8), "mean").is_floating_point()
    counts = rng.poisson(0.1, wide.shape).astype(dtype)
    coarse = Pyramid(counts, Store(), Stopwatch()).fetch(rows, (4, 4), "mean")
    assert coarse.mean().item() == pytest.approx(counts.mean())
