"""Random patches of samples that are large or differ in shape, from Python."""

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zarr
from faults import at_step
from helpers import assert_same, bright_or_dark, dense, fit, grids, pooled, waves, weights
from torch import nn
from torch.utils.data import DataLoader, Dataset

import coarsefine as cf
from coarsefine.data import rare_classes
from coarsefine.data.batch import Batch
from coarsefine.data.cases import Case, open_cases
from coarsefine.data.disk_cache import Key
from coarsefine.data.entry import pair_entries
from coarsefine.data.patch_size import patch_of
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import LazySample
from coarsefine.data.store import Store
from coarsefine.grids.level import Level, coarsened
from coarsefine.tasks.padding import loss_without_padding

QUICK = {"steps": 2, "evaluations": 1, "method": "plain"}


def ragged(dims=2, count=5):
    inputs = [waves(1, [11 + 3 * ((n + a) % 4) for a in range(dims)], n)[0] for n in range(count)]
    return inputs, [(x[0] > 0).long() for x in inputs]


def samples(cases, patch, kind="label map"):
    made = PatchSamples(open_cases(cases, "train", None), patch)
    made.entries = pair_entries(kind)
    return made


def cellwise(dims=2, outputs=2):
    return nn.Sequential(getattr(nn, f"Conv{dims}d")(1, outputs, 1))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_metrics_are_those_of_each_whole_sample(dims):
    model, (inputs, labels) = cellwise(dims), ragged(dims)
    run = fit(model, (inputs, labels), (inputs, labels), loss="cross-entropy", **QUICK)
    scores = torch.cat([model(x[None])[0].flatten(1) for x in inputs], 1).T.detach()
    truth = torch.cat([y.flatten() for y in labels])
    assert run.metrics["accuracy"] == pytest.approx((scores.argmax(1) == truth).numpy().mean())
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(scores, truth).item(), rel=1e-5)
    assert len(run.summary["patch"]) == dims


class Shifted(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, row):
        inputs, labels = ragged()
        return inputs[row] + 0.01 * torch.rand(()), labels[row]


@pytest.mark.parametrize("form", [lambda x: x, lambda x: DataLoader(x, batch_size=3)])
def test_a_dataset_or_its_loader_trains_as_lists_do(form):
    pairs, one, other = list(zip(*ragged(), strict=True)), dense(outputs=2), dense(outputs=2)
    fit(one, ragged(), batch_size=3, **QUICK)
    fit(other, form(torch.utils.data.Subset(pairs, range(5))), batch_size=3, **QUICK)
    assert_same(weights(one), weights(other))


def test_crops_train_as_they_are_while_val_differs_in_shape():
    x = waves(6, (12, 12))
    run = fit(dense(outputs=2), (x, (x[:, 0] > 0).long()), ragged(), **QUICK)
    assert (run.summary["patch"], run.summary["samples"]["val"]) == (None, 5)


def test_a_dataset_that_draws_at_random_is_cut_too():
    assert fit(dense(outputs=2), Shifted(), patch=8, **QUICK).summary["patch"] == [8, 8]


@pytest.mark.parametrize("level", [Level((8, 12), (8, 12)), Level((4, 6), (4, 6), "mean", (2, 4))])
def test_inputs_and_targets_are_cut_from_one_place(level):
    field = np.arange(40 * 30, dtype=np.float32).reshape(1, 40, 30)
    batch = next(samples(([field], [field + 1]), (8, 12), "field").stream(level, 6, 0, 0))
    assert batch.grid == level.shape
    torch.testing.assert_close(batch.targets, batch.inputs + 1)
    assert (batch.inputs.diff() == 12 / level.grid[1]).all()


def test_a_third_of_the_patches_find_a_single_rare_cell_in_many_places():
    labels = np.zeros((300, 300), np.uint8)
    labels[200, 70], labels[:, 280:] = 2, 255
    made = samples(([labels[None]], [labels]), (8, 8))
    made.expect_labels(3, 255)
    found = (next(made.stream(made.patch, 60, 0, 0)).targets == 2).nonzero()
    assert len(found) == 20 and len(found[:, 1:].unique(dim=0)) > 5


@pytest.mark.parametrize("own", [False, True])
def test_padding_changes_neither_the_loss_nor_the_weights(own):
    x = waves(1, (5, 7))
    for target, loss, outputs in (x, F.l1_loss, 1), ((x[:, 0] > 0).long(), F.cross_entropy, 2):
        options = {"loss": loss if own else "mse" if outputs == 1 else "dice-ce", "batch_size": 1}
        found = []
        for patch in None, (8, 9):
            torch.manual_seed(0)
            model = cellwise(outputs=outputs)
            run = fit(model, (x, target), patch=patch, **options, **QUICK)
            found.append((weights(model), run.metrics["loss"]))
        torch.testing.assert_close(*found)


