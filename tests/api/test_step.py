"""A step of the user's own, with data of any structure."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    grids,
    pooled,
    waves,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import coarsefine as cf
from coarsefine.methods import METHODS

X, Y = bright_or_dark(16, (16, 16))
IMAGES = waves(16, (16, 16))
QUICK = {"steps": 6, "batch_size": 4, "evaluations": 1}
HALF = {"method": cf.Progressive([2]), **QUICK}
SERVING = [name for name in METHODS if name != "layer-parallel"]


def supervised(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def denoising(model, images):
    noise = torch.randn_like(images)
    return {"loss": F.mse_loss(model(images + noise), noise), "edge": images.shape[-1]}


def contrastive(model, images):
    first, second = (F.normalize(model(images + 0.1 * torch.randn_like(images))) for _ in range(2))
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(images)))


@pytest.mark.parametrize("method", [name for name in SERVING if name != "windows"])
def test_the_usual_loss_as_a_step_gives_the_same_weights(method):
    options = QUICK | {"method": method, "steps": 12, "augment": cf.Augment()}
    expected = fit(usual := flat(16), (X, Y), (X[:5], Y[:5]), **options)
    run = fit(ours := flat(16), (X, Y), (X[:5], Y[:5]), step=supervised, **options)
    assert_same(weights(ours), weights(usual))
    assert run.metrics == pytest.approx({"loss": expected.metrics["loss"]})


@pytest.mark.parametrize("method", SERVING)
def test_data_with_no_targets_trains_and_resumes_exactly(method, tmp_path):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    def make(seed=0):
        return pooled(outputs=4, seed=seed)

    options = QUICK | {"method": method, "step": contrastive, "evaluations": 2, "steps": 12}
    expected = fit(unbroken := make(), waves(16), waves(4, seed=1), **options)
    options |= {"out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(make(), waves(16), waves(4, seed=1), callbacks=stop, **options)
    run = fit(resumed := make(3), waves(16), waves(4, seed=1), resume=True, **options)
    assert 0 < events(tmp_path, "resume")[0]["step"] < 12
    assert_same(weights(resumed), weights(unbroken))
    assert run.metrics == expected.metrics and not make()[0].weight.equal(resumed[0].weight)


class Pair(NamedTuple):
    image: torch.Tensor
    label: torch.Tensor


@dataclass
class Record:
    image: torch.Tensor
    name: str


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(IMAGES)


def outline(value):
    if isinstance(value, dict | Record):
        return {
            key: outline(x) for key, x in (value if type(value) is dict else vars(value)).items()
        }
    if isinstance(value, list | tuple):
        return [outline(part) for part in value]
    return tuple(value.shape) if isinstance(value, torch.Tensor) else type(value)


NAMED = [
    {"name": f"é{n}", "image": x, "extra": {"time": n / 2, "none": None}}
    for n, x in enumerate(IMAGES)
]
COARSE = (4, 1, 8, 8)
OF_NAMED = {"name": [str] * 4, "image": COARSE, "extra": {"time": (4,), "none": type(None)}}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (IMAGES.numpy(), COARSE),
        (list(IMAGES), COARSE),
        (Streamed(), COARSE),
        (DataLoader(IMAGES, 4), COARSE),
        (TensorDataset(IMAGES), [COARSE]),
        ((Y, IMAGES), [(4,), COARSE]),
        ((IMAGES, IMAGES[:, :, ::2, ::2], Y), [COARSE, (4, 1, 4, 4), (4,)]),
        (
            {"later": IMAGES[:, None].repeat(1, 3, 1, 1, 1), "now": IMAGES},
            {"later": (4, 3, 1, 8, 8), "now": COARSE},
        ),
        (NAMED, OF_NAMED),
        (DataLoader(NAMED, 4), OF_NAMED),
        ([Pair(*sample) for sample in zip(IMAGES, Y, strict=True)], [COARSE, (4,)]),
        ([Record(image, "a") for image in IMAGES], {"image": COARSE, "name": [str] * 4}),
        (DataLoader(IMAGES, 4, collate_fn=list), [COARSE[1:]] * 4),
        (DataLoader(IMAGES, 4, collate_fn=lambda x: (torch.stack(x), 0.5)), [COARSE, float]),
        (DataLoader(IMAGES.split(4), None), COARSE),
    ],
)
def test_the_batch_has_the_structure_of_the_data_at_the_level(data, expected):
    def step(model, batch):
        seen.append(outline(batch))
        return model(IMAGES[:2]).square().mean()

    seen = []
    fit(dense(), data, step=step, **HALF)
    assert expected in seen


def test_text_stays_with_its_sample_and_a_named_tuple_stays_one():
    def step(model, batch):
        assert batch["name"] == [f"é{round(2 * float(t))}" for t in batch["extra"]["time"]]
        return model(batch["image"]).square().mean()

    assert fit(dense(), NAMED, step=step, accumulate=2, **HALF).steps == 6
    pairs = [Pair(*sample) for sample in zip(X, Y, strict=True)]
    run = fit(pooled(), pairs, step=lambda m, b: F.cross_entropy(m(b.image), b.label), **HALF)
    assert run.steps == 6


def test_what_a_step_returns_is_logged_and_val_is_scored_with_fixed_seeds(tmp_path):
    options = HALF | {"step": denoising, "evaluations": 3, "out": tmp_path}
    run = fit(model := dense(outputs=1), IMAGES, IMAGES[:6], **options)
    assert {event["logged"]["edge"] for event in events(tmp_path, "loss")} == {8, 16}
    assert run.metrics["edge"] == 16 and list(run.metrics) == ["loss", "edge"]
    assert cf.evaluate(model, IMAGES[:6], step=denoising, batch_size=4) == run.metrics
    assert [(row["step"], row["train_edge"]) for row in run.history] == [(2, 8), (4, 12), (6, 16)]
    assert fit(dense(outputs=1), IMAGES, IMAGES[:6], resume=True, **options).history == run.history
    loaded = cf.load(tmp_path, model=dense(outputs=1, seed=1), device="cpu")
    assert loaded(IMAGES).equal(model(IMAGES)) and (tmp_path / "report.html").exists()


def test_metrics_get_outputs_and_targets_or_the_model_and_the_batch():
    def accuracy(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    def size(model, batch):
        return model(batch[0]).shape[1]

    run = fit(model := pooled(), (X, Y), step=supervised, metrics=[accuracy, size], **QUICK)
    assert run.metrics["accuracy"] == accuracy(model.eval()(X), Y) and run.metrics["size"] == 2


def test_a_step_may_take_derivatives_itself():
    def step(model, images):
        [slope] = torch.autograd.grad(
            model(images.requires_grad_()).sum(), images, create_graph=True
        )
        return (slope - 1).square().mean() + 0 * model(images).mean()

    before = cf.evaluate(model := dense(outputs=1), IMAGES, step=step)["loss"]
    assert fit(model, IMAGES, step=step, **HALF).metrics["loss"] < before


class Queued(nn.Module):
    """A step with a parameter and a memory."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, model, images):
        self.calls += 1
        return (self.gain * model(images) - 0.1 * self.calls.clone()).square().mean()


