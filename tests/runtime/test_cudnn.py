"""torch keeps cuDNN's flags even without a GPU."""

import pytest
import torch
from torch.backends import cudnn

from coarsefine.runtime.cudnn import searches_held_back, searching


@pytest.mark.parametrize("asked", [None, "of cuDNN", "of torch"])
def test_there_is_no_search_for_a_user_who_asks_for_determinism(monkeypatch, asked):
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "deterministic", asked == "of cuDNN")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: asked == "of torch")
    users = cudnn.deterministic
    with searches_held_back(asked=None), searching(is_long=True):
        assert (cudnn.benchmark, cudnn.deterministic) == (asked is None, users)
    assert (cudnn.benchmark, cudnn.deterministic) == (True, users)