def test_unlabelled_cells_are_no_padding():
    x, sizes = waves(2, (10, 10))[0], set()
    labels = (x[0] > 0).long().index_fill(0, torch.tensor([4]), 255)

    def loss(outputs, targets):
        sizes.add(tuple(targets.shape))
        return F.cross_entropy(outputs, targets, ignore_index=255)

    data = torch.utils.data.Subset([(x, labels)] * 40, range(40))
    fit(dense(outputs=2), data, patch=8, batch_size=4, loss=loss, ignore_index=255, **QUICK)
    assert (4, 8, 8) in sizes and not any(7 in size for size in sizes)


def test_a_thin_field_that_vanishes_on_a_coarse_grid_is_no_divergence():
    fields = [waves(1, (edge, 32))[0] for edge in (32, 1, 1)]
    options = {"method": cf.Progressive([4]), "steps": 8, "batch_size": 1, "evaluations": 1}
    assert fit(dense(outputs=1), (fields, fields), patch=32, **options).metrics["mse"] < 10


def test_padding_is_found_after_a_shift_and_in_coarser_outputs():
    real = torch.ones(2, 4, 8, dtype=torch.bool)
    real[1, :, 2:6] = False
    fine, seen = torch.ones(2, 1, 4, 8), []

    def loss(outputs, batch):
        seen.append([x.shape[2:] for x in (*outputs, batch.targets)])
        return outputs[0].sum()

    batch = Batch((fine, fine), pair_entries("field"))
    assert loss_without_padding(loss, [fine, fine[..., ::2, ::2]], batch, real) == pytest.approx(
        80 / 3
    )
    assert seen[1] == [(4, 4), (2, 2), (4, 4)]


@pytest.mark.parametrize("rule", ["antialias", "mean", "decimate"])
@pytest.mark.parametrize(
    ("patch", "grid", "window", "periodic"),
    [
        ((12,), (4,), None, ()),
        ((12, 12), (6, 3), (4, 2), ()),
        ((12, 12), (4, 6), None, (1,)),
        ((8, 12, 4), (2, 4, 4), None, ()),
    ],
)
def test_coarse_patches_do_not_depend_on_free_memory(rule, patch, grid, window, periodic):
    inputs = [torch.randn(2, *[edge + n for n in range(len(patch))]) for edge in (2, 11, 37)]
    inputs[2].view(-1)[20] = torch.nan
    cases = open_cases((inputs, [(x[0] > 0).long() for x in inputs]), "train", None)
    level, found, stores = Level(grid, grid, rule, window), [], (Store(1), Store(0))
    for store in stores:
        made = PatchSamples(cases, patch, allows_nan=True, store=store)
        made.entries = tuple(one._replace(periodic=periodic) for one in pair_entries("label map"))
        made.cache_levels([level])
        found.append(next(made.stream(level, 24, 0, 0)).tensors)
    torch.testing.assert_close(*found, atol=0, rtol=0, equal_nan=True)
    assert 1e9 - stores[0].free_bytes > -stores[1].free_bytes  # Only the first kept the level.


def test_only_the_region_of_a_huge_sample_is_read():
    sizes = []

    def read(parts):
        sizes.append(np.prod([part.stop - part.start for part in parts]))
        return np.zeros([part.stop - part.start for part in parts], np.float32)

    huge = LazySample(read, (1, 10**4, 10**4, 10**4), np.dtype(np.float32))
    made = samples([Case((huge, huge), "huge")], (8, 8, 8), "field")
    assert len(next(made.stream(made.patch, 4, 0, 0))) == 4
    assert set(sizes) == {512} and made.epoch_size == 10**12 // 512


def test_arrays_in_files_train_as_those_in_memory(tmp_path):
    x = waves(3, (20, 24)).numpy()
    y, found = (x[:, 0] > 0).astype(np.uint8), []
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["one"] = x, y, x[0]
    with h5py.File(tmp_path / "a.h5") as file:
        stored = zarr.array(x), zarr.array(y)
        for data in (x, y), (file["x"], file["y"]), stored, ([file["one"], *x[1:]], y):
            fit(model := dense(outputs=2), data, patch=8, **QUICK)
            found.append(weights(model))
    for other in found[1:]:
        assert_same(other, found[0])


def test_patches_combine_with_grids_and_windows_and_resume_exactly(tmp_path):
    options = {"method": cf.Windows([4, 6, None], factors=[2, 1, 1]), "steps": 9, "batch_size": 4}
    options |= {"evaluations": 1, "checkpoint_seconds": 0}
    fit(whole := dense(outputs=2), ragged(), patch=12, **options)

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stopping = {"augment": at_step(8, stop), "out": tmp_path}
        fit(dense(outputs=2), ragged(), patch=12, **stopping, **options)
    run = fit(resumed := dense(outputs=2), ragged(), out=tmp_path, resume=True, evaluations=1)
    assert grids(run) == [(6, 6), (12, 12), (12, 12)]
    assert_same(weights(resumed), weights(whole))


def test_a_model_with_several_outputs_gives_them_all_to_the_users_loss():
    class TwoMaps(nn.Conv2d):
        def forward(self, x):
            return {"out": super().forward(x), "double": 2 * super().forward(x)[:, 0]}

    def loss(outputs, targets):
        return F.mse_loss(outputs["double"], targets[:, 0])

    model, x = TwoMaps(1, 1, 1), waves(2, (13, 15))
    run = fit(model, (x, x), loss=loss, patch=6, **QUICK)
    assert run.metrics["loss"] == pytest.approx(loss(model(x), x).item(), rel=1e-4)


