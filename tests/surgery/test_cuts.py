"""Finding where a model can be cut, and balancing the pieces."""

import random
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, fit, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.models.cifar_resnets import CifarResNet, WideResNet
from coarsefine.models.unet import UNet
from coarsefine.surgery.cuts import Chain

X, Y = bright_or_dark(12, (8, 8))
BATCH = Batch.of_inputs(X)


class Net(nn.Module):
    """Three layers, called by whichever function it is given."""

    def __init__(self, forward, middle=None):
        super().__init__()
        self.a, self.c, self.calls = nn.Conv2d(1, 3, 3, padding=1), nn.Linear(192, 2), forward
        self.b = middle or nn.Conv2d(3, 3, 3, padding=1)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, mask=None):
        return self.calls(self, x if mask is None else x * mask)


class Branching(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


class Counting(nn.Conv2d):
    def forward(self, x):
        self.last = x.shape
        return super().forward(x)


class Drawing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * random.random()


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(Rounded):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Rounding(nn.Conv2d):
    def forward(self, x):
        return super().forward(Rounded.apply(x))


class Recomputing(nn.Conv2d):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Recomputing):
    reentrant = True


def straight(m, x):
    return m.c(m.b(F.relu(m.a(x), inplace=True)).flatten(1))


def early_sizes(m, x):
    n, shape = x.size(0), x.shape
    return m.c(m.b(m.a(x)).view(n, shape[2] * shape[3] * 3) * m.scale + torch.ones(1))


def residual(m, x):
    x = m.a(x)
    return {"logits": m.c((x + m.b(x).tanh()).flatten(1))}