def test_a_steps_own_state_counts_only_real_steps_and_is_resumed(tmp_path):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    options = HALF | {"evaluations": 2}
    fit(pooled(), IMAGES, IMAGES, step=(unbroken := Queued()), **options)
    assert unbroken.calls == 6 and unbroken.gain != 1
    options |= {"out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(pooled(), IMAGES, IMAGES, step=Queued(), callbacks=stop, **options)
    fit(pooled(), IMAGES, IMAGES, step=(resumed := Queued()), resume=True, **options)
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_auto_keeps_coarse_levels_for_vectors_and_one_grid_for_maps():
    images, options = waves(32, (64, 64)), {"steps": 60, "evaluations": 1, "batch_size": 8}
    assert len(set(grids(fit(pooled(outputs=8), images, step=contrastive, **options)))) > 2
    assert grids(fit(dense(outputs=1), images, step=denoising, **QUICK)) == [(64, 64)]


@pytest.mark.parametrize("targets", [torch.zeros(32), torch.arange(32.0)])
def test_a_loss_that_ignores_its_targets_keeps_its_levels(targets, tmp_path):
    def spread(outputs, _):
        features = F.normalize(outputs)
        return (features @ features.T).square().mean()

    data, options = (
        (waves(32, (64, 64)), targets),
        {"steps": 240, "batch_size": 4, "evaluations": 1},
    )
    run = fit(pooled(outputs=8), data, loss=spread, out=tmp_path, **options)
    assert len(set(grids(run))) > 2 and len(events(tmp_path, "decision")) <= 1


def test_a_model_that_stays_coarse_takes_full_size_samples(tmp_path):
    def rollout(model, batch):
        state, errors = batch[0], []
        for later in batch[1].unbind(1):
            errors.append(F.mse_loss(state := model(state), later))
        return sum(errors)

    data = IMAGES, torch.stack([0.9 * IMAGES, 0.8 * IMAGES], 1)
    run = fit(
        model := dense(outputs=1), data, data, step=rollout, resolution=2, out=tmp_path, **QUICK
    )
    by_hand = F.interpolate(
        model(F.interpolate(IMAGES, 8, mode="bilinear", antialias=True)), 16, mode="bilinear"
    )
    torch.testing.assert_close(run.model(IMAGES), by_hand)
    torch.testing.assert_close(cf.load(tmp_path, dense(outputs=1), "cpu")(IMAGES), by_hand)
    assert run.metrics["loss"] == pytest.approx(rollout(run.model, data).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("step fails on a batch.*ZeroDiv", {"step": lambda model, batch: 1 / 0}),
        ("under 'loss'", {"step": lambda model, batch: {"a": model(batch).mean()}}),
        ("single numbers", {"step": lambda model, batch: model(batch)}),
        ("no gradient", {"step": lambda model, batch: model(batch).mean().detach()}),
        ("loss has no effect", {"loss": "mse"}),
        ("method='windows'", {"patch": 8}),
        ("neither a step", {"method": "layer-parallel"}),
        ("draws random numbers", {"resolution": 2}),
        (
            "parts of the model",
            {"resolution": 2, "step": lambda model, x: model[2](model[0](x)).mean()},
        ),
        ("may be coordinates", {"train": (IMAGES, 16 * torch.rand(16, 17, 2))}),
        ("needs the option step", {"step": None}),
        (
            "has 7 rows for 4",
            {
                "train": DataLoader(
                    IMAGES, 4, collate_fn=lambda x: (torch.stack(x), torch.ones(2 * len(x) - 1, 6))
                )
            },
        ),
    ],
)
def test_a_mistake_is_named(message, changes):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(dense(outputs=1), **{"train": IMAGES, "step": denoising} | QUICK | changes)


