"""Muon against an SVD and torch's AdamW, and under every method."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, events, fit, flat, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.methods import METHODS
from coarsefine.optim.muon import orthogonalise
from coarsefine.surgery.head import Head

DATA = bright_or_dark()
LAYERS = {
    "1d": lambda: nn.Conv1d(3, 4, 5),
    "2d": lambda: nn.Conv2d(3, 8, 3),
    "3d": lambda: nn.Conv3d(2, 4, 3),
    "tall": lambda: nn.Conv2d(2, 16, 1),
    "grouped": lambda: nn.Conv2d(8, 4, 3, groups=2),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, groups=16),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, 2, stride=2),
    "hidden linear": lambda: nn.Linear(20, 32),
    "channels last": lambda: nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
}


def by_svd(matrix):
    """The same singular vectors, and each singular value put through the quintic four times."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("kind", LAYERS)
def test_a_kernel_follows_its_orthogonalised_nesterov_momentum(kind):
    kernel = LAYERS[kind]().double().weight
    optimizer = cf.Muon([kernel], lr=0.1, momentum=0.8, weight_decay=0.3)
    expected, velocity = kernel.detach().flatten(1).clone(), 0
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        optimizer.step()
        velocity = 0.8 * velocity + kernel.grad.flatten(1)
        update = by_svd(kernel.grad.flatten(1) + 0.8 * velocity)
        expected = 0.97 * expected - 0.1 * 0.2 * math.sqrt(max(update.shape)) * update
    torch.testing.assert_close(kernel.detach().flatten(1), expected)


@given(st.integers(2, 40), st.integers(2, 40), st.integers(-30, 30), st.integers(0, 99))
def test_float32_agrees_with_the_svd_at_any_scale_and_rank(rows, columns, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    rank = 1 + seed % min(rows, columns)
    left, right = (torch.randn(n, rank, generator=generator) for n in (rows, columns))
    matrix = left @ right.T
    found = orthogonalise(10.0**exponent * matrix[None])[0]
    torch.testing.assert_close(found.double(), by_svd(matrix.double()), rtol=0, atol=1e-2)


def test_the_update_is_nearly_orthogonal_and_of_adamws_size():
    kernel = nn.Parameter(torch.zeros(32, 16, 3, 3))
    kernel.grad = torch.randn_like(kernel) * torch.logspace(0, -1, 32).view(-1, 1, 1, 1)
    cf.Muon([kernel], lr=1).step()
    values = torch.linalg.svdvals(kernel.detach().flatten(1)) / (0.2 * math.sqrt(144))
    assert 0.66 < values.min() < values.max() < 1.21
    assert 0.66 < kernel.detach().square().mean().sqrt() / 0.2 < 1.21


def test_kernels_of_one_shape_are_updated_together_as_each_would_be_alone():
    together = [nn.Parameter(torch.randn(4, 3, 3).double()) for _ in range(4)]
    alone = copy.deepcopy(together)
    for ours, theirs, scale in zip(together, alone, (1, 1e6, 0), strict=False):
        ours.grad = theirs.grad = scale * torch.randn_like(ours)
    before = together[2].detach().clone(), together[3].detach().clone()
    cf.Muon(together, weight_decay=0).step()
    for kernel in alone:
        cf.Muon([kernel], weight_decay=0).step()
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(together[2:], list(before), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), torch.float64),
        ((5,), torch.float32),
        ((4, 6), torch.float64),
        ((1, 4, 3, 3), torch.float64),
        ((4, 1, 1), torch.float64),
        ((3, 3, 4), torch.complex128),
    ],
)
def test_everything_else_gets_adamw(shape, dtype):
    ours = nn.Parameter(torch.randn(shape, dtype=dtype))
    theirs = copy.deepcopy(ours)
    muon = cf.Muon([ours], 0.1, momentum=0.7, beta2=0.9, weight_decay=0.2)
    adamw = torch.optim.AdamW([theirs], 0.1, (0.7, 0.9), weight_decay=0.2)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        muon.step()
        adamw.step()
    torch.testing.assert_close(ours, theirs)


