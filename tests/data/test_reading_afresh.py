"""Datasets and loaders that cannot be cached are read no more often than they are used."""

from collections import Counter

import pytest
import torch
from helpers import fit, pooled
from torch.utils.data import DataLoader, Dataset

import coarsefine as cf
from coarsefine.data.afresh import ReadAfresh

VAL = torch.randn(8, 1, 32, 32), torch.arange(8) % 2


class Counted(Dataset):
    def __init__(self, count, noise=1.0, wrong=None):
        self.count, self.noise, self.wrong, self.reads = count, noise, wrong, Counter()

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads[row] += 1
        inputs = torch.full((1, 32, 32), float(row % 2))
        return inputs + torch.randn(
            ()
        ) if self.noise else inputs, 7 if row == self.wrong else row % 2


@pytest.mark.parametrize("form", [lambda x: x, lambda x: DataLoader(x, 32, shuffle=True)])
def test_stages_add_no_reads(form):
    reads = {}
    for method in "plain", "progressive":
        data = Counted(1600)
        fit(pooled(), form(data), VAL, method=method, epochs=1, evaluations=1, batch_size=32)
        reads[method] = data.reads.total()
    assert (
        reads["plain"] < 1600 + 512 + 256 + 64
    )  # The labels' check, and batch norm's calibration.
    assert reads["progressive"] <= reads["plain"] + 4 * 32 + 8


def test_a_repeatable_dataset_is_decoded_once_and_a_spread_of_it_twice():
    data = Counted(600, noise=0)
    fit(pooled(), data, VAL, method="progressive", epochs=2)
    assert Counter(data.reads.values()) == {1: 600 - 256, 2: 256}


@pytest.mark.parametrize("form", [lambda x: x, lambda x: DataLoader(x, 64)])
def test_a_wrong_label_that_the_check_missed_is_named_when_it_is_read(form):
    with pytest.raises(cf.CoarsefineError, match="train has the label 7"):
        fit(pooled(), form(Counted(2000, wrong=1001)), VAL, epochs=1, batch_size=64)


def test_auto_sees_that_loading_limits_the_speed(monkeypatch):
    monkeypatch.setattr(ReadAfresh, "loading_seconds", lambda self: 1.0)
    seen = []

    def stop(event):
        seen.append(event)
        raise KeyError

    with pytest.raises(KeyError):
        fit(pooled(), Counted(64), VAL, seconds=600, callbacks=[stop])
    assert [tuple(stage["level"]["grid"]) for stage in seen[0]["plan"]] == [(32, 32)]
    assert any("Loading limits the speed" in reason for reason in seen[0]["reasons"])
