"""Several inputs and targets, mappings, iterable datasets, periodic axes, and `batch`."""

from collections import Counter

import monai
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, dense, fit, pooled, waves, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.grids.resample import resample

pytestmark = pytest.mark.filterwarnings("ignore:One process", "ignore:The . st")
FIELD = waves(12, (16, 16))
VECTOR = torch.linspace(-1, 1, 24).view(12, 2)
FLOW, MASK = FIELD * VECTOR[:, :1, None, None], (FIELD[:, 0] > 0).long()
QUICK = {"steps": 6, "batch_size": 4, "evaluations": 1}


class Surrogate(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (
            nn.Conv2d(i, o, 3, padding=1) for i, o in ((1, 4), (4, 4), (4, 1))
        )
        self.scale = nn.Linear(2, 4)

    def forward(self, parameters, field):
        return self.c(self.b(self.a(field).relu()) * self.scale(parameters)[:, :, None, None])


def masked_mse(outputs, targets):
    flow, mask, weight = targets.values() if isinstance(targets, dict) else targets
    assert set(mask.unique().tolist()) <= {0, 1} and weight.shape == (len(flow),)
    return ((outputs - flow)[:, 0].square() * mask * weight[:, None, None]).mean()


TUPLES = (VECTOR, FIELD), (FLOW, MASK, VECTOR[:, 1].abs())


@pytest.mark.parametrize(
    "method",
    [
        "auto",
        cf.Windows([8], factors=[1]),
        cf.MRMF(1, split="c"),
        "mge",
        "full-multiscale",
        cf.LayerParallel(cuts=["a"], progressive=True),
        cf.LayerParallel("penalty", cuts=["a"]),
    ],
    ids=str,
)
def test_every_method_takes_several_inputs_and_targets(method):
    model = Surrogate()
    before = masked_mse(model(*TUPLES[0]), TUPLES[1]).item()
    run = fit(model, TUPLES, loss=masked_mse, method=method, **QUICK | {"steps": 16}, lr=0.02)
    after = masked_mse(model(*TUPLES[0]), TUPLES[1]).item()
    assert run.metrics["loss"] == pytest.approx(after, rel=1e-4) and after < before


def test_tuples_dicts_datasets_and_keys_train_alike():
    names = ("parameters", "field"), ("flow", "mask", "weight")
    dicts = tuple(dict(zip(*pair, strict=True)) for pair in zip(names, TUPLES, strict=True))
    pairs = [tuple(tuple(x[n] for x in part) for part in TUPLES) for n in range(12)]
    rows = [
        {key: x[n] for key, x in (dicts[0] | dicts[1]).items()} | {"id": "a"} for n in range(12)
    ]
    options = QUICK | {"loss": masked_mse, "method": cf.Progressive([2]), "augment": cf.Augment()}
    fit(expected := Surrogate(), TUPLES, **options)
    for data, keys in (dicts, None), (pairs, None), (DataLoader(rows, 4), names), (rows, names):
        fit(model := Surrogate(), data, keys=keys, **options)
        assert_same(weights(model), weights(expected))


@pytest.mark.parametrize("method", [cf.Progressive([2]), cf.Windows([6], factors=[2])])
@pytest.mark.parametrize("periodic", [None, True])
def test_entries_on_the_grid_move_together(method, periodic):
    def loss(outputs, targets, batch):
        torch.testing.assert_close(targets[0], batch.inputs[1])
        torch.testing.assert_close(targets[1], batch.inputs[1][:, 0])
        seen.add((outputs.shape[-1], batch.spacing))
        return outputs.square().mean()

    seen, data = set(), ((VECTOR, FIELD), (FIELD, FIELD[:, 0]))
    options = {"augment": cf.Augment((0, 1), 0.25), "periodic": periodic, "method": method}
    fit(Surrogate(), data, loss=loss, **options, **QUICK)
    assert seen - {(8, (2, 2)), (6, (2, 2))} == {(16, (1, 1))} != seen


@pytest.mark.parametrize(
    ("targets", "listed"),
    [(torch.arange(12) % 2, list), (VECTOR, Tensor.tolist)],
    ids=["labels", "vectors"],
)
def test_lists_from_a_collate_function_are_stacked_where_they_can_be(targets, listed):
    def with_lists(samples):
        fields, targets = default_collate(samples)
        return {"input": list(fields)}, listed(targets)

    def loader(collate):
        return DataLoader(TensorDataset(FIELD, targets), 4, collate_fn=collate)

    fit(expected := pooled(), loader(lambda samples: default_collate(samples)), **QUICK)
    fit(model := pooled(), loader(with_lists), **QUICK)
    assert_same(weights(model), weights(expected))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = cf.CoarseLoader(loader(with_lists), model, optimizer, epochs=1)
    torch.testing.assert_close(torch.cat([given for _, given in batches]), targets)


@pytest.mark.parametrize(
    ("name", "scale", "augment"),
    [("setpoint", 9, None), ("boxes", 9, None), ("box", 1, cf.Augment())],
)
def test_a_vector_that_is_named_as_coordinates_is_passed_on_with_a_warning(name, scale, augment):
    def loss(outputs, targets):
        assert (targets[name] == vector).all()
        return F.mse_loss(outputs, targets["flow"])

    vector = scale * torch.tensor([0.1, 0.2, 0.6, 0.8])
    data = FIELD, {"flow": FLOW, name: vector.expand(12, 4)}
    options = QUICK | {"loss": loss, "method": cf.Progressive([2]), "augment": augment}
    with pytest.warns(cf.CoarsefineWarning, match=f"kinds={{'{name}'.*passed on unchanged"):
        run = fit(dense(outputs=1), data, **options)
    assert len(run.summary["stages"]) == 2


def test_an_ambiguous_entry_says_how_to_declare_it():
    class Ignoring(nn.Conv2d):
        def forward(self, x, other):
            shapes.add(other.shape[1:])
            return super().forward(x)

    options, shapes = QUICK | {"method": cf.Progressive([2])}, set()
    for other in torch.arange(12 * 256).view(12, 16, 16), torch.zeros(12, 5, 5):
        with pytest.raises(cf.CoarsefineError, match=r"kinds=\{'inputs\[1\]'"):
            fit(Ignoring(1, 1, 1), ((FIELD, other), FLOW), **options)
    shapes.clear()
    fit(Ignoring(1, 1, 1), ((FIELD, other), FLOW), kinds={"inputs[1]": "other"}, **options)
    assert shapes == {(5, 5)}
    with pytest.raises(cf.CoarsefineError, match="loss of your own"):
        fit(Surrogate(), TUPLES, **options)
    with pytest.raises(cf.CoarsefineError, match="keys="):
        fit(dense(), [{"image": FIELD[0], "label": MASK[0]}] * 3, **options)


@pytest.mark.parametrize("make_loader", [None, DataLoader, monai.data.DataLoader])
def test_monais_lists_of_crops_are_samples(make_loader):
    rows = [{"image": x, "label": y[None].float()} for x, y in zip(FIELD, MASK, strict=True)]
    crops = monai.transforms.RandSpatialCropSamplesd(["image", "label"], 8, 3)
    data = monai.data.Dataset(rows, crops)
    train = make_loader(data, batch_size=2) if make_loader else data
    run = fit(dense(outputs=2), train, rows, keys=("image", "label"), epochs=1, method="plain")
    assert (run.summary["batch_size"], run.steps) == (6, 6) and "dice" in run.metrics


class Numbered(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        worker = get_worker_info() if self.shards else None
        for n in range(worker.id, 11, worker.num_workers) if worker else range(11):
            yield torch.full((1, 4, 4), float(n)), n % 2


@pytest.mark.filterwarnings("ignore:train does not divide", "ignore:This DataLoader")
@pytest.mark.parametrize(("shards", "workers"), [(False, None), (False, 2), (True, 2)])
def test_an_iterable_dataset_gives_every_sample_once_an_epoch(shards, workers):
    def note(inputs, targets):
        seen.update(inputs[:, 0, 0, 0].tolist())
        return inputs, targets

    seen, data = Counter(), Numbered(shards)
    data = DataLoader(data, 4, num_workers=workers) if workers else data
    options = {"callbacks": [lambda event: event["event"] == "stage" and seen.clear()]}
    fit(
        pooled(),
        data,
        epochs=1,
        batch_size=4,
        method="plain",
        augment=note,
        evaluations=1,
        **options,
    )
    assert seen == Counter(range(11))


@given(st.integers(2, 24), st.integers(1, 30))
def test_a_periodic_axis_is_resampled_as_the_middle_of_three_copies(old, new):
    x = torch.randn(2, 1, old, 7, dtype=torch.float64)
    expected = resample(x.repeat(1, 1, 3, 1), (3 * new, 3))[:, :, new : 2 * new]
    torch.testing.assert_close(resample(x, (new, 3), periodic=[0]), expected)


def test_windows_and_shifts_wrap_around_a_periodic_axis():
    x = torch.arange(8.0).expand(40, 1, 8)
    entries = tuple(Entry(role, "field", periodic=(0,)) for role in ("input", "target"))
    level = cf.Level((8,), (8,), window=(5,))
    windows = Batch((x, x), entries).at(level, torch.rand(40, 1).numpy()).inputs
    assert (windows.diff() % 8 == 1).all() and len(windows[:, 0, 0].unique()) == 8

    def loss(outputs, targets):
        assert (targets.diff() % 8 == 1).all()
        starts.update(targets[:, 0, 0].tolist())
        return F.mse_loss(outputs, targets)

    starts, options = set(), {"augment": cf.Augment((), 0.25), "method": "plain", "steps": 1}
    fit(dense(1, 1), (x, x), loss=loss, periodic=[-1], **options)
    assert starts == {6, 7, 0, 1, 2}


@pytest.mark.parametrize("keys", [None, ("x", ("y", "w"))])
def test_a_label_with_a_weight_and_a_vector_longer_than_the_image(keys):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.vector = torch.nn.Conv2d(1, 2, 1), torch.nn.Linear(512, 2)

        def forward(self, x, v):
            return self.image(x).mean((2, 3)) + self.vector(v)

    def loss(outputs, targets):
        labels, weights = targets
        return (
            weights * torch.nn.functional.cross_entropy(outputs, labels, reduction="none")
        ).mean()

    data = [((torch.randn(1, 16, 16), torch.randn(512)), (n % 2, 0.5)) for n in range(8)]
    if keys:
        data = [{"x": x, "y": y, "w": w} for x, (y, w) in data]
    run = fit(Model(), data, keys=keys, loss=loss, steps=4, method="progressive")
    assert run.summary["stages"][0]["grid"][0] < 16 and "accuracy" in run.metrics


def test_a_worker_init_fn_that_only_seeds_does_not_repeat_samples():
    class Numbered(IterableDataset):
        def __iter__(self):
            return ((torch.full((1, 8, 8), float(n)), n % 2) for n in range(8))

    def note(inputs, targets):
        seen[:] = inputs[:, 0, 0, 0].tolist()
        return inputs, targets

    seen, loader = [], DataLoader(Numbered(), 8, num_workers=2, worker_init_fn=torch.manual_seed)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    with pytest.warns(cf.CoarsefineWarning, match="one worker reads them all"):
        fit(model, loader, steps=1, method="plain", augment=note)
    assert sorted(seen) == list(range(8))