def test_compare_and_an_own_loop_take_a_step():
    options = {"seconds": 0.1, "seeds": 1, "tries": [], "ladder": [2], "progress": False}
    found = cf.compare(pooled, IMAGES, IMAGES[:4], step=contrastive, device="cpu", **options)
    assert found.data["metric"] == "loss"
    optimizer = torch.optim.SGD((model := pooled()).parameters(), 0.1)
    how = {"epochs": 1, "method": cf.Progressive([2]), "step": contrastive}
    loader = cf.CoarseLoader(DataLoader(IMAGES, 4), model, optimizer, **how)
    assert [images.shape[-1] for images in loader] == [8, 8, 16, 16]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_teacher_follows_only_the_real_steps(is_inside):
    def step(model, images):
        with torch.no_grad():
            wanted = teacher(images)
        teacher.bias.data += 1
        return F.mse_loss(model["student"](images), wanted)

    teacher, model = nn.Conv2d(1, 1, 3).requires_grad_(False), nn.ModuleDict()
    model.update({"student": nn.Conv2d(1, 1, 3)} | ({"teacher": teacher} if is_inside else {}))
    start = teacher.bias.clone()
    cf.plan(model, IMAGES, step=step, **HALF)
    fit(model, IMAGES, IMAGES, step=step, **HALF | {"evaluations": 3})
    assert (teacher.bias - start).item() == pytest.approx(6, abs=1e-4)


def test_small_matrices_are_passed_on_and_weights_follow_the_level():
    def step(model, batch):
        images, poses = batch
        assert poses.shape[1:] == (2, 4, 4)
        return (cf.to_level(torch.ones(16, 1)) * model(images)).square().mean()

    run = fit(dense(), (IMAGES, torch.rand(16, 2, 4, 4)), step=step, **HALF)
    assert grids(run) == [(8, 8), (16, 16)]