def test_a_restoration_cuts_its_samples_into_pieces():
    run = fit(dense(outputs=1), ragged()[0], task="denoise", patch=10, **QUICK)
    assert run.summary["data"]["input_shape"] == [1, 10, 10]
    assert run.summary["samples"]["train"] == 14


@pytest.mark.parametrize(
    ("grid", "spacing", "asked", "patch"),
    [
        ((35, 51, 35), None, None, (40, 56, 40)),
        ((216, 256, 10), (1.5, 1.5, 10), None, (160, 160, 10)),
        ((216, 256, 10), None, [96], (96, 96, 10)),
        ((20_000, 20_000), None, None, (128, 128)),
    ],
)
def test_the_size_of_a_patch(grid, spacing, asked, patch):
    cells = np.broadcast_to(np.uint8(0), (1, *grid))
    assert patch_of([Case((cells, cells), "")], asked, spacing) == patch


def test_thick_slices_are_coarsened_last():
    found = [coarsened((64, 64, 16), factor, spacing=(1, 1, 4)) for factor in (2, 4, 8)]
    assert found == [(32, 32, 16), (16, 16, 16), (8, 8, 8)]


def test_samples_that_cannot_be_cut_are_refused():
    inputs, labels = ragged()
    with pytest.raises(cf.CoarsefineError, match="for label maps and fields"):
        fit(pooled(), bright_or_dark(4), patch=8, **QUICK)
    with pytest.raises(cf.CoarsefineError, match="differ in shape"):
        fit(pooled(), (inputs, [0, 1, 0, 1, 0]), **QUICK)
    with pytest.raises(cf.CoarsefineError, match=r"train\[4\].*grid of its input"):
        fit(dense(), (inputs, [*labels[:4], labels[1]]), **QUICK)
    inputs[2][0, 3, 3] = torch.nan
    with pytest.raises(cf.CoarsefineError, match=r"train\[2\].*not finite"):
        fit(dense(), (inputs, labels), **QUICK)


@pytest.mark.parametrize("edge", [1500, 10**6])
def test_a_sample_that_is_too_large_for_memory_names_patch(monkeypatch, edge):
    monkeypatch.setattr("coarsefine.tasks.memory.usable_memory", lambda: 10**8)
    x = np.broadcast_to(np.uint8(1), (2, 1, edge, edge))
    with pytest.raises(cf.CoarsefineError, match="set patch"):
        fit(dense(), (x, x[:, 0]), **QUICK)


def test_large_label_maps_are_searched_whole_and_only_once_under_a_key(tmp_path, monkeypatch):
    for module in "patches", "rare_classes":
        monkeypatch.setattr(f"coarsefine.data.{module}.BLOCK_CELLS", 100)
    labels = np.zeros((3, 200, 200), np.uint8)
    labels[0, 199, 0], labels[1, 3, 150], labels[1, 90, 90], labels[2, 100:] = 1, 1, 2, 255
    read = []

    def lazy(array):
        return LazySample(
            lambda parts: read.append(parts) or array[parts], array.shape, array.dtype
        )

    def opened(ignore_index):
        cases = [Case((lazy(one[None].astype(np.float32)), lazy(one)), "a") for one in labels]
        made = PatchSamples(cases, (8, 8), False, Store(1, tmp_path, disk_gb=1), Key("a", "b"))
        made.entries = pair_entries("label map")
        read.clear()
        made.check_finite_inputs()
        made.expect_labels(3, ignore_index)
        made.prepare_sampling()
        return [[x.tolist() for x in made.rare_cells(*numbered)] for numbered in enumerate(cases)]

    expected = [[[[199, 0]]], [[[3, 150]], [[90, 90]]], []]
    assert opened(255) == expected and read
    assert opened(255) == expected and not read
    assert opened(2)[1] == [[[3, 150]]]


def test_a_dataset_of_arrays_in_files_has_each_label_map_searched_once(monkeypatch):
    class InFiles(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, row):
            return zarr.ones((1, 20, 20)), zarr.array(np.eye(20, dtype=np.uint8))

    searches, search = [], rare_classes.search
    monkeypatch.setattr(rare_classes, "search", lambda *a: searches.append(a) or search(*a))
    made = samples(InFiles(), (8, 8))
    next(made.stream(made.patch, 30, 0, 0))
    assert len(searches) == 2


def test_padded_multi_label_masks_train_alike_as_floats_and_as_bytes():
    inputs, found = ragged()[0], []
    for dtype in torch.float32, torch.uint8:
        masks = [torch.cat([x > 0, x > 0.5]).to(dtype) for x in inputs]
        torch.manual_seed(0)
        fit(model := cellwise(outputs=2), (inputs, masks), task="multi-label", patch=16, **QUICK)
        found.append(weights(model))
    torch.testing.assert_close(*found)