MODELS = {
    "straight": lambda: Net(straight),
    "sizes taken early": lambda: Net(early_sizes),
    "residual": lambda: Net(residual),
    "sizes taken late": lambda: Net(lambda m, x: m.c(m.b(m.a(x).tanh()).view(x.size(0), -1))),
    **{k.__name__: lambda k=k: Net(straight, k(3, 3, 1)) for k in (Branching, Counting, Drawing)},
    "resnet": lambda: CifarResNet(2, 1, [2], 8, 4),
    "wide": lambda: WideResNet(2, 1, [2], 10, 2, 2),
    "mesh-free": lambda: Net(straight, cf.MeshFreeConv(2, 3, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_pieces_do_what_the_model_does_and_it_is_left_as_it_was(name):
    model = MODELS[name]()
    before, attributes = weights(model), set(vars(model))
    chain = Chain(model, Batch.of_inputs(X))
    assert_same(weights(model), before)
    assert set(vars(model)) == attributes and len(chain.cuts) > 2
    assert chain.cuts[0].name in ("a", "stem", "stem.0")
    for cuts in [chain.cuts, *([cut] for cut in chain.cuts)]:
        random.seed(1)
        ours = reduce(lambda x, piece: piece(x), chain.pieces(cuts), X[:5])
        random.seed(1)
        torch.testing.assert_close(ours, model(X[:5]))


@pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning", "ignore:None of the inputs")
@pytest.mark.parametrize("coupling", ["streaming", "penalty"])
@pytest.mark.parametrize("kind", [Recomputing, Reentrant])
def test_checkpointed_layers_train_as_ordinary_ones_do(kind, coupling):
    trained = []
    for middle in (kind, nn.Conv2d):
        torch.manual_seed(0)
        trained.append(model := Net(straight, middle(3, 3, 1)))
        fit(model, (X, Y), method=cf.LayerParallel(coupling, cuts=["b"]), steps=9, batch_size=6)
    torch.testing.assert_close(*map(weights, trained))
    assert (
        f"{kind.__name__} cannot be traced"
        in Chain(trained[0], Batch.of_inputs(X)).why_no_more_cuts()[0]
    )


def test_an_autograd_function_keeps_its_own_gradient():
    model = Net(straight, Rounding(3, 3, 1))
    [whole] = Chain(model, Batch.of_inputs(X)).pieces([])
    ours, theirs = (torch.autograd.grad(run(X).sum(), model.a.weight)[0] for run in (whole, model))
    assert torch.equal(ours, theirs) and ours.any()


def test_a_resnet_is_cut_between_its_blocks_and_never_inside_one():
    chain = Chain(CifarResNet(2, 1, [2], 14, 4), Batch.of_inputs(X))
    names = [cut.name for cut in chain.cuts]
    assert {"stem", "groups.0.0", "groups.0", "groups.2.0"} <= set(names)
    assert not [name for name in names if "first" in name or "second" in name]
    assert chain.find("groups.0.1") == chain.find("groups.0")
    assert chain.find("groups.1").shape == (8, 4, 4)


def test_a_module_with_a_hook_stays_whole_and_its_hook_runs():
    model, seen = Net(straight, nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh())), []
    model.b.register_forward_hook(lambda module, inputs, output: seen.append(output))
    [whole] = Chain(model, Batch.of_inputs(X)).pieces([])
    assert all(isinstance(output, torch.Tensor) for output in seen)
    seen.clear()
    whole(X[:5])
    assert [len(output) for output in seen] == [5]


def tied(m, x):
    return m.c(m.b(m.b(m.a(x)).tanh()).flatten(1))


def frozen(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.c(m.b(x).flatten(1))


def long_skip(m, x):
    return m.c((m.b(m.a(x)) + x).flatten(1)) + x.mean()


@pytest.mark.parametrize(
    ("forward", "options", "cause"),
    [
        (long_skip, {}, "cannot be cut into 2 stages.* skip connection from the input to mean"),
        (residual, {"cuts": ["b"]}, "after b: it would cross the skip connection from a to add"),
        (tied, {"cuts": ["tanh"]}, "the shared weight b.weight"),
        (tied, {"cuts": ["b"]}, "does not call it exactly once"),
        (lambda m, x: straight(m, x if x.sum() else -x), {}, "Net cannot be traced .TraceError"),
        (lambda m, x: straight(m, x if isinstance(x, torch.Tensor) else -x), {}, "another output"),
        (frozen, {}, "Net cannot be traced .it uses no_grad"),
        (lambda m, x: m.c(Reversed.apply(m.b(m.a(x))).flatten(1)), {}, "another gradient"),
        (straight, {"stages": 9}, "cannot be cut into 9 stages.* can be cut after a, relu, b"),
        (straight, {"cuts": ["rellu"]}, "Did you mean 'relu'"),
        (straight, {"cuts": ["c"]}, "all of the weights would lie on one side"),
        (straight, {"cuts": ["a", "a"]}, "at one place"),
    ],
)
def test_what_stands_in_the_way_is_named_before_training(forward, options, cause, tmp_path):
    model = Net(forward)
    before = weights(model)
    with pytest.raises(cf.CoarsefineError, match=cause):
        fit(model, (X, Y), method=cf.LayerParallel(**options), steps=2, out=tmp_path / "run")
    assert_same(weights(model), before)
    assert not (tmp_path / "run").exists()


def test_a_unet_is_warned_of():
    model = UNet(2, 1, 2, [4, 8, 16], [1, 1])
    with pytest.warns(cf.CoarsefineWarning) as caught:
        fit(model, (X, (X[:, 0] > 0).long()), method=cf.LayerParallel(stages=4), steps=1)
    assert any("uneven" in str(w.message) and "skip connection" in str(w.message) for w in caught)


def test_a_layers_cost_is_its_values_and_a_sixteenth_of_its_multiplications():
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Linear(108, 2))
    costs = list(Chain(model, BATCH).counted_costs(BATCH).values())
    cells, logits = 12 * 108, 12 * 2
    assert {cells * (1 + 9 / 16), cells, logits * (1 + 108 / 16)} <= set(costs)


def test_costs_are_counted_where_a_layer_is_given_a_view_of_a_weight():
    model = Net(lambda net, x: net.c((net.a(x) + net.b(net.token.expand(1, 3, 8, 8))).flatten(1)))
    model.token = nn.Parameter(torch.ones(1, 3, 1, 1))
    assert 192 * (1 + 27 / 16) in Chain(model, BATCH).counted_costs(BATCH).values()
