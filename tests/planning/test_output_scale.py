"""A model whose outputs change with the grid is not trained against unchanged targets."""

import pytest
import torch
from helpers import events, fit, grids, waves
from torch import nn

import coarsefine as cf

X = waves(8, (32, 32))


class Readout(nn.Module):
    def __init__(self, read, *head, norm=nn.BatchNorm2d):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), norm(4), nn.ReLU())
        self.read, self.head = read, nn.Sequential(*head)

    def forward(self, x):
        return self.head(self.read(self.body(x)))


def position(maps):
    """The soft-argmax of the first two maps along the last axis, in cells."""
    weights = maps[:, :2].flatten(2).softmax(2).view_as(maps[:, :2]).sum(2)
    return weights @ (torch.arange(maps.shape[-1]) + 0.5)


def total(maps):
    return maps.sum((2, 3))


def mean(maps):
    return maps.mean((2, 3))


IN_CELLS = {
    "position": lambda: Readout(position),
    "from the centre": lambda: Readout(lambda x: position(x) - x.shape[-1] / 2),
    "with an offset": lambda: Readout(lambda x: position(x) + mean(x)[:, 2:]),
    "count": lambda: Readout(total, nn.Linear(4, 2)),
    "count under instance norm": lambda: Readout(total, nn.Linear(4, 2), norm=nn.InstanceNorm2d),
    "count into a convolution": lambda: Readout(
        lambda x: x.sum((2, 3), keepdim=True), nn.Conv2d(4, 2, 1), nn.Flatten()
    ),
    "displacement field": lambda: Readout(lambda x: x * x.shape[-1]),
}
SCALE_FREE = {
    "mean": lambda: Readout(mean, nn.Linear(4, 2)),
    "maximum": lambda: Readout(lambda x: x.amax((2, 3)), nn.Linear(4, 2)),
    "share of the edge": lambda: Readout(lambda x: 32 * position(x) / x.shape[-1]),
    "flattened": lambda: Readout(nn.Flatten(), nn.Linear(4096, 2), norm=nn.InstanceNorm2d),
    "field": lambda: Readout(nn.Conv2d(4, 1, 3, padding=1)),
}


def train(make_model, **options):
    torch.manual_seed(0)
    model = make_model()
    targets = model(X).detach()
    targets = targets.mean((2, 3), keepdim=True) + X.roll(1, 0) if targets.ndim > 2 else targets + 1
    return fit(model, (X, targets), steps=12, evaluations=1, **options)


@pytest.mark.parametrize("name", IN_CELLS)
def test_auto_keeps_outputs_in_cells_at_full_resolution(name, tmp_path):
    assert set(grids(train(IN_CELLS[name], out=tmp_path))) == {(32, 32)}
    reasons = " ".join(events(tmp_path, "start")[0]["reasons"])
    assert "outputs change by" in reasons or name == "displacement field"  # A map has one grid.


@pytest.mark.parametrize("name", SCALE_FREE)
def test_other_models_keep_their_coarse_levels(name):
    assert min(grids(train(SCALE_FREE[name], method="progressive"))) <= (12, 12)


@pytest.mark.parametrize("method", ["progressive", cf.Progressive([2]), "mge", "mrmf", "windows"])
def test_a_method_that_chooses_its_levels_leaves_them_out(method):
    with pytest.warns(cf.CoarsefineWarning, match="sums over cells"):
        run = train(IN_CELLS["count"], method=method)
    assert {(stage["grid"], stage["window"]) for stage in run.summary["stages"]} == {
        ((32, 32), None)
    }


class Halves:
    def plan(self, probe):
        return cf.Plan([cf.Stage(cf.Level((16, 16)), 1, probe.batch_size)])


@pytest.mark.parametrize("method", [cf.MGE(2), cf.MRMF(1), cf.Windows(16), Halves()])
def test_levels_that_were_asked_for_are_refused(method):
    with pytest.raises(cf.CoarsefineError, match="shares of the edge"):
        train(IN_CELLS["position"], method=method)


def test_a_classifier_may_sum_its_cells():
    run = fit(IN_CELLS["count"](), (X, torch.arange(8) % 2), steps=12, method="progressive")
    assert min(grids(run)) <= (12, 12)


def test_a_position_beside_a_class_is_noticed():
    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs[0], targets[0]) + outputs[1].mean()

    model = Readout(lambda x: (mean(x), position(x)))
    run = fit(model, (X, (torch.arange(8) % 4, torch.rand(8, 2))), steps=12, loss=loss)
    assert set(grids(run)) == {(32, 32)}


def test_a_stored_plan_with_such_levels_still_resumes(tmp_path, monkeypatch):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    data, how = (X, torch.rand(8, 2)), {"steps": 12, "method": "progressive", "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("coarsefine.planning.traits.Traits.scale_change", lambda *_: 0.0)
        fit(Readout(position), data, checkpoint_seconds=0, callbacks=stop, **how)
    assert min(grids(fit(Readout(position), data, resume=True, **how))) <= (12, 12)
