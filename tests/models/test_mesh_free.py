import math

import pytest
import torch
from helpers import assert_same, fit, waves, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import coarsefine as cf
from coarsefine.grids.level import Level
from coarsefine.grids.spacing import at_level, cell_edges


def centres(grid, extent=1.0):
    lines = [(torch.arange(n, dtype=torch.float64) + 0.5) / n * extent for n in grid]
    return torch.stack(torch.meshgrid(lines, indexing="ij"), -1)


def bump(points, mean, covariance):
    return torch.distributions.MultivariateNormal(mean, covariance).log_prob(points).exp()


def bare(dims, width, covariance, drift, value, slope, **options):
    """One filter with no mixing, and with the given physical values."""
    layer = cf.MeshFreeConv(dims, 1, 1, width=width, **options).double()
    factor = torch.linalg.cholesky(covariance) / width
    with torch.no_grad():
        layer.mix_in.weight.fill_(1), layer.mix_out.weight.fill_(1), layer.mix_out.bias.zero_()
        layer.spread.copy_(factor.tril(-1) + factor.diagonal().log().diag())
        layer.drift.copy_(drift / width), layer.value.fill_(value), layer.slope.copy_(slope / width)
    return layer


@pytest.mark.parametrize("grid", [(61,), (48, 57), (40, 41, 44)])
def test_it_solves_the_heat_equation_with_drift(grid):
    """A Gaussian keeps its form: the covariances add, and the mean moves by the drift."""
    dims, points = len(grid), centres(grid)
    eye, middle = torch.eye(dims).double(), torch.full((dims,), 0.5).double()
    first, spread = 0.04**2 * eye, 0.035**2 * (eye + 0.5)
    drift, slope = (
        torch.tensor(v[:dims]).double() for v in ([0.03, -0.02, 0.01], [0.05, 0.1, -0.04])
    )
    layer = bare(dims, 0.05, spread, drift, 0.7, slope, extent=1.0)
    later = bump(points, middle + drift, first + spread)
    gradient = -later[..., None] * (points - middle - drift) @ torch.linalg.inv(first + spread)
    found = layer(bump(points, middle, first)[None, None])[0, 0]
    torch.testing.assert_close(
        found, 0.7 * later + gradient @ slope, rtol=0, atol=1e-6 * float(later.max())
    )


@pytest.mark.parametrize("dims", [1, 2])
def test_output_and_gradient_converge_under_refinement(dims):
    layer, results = cf.MeshFreeConv(dims, 1, 2, 3, width=0.06, extent=1.0).double(), []
    for edge in (16, 32, 64, 128):
        x = (3 * centres((edge,) * dims) - 1).sin().sum(-1)[None, None]
        loss = layer(x).square().mean()
        gradients = torch.autograd.grad(loss, layer.parameters())
        results.append(torch.cat([loss.detach()[None], *(g.flatten() for g in gradients)]))
    errors = [float((result - results[-1]).norm() / results[-1].norm()) for result in results]
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and errors[2] < 1e-3


def test_the_margin_stops_wrap_around():
    x = torch.zeros(1, 1, 64).double()
    x[..., 0] = 1
    options = 1, 2.0, torch.tensor([[4.0]]).double(), torch.zeros(1), 1.0, torch.zeros(1)
    padded, periodic = bare(*options)(x)[0, 0], bare(*options, margin=0)(x)[0, 0]
    assert padded[-8:].abs().max() < 1e-6
    assert periodic[-1].item() == pytest.approx(math.exp(-1 / 8) / math.sqrt(8 * math.pi))


def test_a_coarse_grid_is_told_from_a_window():
    free, fixed = (cf.MeshFreeConv(1, 1, 1, extent=extent) for extent in (None, 64))
    fixed.load_state_dict(free.state_dict())
    x, seen = torch.randn(1, 1, 32), set()
    for level in (Level((32,)), Level((64,), window=(32,)), Level((48,), window=(32,))):
        with at_level((64,), level):
            torch.testing.assert_close(free(x), fixed(x))

    def record(_, x, y):
        if y.requires_grad:
            seen.add((y.shape[-1], tuple(cell_edges((1,), None))))

    free.register_forward_hook(record)
    method = cf.Windows([8, 16], factors=[2, 1])
    fit(free, (waves(4, (64,)),) * 2, method=method, steps=2)
    assert seen == {(8, (2.0,)), (16, (1.0,)), (32, (2.0,)), (64, (1.0,))}


def test_a_checkpointed_layer_trains_alike_on_a_coarse_grid():
    class Checkpointed(cf.MeshFreeConv):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    models = cf.MeshFreeConv(1, 1, 1), Checkpointed(1, 1, 1)
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        fit(model, (waves(4, (64,)),) * 2, method=cf.Progressive([2]), steps=4)
    assert_same(*map(weights, models))


def test_autograd_agrees_with_differences():
    layer, x = cf.MeshFreeConv(2, 1, 1, 2).double(), torch.randn(1, 1, 5, 4).double()
    names, values = zip(*layer.named_parameters(), strict=True)
    assert torch.autograd.gradcheck(
        lambda *v: torch.func.functional_call(layer, dict(zip(names, v, strict=True)), x), values
    )


def test_it_runs_under_mixed_precision():
    model, x = nn.Sequential(cf.MeshFreeConv(2, 1, 2)), waves(2)
    with torch.autocast("cpu", torch.bfloat16):
        half = model(x)
    torch.testing.assert_close(half.float(), model(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "options", [{"dims": 4}, {"width": 0}, {"extent": [1, 2, 3]}, {"margin": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(cf.CoarsefineError, match=next(iter(options))):
        cf.MeshFreeConv(**{"dims": 2, "in_channels": 1, "out_channels": 1} | options)
