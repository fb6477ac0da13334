import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, fit, flat, grids, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.surgery.head import Head, transfer

HALVES = cf.Progressive(factors=(4, 2))
FLATTENS = {
    "view": lambda x: x.view(x.size(0), -1),
    "reshape": lambda x: x.reshape(len(x), -1),
    "function": lambda x: torch.flatten(x, start_dim=1),
    "fixed width": lambda x: x.view(-1, 4 * 8 * 8),
    "fixed in a tuple": lambda x: torch.reshape(x, (x.shape[0], 256)),
    "channels last": lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1),
    "in two steps": lambda x: F.dropout(x.flatten(2).flatten(1), 0.0).neg(),
    "two branches": lambda x: torch.cat([x[:, :1].flatten(1), x[:, 1:].flatten(1)], 1),
}


class Written(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.fc, self.flatten = nn.Conv2d(1, 4, 1), nn.Linear(256, 2), flatten

    def forward(self, x):
        return self.fc(self.flatten(F.avg_pool2d(self.conv(x), 4)))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3))
def test_a_prolonged_weight_sees_the_cell_means(axes):
    coarse, ratios = zip(*axes, strict=True)
    fine = tuple(n * r for n, r in axes)
    features = torch.randn(2, *fine, dtype=torch.float64)
    blocks = features.reshape(2, *(n for pair in axes for n in pair))
    means = blocks.mean([2 + 2 * i for i in range(len(ratios))])
    weight = torch.randn(3, means.numel(), dtype=torch.float64)
    prolonged = transfer(weight, ((2, *coarse),), ((2, *fine),), summed=True)
    torch.testing.assert_close(prolonged @ features.flatten(), weight @ means.flatten())


@given(st.integers(1, 12), st.integers(1, 12))
def test_a_constant_map_gives_the_same_output_on_any_grid(old, new):
    weight = torch.randn(2, 3 * old, dtype=torch.float64)
    moved = transfer(weight, ((3, old),), ((3, new),), summed=True)
    torch.testing.assert_close(moved.view(2, 3, new).sum(2), weight.view(2, 3, old).sum(2))


@pytest.mark.parametrize("style", FLATTENS)
def test_a_handover_keeps_the_function(style):
    model, coarse = Written(FLATTENS[style]), torch.randn(3, 1, 16, 16)
    fine = F.interpolate(coarse, scale_factor=2)
    head = Head(model, Batch.of_inputs(fine))
    head.survey(Batch.of_inputs(coarse))
    head.resize((16, 16))
    assert model.fc.weight.shape == (2, 64)
    before = head.call(Batch.of_inputs(coarse))
    head.resize((32, 32))
    torch.testing.assert_close(model(fine), before)


@pytest.mark.parametrize("style", FLATTENS)
def test_any_way_of_flattening_trains_coarse_to_fine(style):
    model = Written(FLATTENS[style])
    weight = model.fc.weight
    run = fit(model, bright_or_dark(), steps=30, lr=0.01, method=HALVES)
    assert grids(run) == [(8, 8), (16, 16), (32, 32)]
    assert run.metrics["accuracy"] == 1
    assert model.fc.weight is weight
    assert (weight.shape, model.fc.in_features) == ((2, 256), 256)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_a_norm_over_flattened_features_is_resized_too(norm):
    body = nn.Conv1d(1, 3, 4), nn.MaxPool1d(4), nn.Flatten()
    model = nn.Sequential(*body, norm(3 * 24), nn.Linear(3 * 24, 2))
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    run = fit(model, bright_or_dark(grid=(100,)), steps=60, lr=0.01, method=HALVES)
    assert grids(run) == [(25,), (50,), (100,)]
    assert run.metrics["accuracy"] == 1
    assert {name: value.shape for name, value in model.state_dict().items()} == shapes


def test_a_frozen_head_comes_back_exactly():
    model = flat()
    before = weights(model[-1].requires_grad_(False))
    assert len(grids(fit(model, bright_or_dark(), steps=9, method=HALVES))) == 3
    assert_same(model[-1].state_dict(), before)


def test_a_graph_that_the_user_still_holds_does_no_harm():
    model, reference, data = flat(), flat(), bright_or_dark()
    held = model(data[0])
    with torch.no_grad():
        reference(data[0])
    run = fit(model, data, steps=9, method=HALVES)
    del held  # Until here its graph remembers the head's full size.
    fit(reference, data, steps=9, method=HALVES)
    assert grids(run) == [(8, 8), (16, 16), (32, 32)]
    assert_same(weights(model), weights(reference))


def test_the_head_is_whole_again_after_a_crash():
    model = flat()

    def augment(x, y):
        if len(x) > 2 and x.shape[-1] == 16:
            raise KeyboardInterrupt
        return x, y

    with pytest.raises(KeyboardInterrupt):
        fit(model, bright_or_dark(), steps=9, method=HALVES, augment=augment)
    assert model(torch.randn(2, 1, 32, 32)).shape == (2, 2)


def test_an_adam_step_moves_the_output_as_far_after_a_prolongation_as_before():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 1, bias=False))
    head, optimizer = (
        Head(model, Batch.of_inputs(torch.ones(2, 1, 8, 8))),
        torch.optim.Adam(model.parameters()),
    )
    head.survey(Batch.of_inputs(torch.ones(2, 1, 4, 4)))
    moves = []
    for edge, steps in ((4, 200), (8, 1)):
        head.resize((edge, edge), optimizer)
        for _ in range(steps):
            optimizer.zero_grad()
            (before := model(torch.ones(1, 1, edge, edge))).backward()
            optimizer.step()
        moves.append((model(torch.ones(1, 1, edge, edge)) - before).item())
    assert moves[1] == pytest.approx(moves[0], rel=0.01)
