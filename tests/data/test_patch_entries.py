"""Patches of samples that have several inputs and targets."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import fit
from torch import nn
from torch.utils.data import Subset

import coarsefine as cf

QUICK = {"steps": 3, "evaluations": 1, "method": "plain"}
KINDS = {"table": "other"}


def sample(number, dims):
    """Every map is a known function of the image, so a misplaced crop shows in each cell."""
    grid = [5 + 4 * ((number + axis) % 3) for axis in range(dims)]
    image = torch.rand(1, *grid, generator=torch.Generator().manual_seed(number)) + number
    inputs = {
        "gain": torch.tensor(float(number)),
        "image": image,
        "zone": (image % 1 > 0.5).long(),
        "table": torch.full((2, 2), float(number)),
    }
    return inputs, (2 * image, (image % 1).square())


class Model(nn.Module):
    def __init__(self, dims):
        super().__init__()
        torch.manual_seed(0)
        self.conv = getattr(nn, f"Conv{dims}d")(2, 1, 1)

    def forward(self, gain, image, zone, table):
        gain = gain.view(-1, *[1] * (image.ndim - 1))
        assert table.shape[1:] == (2, 2) and zone.dtype == torch.int64
        return self.conv(torch.cat([image, zone], 1)) + gain * table.mean((1, 2)).view_as(gain)


def weighted(output, targets):
    return ((output - targets[0]).square() * targets[1]).mean()


def as_columns(pairs):
    inputs, targets = zip(*pairs, strict=True)
    columns = {key: [one[key] for one in inputs] for key in inputs[0]}
    return columns, tuple(map(list, zip(*targets, strict=True)))


def as_dataset(pairs):
    return Subset(pairs, range(len(pairs)))


@pytest.mark.parametrize(("dims", "form"), [(1, list), (2, as_columns), (3, as_dataset)])
def test_all_entries_are_cut_alike_and_whole_samples_are_scored(dims, form):
    pairs, model, shapes = [sample(n, dims) for n in range(4)], Model(dims), set()

    def loss(output, targets, batch):
        image, gain = batch.inputs["image"], batch.inputs["gain"]
        assert torch.equal(targets[0], 2 * image)
        assert torch.equal(targets[1], (image % 1).square())
        assert torch.equal(batch.inputs["zone"], (image % 1 > 0.5).long())
        assert torch.equal(image.flatten(1).amin(1).floor(), gain)
        assert torch.equal(batch.inputs["table"][:, 1, 1], gain)
        shapes.update(image.shape[2:] if output.requires_grad else ())
        return weighted(output, targets)

    run = fit(model, form(pairs), form(pairs), loss=loss, patch=8, kinds=KINDS, **QUICK)
    assert shapes == {5, 8}  # The padding of the small samples never reaches the loss.
    losses = [
        weighted(model(**{key: x[None] for key, x in inputs.items()}), targets).item()
        for inputs, targets in pairs
    ]
    assert run.metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_further_entries_follow_a_coarse_level():
    class Sum(nn.Conv2d):
        def forward(self, x, shifted, gain):
            torch.testing.assert_close(shifted, x + 1)
            return super().forward(x)

    def loss(output, targets):
        torch.testing.assert_close(targets[1], 3 * targets[0])
        edges.add(targets[1].shape[-1])
        return F.mse_loss(output, targets[0])

    images, edges = [torch.rand(1, 20 + n, 24) for n in range(3)], set()
    inputs = images, [x + 1 for x in images], [1.0, 2.0, 3.0]
    targets = images, [3 * x for x in images]
    options = QUICK | {"method": cf.Progressive([2, 1]), "steps": 6}
    fit(Sum(1, 1, 1), (inputs, targets), loss=loss, patch=16, **options)
    assert {8, 16} <= edges


def test_entries_that_cannot_be_cut_are_refused():
    pairs = [sample(n, 2) for n in range(3)]
    with pytest.raises(cf.CoarsefineError, match=r"'table'.*not on the grid"):
        fit(Model(2), pairs, loss=weighted, patch=8, **QUICK)
    with pytest.raises(cf.CoarsefineError, match=r"'table'.*not on the grid"):
        fit(Model(2), pairs, loss=weighted, patch=(2, 2), **QUICK)
    pairs[2][0]["gain"] *= torch.nan
    with pytest.raises(cf.CoarsefineError, match=r"train\[2\].*'gain' is not finite"):
        fit(Model(2), pairs, loss=weighted, patch=8, kinds=KINDS, **QUICK)
    pairs[1][0]["zone"] = pairs[0][0]["zone"]
    with pytest.raises(cf.CoarsefineError, match=r"train\[1\].*'zone' the grid of its input"):
        fit(Model(2), pairs, loss=weighted, patch=8, kinds=KINDS, **QUICK)
