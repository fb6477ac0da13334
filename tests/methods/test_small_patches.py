"""`auto` on label maps that are cut into patches, when the budget buys few steps."""

import pytest
import torch
from coarsefine.methods.common.small_patches import FEWEST_CELLS
from helpers import dense, fit, fit_by_cells, waves
from torch import nn
from torch.utils.data import Dataset

import coarsefine as cf
from coarsefine.data.patch_size import shortened


@pytest.fixture
def stages(monkeypatch, tmp_path):
    """Return each stage's grid, window and batch size, from a run on patches of 96×96."""
    monkeypatch.setitem(FEWEST_CELLS, 2, 16 * 16**2)

    def planned(labels=lambda x: x > 0, model=None, seconds=60, **options):
        x = waves(4, (100, 100))
        data = x, labels(x[:, 0]).long()
        model = model or dense(outputs=2)
        _, plan = fit_by_cells(model, data, seconds, monkeypatch, tmp_path, patch=96, **options)
        return [(s["level"]["grid"][0], s["level"]["window"], s["batch_size"]) for s in plan]

    return planned


def test_broad_structures_get_small_patches_on_ever_finer_grids(stages):
    found = stages()
    assert [grid for grid, _, _ in found] == [32, 48, 69, 96]
    assert found[-1] == (96, [16, 16], 16)


def test_thin_structures_stay_at_full_resolution(stages):
    assert stages(lambda x: (x > 0) != (x > 0).roll(1, -1)) == [(96, [16, 16], 16)]


def test_a_model_that_normalises_over_the_patch_ends_on_whole_ones(stages):
    model = dense(outputs=2)
    model.insert(1, nn.InstanceNorm2d(8))
    *_, small, whole = stages(model=model)
    assert small[:2] == (96, [16, 16]) and whole[:2] == (96, None)


def test_a_small_batch_of_the_users_keeps_whole_patches(stages):
    assert all(window is None and size == 2 for _, window, size in stages(batch_size=2))


def test_patches_are_as_large_as_still_buys_enough_steps(stages, monkeypatch):
    monkeypatch.setattr("coarsefine.methods.common.small_patches.ENOUGH_STEPS", 30)
    # A minute is 600,000 cells, so a patch may have 600,000 / 30 / 16 = 1,250.
    assert stages()[-1] == (96, [32, 32], 16)


def test_batch_norm_ends_with_the_statistics_of_the_patches_that_it_trained_on():
    x = torch.zeros(2, 1, 200, 200)
    x[..., 90:110, 90:110] = 1
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 2, 1))
    fit(model, (x, x[:, 0].long()), patch=200, method=cf.Windows(4), batch_size=30, steps=2)
    # The square has 1% of the cells, and a third of the small patches lie on it.
    assert model[0].running_mean.item() == pytest.approx(1 / 3, abs=0.07)


def test_a_patch_is_shortened_where_it_is_longest_in_space():
    assert shortened((160, 176, 9), 2**13, (1.5, 1.5, 10)) == (32, 40, 6)
    assert shortened((53, 59), 32**2, None) == (32, 32)
    assert shortened((5, 5), 0.5, None) == (1, 1)


def test_single_cells_rule_out_coarser_grids(stages):
    def dots(x):
        labels = torch.zeros_like(x)
        labels[:, 21::31, 22::33] = 1
        return labels

    assert stages(dots) == [(96, [16, 16], 16)]


def test_a_failed_review_goes_on_to_the_small_patches_at_full_resolution(monkeypatch, tmp_path):
    monkeypatch.setitem(FEWEST_CELLS, 2, 16 * 16**2)
    monkeypatch.setattr("coarsefine.training.reviews.LEAST_STEPS", 2)
    monkeypatch.setattr("coarsefine.training.reviews.SIGNIFICANT", 1e9)
    x, model = waves(4, (100, 100)), dense(outputs=2)
    model.insert(1, nn.InstanceNorm2d(8))
    run, _ = fit_by_cells(model, (x, (x[:, 0] > 0).long()), 200, monkeypatch, tmp_path, patch=96)
    _, small, whole = run.summary["stages"]
    assert (small["grid"], small["window"], whole["window"]) == ([96, 96], [16, 16], None)
    assert small["seconds"] > 1.5 * whole["seconds"]


class Noisy(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        x = waves(1, (100, 100), row)[0]
        return x + torch.rand(()), (x[0] > 0).long()


def test_a_dataset_that_is_loaded_for_each_patch_keeps_few_large_ones(monkeypatch, tmp_path):
    monkeypatch.setitem(FEWEST_CELLS, 2, 16 * 16**2)
    _, plan = fit_by_cells(dense(outputs=2), Noisy(), 60, monkeypatch, tmp_path, patch=96)
    assert not any(stage["level"]["window"] for stage in plan)


def test_a_resumed_run_goes_on_with_its_small_patches(monkeypatch, tmp_path):
    monkeypatch.setitem(FEWEST_CELLS, 2, 16 * 16**2)
    x, folder = waves(4, (100, 100)), tmp_path / "stopped"
    data = x, (x[:, 0] > 0).long()

    def stop_in_the_second_stage(event):
        if event["event"] == "loss" and event["stage"] == 1:
            raise KeyboardInterrupt

    def windows(run):
        return [(stage["grid"], stage["window"]) for stage in run.summary["stages"]]

    whole, _ = fit_by_cells(dense(outputs=2), data, 60, monkeypatch, tmp_path / "whole", patch=96)
    with pytest.raises(KeyboardInterrupt):
        stopping = {"patch": 96, "callbacks": [stop_in_the_second_stage]}
        fit_by_cells(dense(outputs=2), data, 60, monkeypatch, folder, **stopping)
    resumed, _ = fit_by_cells(dense(outputs=2), data, 60, monkeypatch, folder, resume=True)
    assert windows(resumed) == windows(whole) and len(windows(whole)) == 4
    assert resumed.steps == pytest.approx(whole.steps, rel=0.1)
