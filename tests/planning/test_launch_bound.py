"""The planner on cost models of GPUs, where a step takes a least time however small it is."""

from itertools import pairwise

import pytest
import torch
from helpers import fit, pooled

from coarsefine.executors.replica import Replica

# The shortest step in seconds, and the input cells a second. The rates are rough ones for a
# ResNet-18 in 16 bits, scaled to these small samples as if they had 256² cells.
GPUS = {"T4": (4e-3, 4e7), "V100": (3e-3, 1.2e8), "A100": (3e-3, 3e8), "H100": (3e-3, 6e8)}
SCALE = (256 / 32) ** 2
DATA = torch.zeros(4096, 1, 32, 32) + torch.rand(4096, 1, 1, 1), torch.arange(4096) % 2


def planned(monkeypatch, floor, rate, **options):
    def seconds(cells):
        return max(floor, SCALE * cells / rate)

    def stop(event):
        raise KeyError(event)

    monkeypatch.setattr(Replica, "time_gradient", lambda _, t: seconds(t[0].batch.inputs.numel()))
    with pytest.raises(KeyError) as stopped:
        fit(pooled(), DATA, callbacks=[stop], **{"seconds": 600} | options)
    start = stopped.value.args[0]
    sizes = [(stage["level"]["grid"][0], stage["batch_size"]) for stage in start["plan"]]
    return start, sizes, [size / seconds(size * edge**2) for edge, size in sizes]


@pytest.mark.parametrize("method", ["auto", "progressive"])
@pytest.mark.parametrize("gpu", GPUS)
def test_each_level_fills_half_the_device_and_is_no_slower_than_the_next(monkeypatch, gpu, method):
    floor, rate = GPUS[gpu]
    _, sizes, speeds = planned(monkeypatch, floor, rate, method=method)
    assert len(sizes) > 1 and all(a >= b for a, b in pairwise(speeds))
    for (edge, _), speed in zip(sizes, speeds, strict=True):
        assert speed > 0.5 * rate / SCALE / edge**2


def test_a_floor_that_hides_even_full_resolution(monkeypatch):
    start, sizes, speeds = planned(monkeypatch, 3e-3, 1.5e9)
    assert sizes[0][1] == 512 and sizes[-1][0] == 32 and sizes[-1][1] > 32
    assert start["plan"][0]["rate"] == 2 and speeds[0] > 2 * speeds[-1]


def test_a_batch_size_that_was_given_is_kept(monkeypatch):
    assert planned(monkeypatch, 3e-3, 1e10, batch_size=32)[1] == [(32, 32)]