def test_a_wide_last_layer_gets_adamw_at_a_rate_lowered_in_proportion():
    ours = nn.Parameter(torch.randn(3, 512).double())
    theirs = copy.deepcopy(ours)
    ours.grad = theirs.grad = torch.randn_like(ours)
    cf.Muon([ours], 0.1).step()
    torch.optim.AdamW([theirs], 0.1 / 4, weight_decay=0.05).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("rows", "height"), [(16, 8), (18, 6), (17, 17), (8, 8)])
def test_a_large_matrix_is_orthogonalised_in_blocks_of_rows(rows, height):
    kernel = nn.Parameter(torch.zeros(rows, 8, 3).double())
    kernel.grad = torch.randn_like(kernel)
    cf.Muon([kernel], lr=1, block_rows=8).step()
    blocks = [by_svd(block) for block in kernel.grad.flatten(1).split(height)]
    torch.testing.assert_close(kernel.detach().flatten(1), -0.2 * 24**0.5 * torch.cat(blocks))


def test_it_is_an_ordinary_optimizer_with_a_closure_a_scheduler_and_a_state_dict():
    def train(model, optimizer, steps):
        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model.eval()(DATA[0]), DATA[1])).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(steps)]

    optimizer = cf.Muon((model := flat()).parameters())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    assert optimizer.param_groups[0]["momentum"] == 0.95
    first = train(model, optimizer, 3)
    restored = cf.Muon((other := copy.deepcopy(model)).parameters())
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(other, restored, 9) == (later := train(model, optimizer, 9))
    assert later[-1] < first[0] / 2


def test_a_step_moves_the_output_as_far_after_a_prolongation_as_before():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 1, bias=False))
    head = Head(model, Batch.of_inputs(torch.ones(2, 1, 8, 8)))
    head.survey(Batch.of_inputs(torch.ones(2, 1, 4, 4)))
    optimizer, moves = cf.Muon(model.parameters(), weight_decay=0), []
    for edge, steps in ((4, 200), (8, 1)):
        head.resize((edge, edge), optimizer)
        for _ in range(steps):
            optimizer.zero_grad()
            (before := model(torch.ones(1, 1, edge, edge))).backward()
            optimizer.step()
        moves.append((model(torch.ones(1, 1, edge, edge)) - before).item())
    assert moves[1] == pytest.approx(moves[0], rel=0.01)


@pytest.mark.filterwarnings("ignore:One process runs", "ignore:The 2 stages are uneven")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_with_it_and_resumes_exactly(method, tmp_path):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    how = {"method": method, "steps": 24, "batch_size": 8, "optimizer": "muon", "evaluations": 2}
    run = fit(unbroken := flat(), DATA, **how)
    assert run.metrics["accuracy"] == 1
    with pytest.raises(KeyboardInterrupt):
        fit(flat(), DATA, out=tmp_path, checkpoint_seconds=0, callbacks=stop, **how)
    state = torch.load(tmp_path / "checkpoint.pt")["executor"]["optimizer"]["state"]
    assert state[0].keys() == {"momentum_buffer"}
    fit(resumed := flat(seed=1), DATA, out=tmp_path, resume=True)
    assert events(tmp_path, "resume")[0]["step"] > 8
    assert_same(weights(resumed), weights(unbroken))


def test_the_name_gives_the_class_with_its_own_defaults():
    fit(named := flat(), DATA, steps=5, optimizer="muon")
    fit(given := flat(), DATA, steps=5, optimizer=cf.Muon)
    assert_same(weights(named), weights(given))


@pytest.mark.parametrize("option", [{"lr": -1}, {"momentum": 1}, {"beta2": "0.9"}])
def test_bad_options_are_named(option):
    with pytest.raises(cf.CoarsefineError, match=next(iter(option))):
        cf.Muon(flat().parameters(), **option)
