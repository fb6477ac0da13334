import random

import numpy as np
import pytest
import torch
from counting import Counting, X, Y
from helpers import assert_same, fit, flat, grids, pooled, weights
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import coarsefine as cf
from coarsefine.data import rare_classes
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.entry import pair_entries
from coarsefine.data.opening import open_samples
from coarsefine.data.store import Store
from coarsefine.grids.level import Level


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 7))
def test_a_stream_visits_each_sample_once_an_epoch_from_any_position(count, size, skipped):
    samples = ArraySamples((np.zeros((count, 1, 2)), np.arange(count)))
    whole = samples.stream(Level((2,)), size, seed=3, seen=0)
    rows = torch.cat([next(whole).targets for _ in range(count + 8)])
    for epoch in rows[: count * size].view(size, count):
        assert sorted(epoch.tolist()) == list(range(count))
    later = samples.stream(Level((2,)), size, seed=3, seen=skipped * size)
    assert torch.equal(next(later).targets, rows[skipped * size :][:size])


@pytest.mark.parametrize(
    "data",
    [
        (X.numpy(), Y.tolist()),
        (X.numpy().astype(">f4"), Y.numpy().astype(np.uint16)),
        TensorDataset(X, Y),
        Subset(TensorDataset(X, Y), range(len(X))),
        list(zip(X, Y, strict=True)),
        Counting(),
        DataLoader(Counting(), batch_size=8, shuffle=True),
    ],
)
def test_every_form_of_the_same_data_trains_the_same(data):
    ours, reference = flat(), flat()
    fit(reference, (X, Y), steps=10, batch_size=8)
    fit(ours, data, steps=10, batch_size=None if isinstance(data, DataLoader) else 8)
    assert_same(weights(ours), weights(reference))


def test_a_repeatable_dataset_is_not_read_again_each_epoch():
    short, long = Counting(), Counting()
    fit(pooled(), short, epochs=1)
    fit(pooled(), long, epochs=20)
    assert long.reads < short.reads + 10 * len(X)


PRIVATE = np.random.default_rng(0)
NOISES = {
    "torch": lambda: torch.rand(()),
    "numpy": np.random.rand,
    "python": random.random,
    "private": PRIVATE.random,
    "seldom": lambda: PRIVATE.random() * (1 if PRIVATE.random() < 0.1 else 0),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("loader", [False, True])
def test_random_augmentation_is_not_frozen(noise, loader):
    data, seen = Counting(NOISES[noise]), set()

    def watch(x, y):
        if x.shape[-1] == 16:
            seen.update(x.sum((1, 2, 3)).tolist())
        return x, y

    train = DataLoader(data, batch_size=16, shuffle=True) if loader else data
    fit(pooled(), train, epochs=12, augment=watch, method=cf.Progressive([2]))
    assert len(seen) > len(X) + 15


def test_a_dataset_that_draws_but_has_not_yet_changed_anything_is_not_cached():
    rare = Counting(lambda: 1.0 if random.random() < 1e-9 else 0.0)
    assert not isinstance(open_samples(rare, "train", Store()), ArraySamples)


def test_a_loader_keeps_its_sampler_and_its_short_last_batch():
    sampler, labels, sizes = WeightedRandomSampler(Y.float(), 20), set(), []
    loader = DataLoader(TensorDataset(X, Y), batch_size=8, sampler=sampler)

    def watch(x, y):
        labels.update(y.tolist())
        sizes.append(len(y))
        return x, y

    assert fit(pooled(), loader, epochs=2, augment=watch).steps == 6
    assert (labels, sizes[-6:]) == ({1}, [8, 8, 4] * 2)
    with pytest.raises(cf.CoarsefineError, match="its own batches of 8"):
        fit(pooled(), loader, epochs=1, batch_size=4)


@pytest.mark.parametrize("noise", [lambda: 0.0, lambda: 0.01 * torch.rand(())])
def test_a_loader_with_workers(noise):
    loader = DataLoader(Counting(noise), 16, shuffle=True, num_workers=1, persistent_workers=True)
    run = fit(pooled(), loader, epochs=8, lr=0.03, evaluations=3)
    assert (run.steps, run.metrics["accuracy"], len(grids(run))) == (24, 1, 5)


def test_a_bad_sample_is_named():
    samples = list(zip(X, Y, strict=True))
    samples[31] = X[31, :, :20], Y[31]
    with pytest.raises(cf.CoarsefineError, match=r"train\[31\] is 1×20×32"):
        fit(pooled(), samples, steps=1)


def test_a_first_target_of_zero_does_not_make_the_rest_integers():
    samples = open_samples([(X[0], 0), (X[1], 0.5)], "train", Store())
    assert samples.peek(2).targets.tolist() == [0, 0.5]


def test_a_level_kept_on_the_device_holds_the_same_values():
    host, resident = (ArraySamples((X.numpy(), Y.numpy()), Store()) for _ in range(2))
    resident.move_to(torch.device("cpu"), 2**30)
    rows, level = np.array([5, 47, 0]), Level((12, 9))
    torch.testing.assert_close(resident.fetch(rows, level).tensors, host.fetch(rows, level).tensors)


@pytest.mark.parametrize("periodic", [(), (0,)])
@pytest.mark.parametrize("grid", [(200, 200), (100, 100)])
def test_a_third_of_the_windows_of_label_maps_lie_on_a_rare_class(grid, periodic):
    labels = np.zeros((2, 200, 200), np.uint8)
    labels[:, :2, 70:72], labels[..., 180:] = 2, 255
    samples = ArraySamples((labels[:, None].astype(np.float32), labels))
    samples.set_entries(tuple(e._replace(periodic=periodic) for e in pair_entries("label map")))
    samples.expect_labels(3, 255)
    level = Level(grid, grid, window=(8, 8))
    stream = samples.stream(level, 30, seed=0, seen=0)
    found = next(stream).targets == 2
    assert found.flatten(1).any(1)[::3].all() and found.flatten(1).any(1).sum() < 13
    assert len(found[::3].flatten(1).unique(dim=0)) > 2
    assert torch.equal(next(stream).targets, next(samples.stream(level, 30, 0, 30)).targets)


def test_windows_of_a_mask_for_each_class_lie_anywhere():
    masks = np.zeros((2, 3, 20, 20), np.uint8)
    samples = ArraySamples((masks.astype(np.float32), masks))
    samples.set_entries(pair_entries("label map"))
    batch = next(samples.stream(Level((20, 20), (20, 20), window=(8, 8)), 4, seed=0, seen=0))
    assert batch.targets.shape == (4, 3, 8, 8)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_the_search_finds_every_cell_of_each_class_but_the_commonest(labels):
    found = rare_classes.search(np.array(labels), 1, ignore_index=3).tolist()
    missing = {label for label in labels if label != 3} - {label for label, _ in found}
    assert len(missing) <= 1
    left = [[label, cell] for cell, label in enumerate(labels) if label not in (3, *missing)]
    assert found == sorted(left)
    assert all(labels.count(one) >= labels.count(label) for one in missing for label, _ in found)
