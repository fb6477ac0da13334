"""The scoreboard's runs, and its arithmetic and file with training replaced by a formula."""

import math

import numpy as np
import pytest

from benchmarks import internals, papers, work_units
from benchmarks.run_setup import Setup
from benchmarks.scoreboard import race, runs, table
from benchmarks.scoreboard.workloads import WORKLOADS, Baseline, Workload, around


@pytest.fixture
def board(tmp_path, monkeypatch):
    """AdamW needs 400 steps of 0.1 s, Muon 150 of them, and the product 5 s."""

    def train(self, job):
        trained.append(job)
        needed = {"adamw": 400, "same-optimizer": 150, "product": 5}[job.arm]
        quality = 0.8 + 0.1 * math.log((job.steps or job.seconds) / needed)
        quality -= 0.1 if job.lr in (1, 3) else 0
        if job.flags == runs.COMPILED:
            return runs.Result(quality, 1000, stage_seconds=50, other_seconds=10)
        return runs.Result(quality, round(10 * job.seconds), job.seconds)

    def figures(units):
        return table.figures(
            race.Race(runs.Runs("toy", workload, Setup(tmp_path, tmp_path), units))
        )

    monkeypatch.setattr(runs.Runs, "train", train)
    baseline, trained = Baseline(around([1, 2, 3], {8: 200})), []
    baselines = {"adamw": baseline, "same-optimizer": baseline}
    workload = Workload("Toy", "", "accuracy", 0.8, 1, 10, baselines)
    return figures, trained


def test_both_gains_are_interpolated_in_log_time(board):
    figures, _ = board
    found = figures({"steps", "seconds"})
    assert found["adamw"]["setting"]["lr"] == 2 and found["adamw"]["edges"] == []
    assert found["total_gain"]["median"] == pytest.approx((40 / 5, 40 / 5))
    assert found["method_gain"]["median"] == pytest.approx((15 / 5, 15 / 5))


def test_it_goes_on_from_its_file_and_repeats_no_run(board):
    figures, trained = board
    assert "total_gain" not in figures({"steps"})
    whole = figures({"steps", "seconds"})
    assert len(set(trained)) == len(trained)
    assert figures(set()) == whole


def test_a_long_baseline_is_compiled_if_that_is_faster(board, monkeypatch):
    figures, _ = board
    monkeypatch.setattr(race, "LONG_RUN", 10)
    found = figures({"steps", "seconds"})
    assert found["adamw"]["seconds"]["median"] == pytest.approx((30, 30))
    assert found["same-optimizer"]["seconds"]["median"] == pytest.approx((15, 15))


def test_bounds_are_printed_as_bounds_and_rounded_outwards():
    gain = {"median": (0.36, 0.65), "seeds": [(1.29, math.inf), (0.65, 0.65), (0, 0.31)]}
    assert table.with_seeds(gain) == "**between 0.3 and 0.7×** (≤0.4, 0.7, ≥1.2)"


def test_a_geometric_mean_with_a_bound_is_a_bound():
    assert table.geometric_mean([(2, 2), (8, 8)]) == (4, 4)
    assert table.geometric_mean([(2, 2), (8, math.inf)]) == (4, math.inf)


def test_an_arm_with_a_method_is_tuned_over_its_options_and_priced_by_a_whole_schedule(
    tmp_path, monkeypatch
):
    def train_model(model, *arguments):
        trained.append(real(model, *arguments))
        return trained[-1]

    trained, real = [], internals.train_model
    monkeypatch.setattr(internals, "train_model", train_model)
    x = np.random.default_rng(0).random((12, 1, 32, 32), dtype=np.float32)
    np.savez(tmp_path / "toy.npz", x=x, y=np.arange(12) % 2)
    arms = {"mrt": Baseline([], method="mrt", optimizer="adamw")}
    workload = Workload("Toy", "toy.npz", "accuracy", 0.8, 1, 10, arms, timing_steps=6)
    job = runs.Job("mrt", 0, lr=1e-3, batch_size=3, flags="shares: [2, 1]", seconds=15)
    assert (
        runs.Runs("toy", workload, Setup(tmp_path, tmp_path), {"seconds"}).result(job).steps_taken
        == 6
    )
    stages = trained[0].summary["stages"]
    assert [(stage["grid"], stage["steps"]) for stage in stages] == [((16, 16), 4), ((32, 32), 2)]


@pytest.mark.parametrize("reading", [{}, {"patch": [32]}], ids=["whole samples", "patches"])
def test_a_baseline_with_crops_trains_on_them(tmp_path, monkeypatch, reading):
    def train_model(model, *arguments):
        model.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].shape)))
        return real(model, *arguments)

    shapes, real = set(), internals.train_model
    monkeypatch.setattr(internals, "train_model", train_model)
    x = np.random.default_rng(0).random((12, 1, 48, 48), dtype=np.float32)
    np.savez(tmp_path / "toy.npz", x=x, y=(x[:, 0] > 0.5).astype(np.uint8))
    workload = Workload("Toy", "toy.npz", "mean_iou", 0.8, 1, 10, {}, options=reading)
    job = runs.Job("adamw", 0, lr=1e-3, batch_size=3, crop=16, steps=2)
    assert (
        runs.Runs("toy", workload, Setup(tmp_path, tmp_path), {"steps"}).result(job).steps_taken
        == 2
    )
    assert (3, 1, 16, 16) in shapes


def test_work_units_tune_the_rate_and_pair_each_seed_with_its_baseline(tmp_path, monkeypatch):
    def train(self, arm, seed, lr):
        is_baseline = arm == work_units.ARMS[work_units.BASELINE]
        psnr = 30 + seed % 10 - abs(math.log2(lr / (2e-3 if is_baseline else 16e-3)))
        return work_units.Result(*((300, psnr) if is_baseline else (100, psnr + 0.1 * seed)))

    def cell(data, arm):
        case = work_units.Case("denoise", "unet", Setup(data, tmp_path))
        return work_units.cell(arm, work_units.figures(case, arm))

    monkeypatch.setattr(work_units.Case, "_train", train)
    assert cell(None, "published") == "not run"
    assert cell(tmp_path, "published") == "+0.10 (+0.00 to +0.20), at 3.0×"
    assert cell(None, work_units.BASELINE) == "31.00"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["camvid", "nuclei"])
def test_masks_are_mirrored_as_in_the_stored_runs(name, tmp_path):
    assert runs.load(WORKLOADS[name], Setup.tiny_in(tmp_path)).recipe.augment.flip == (-1,)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cosmology", "neuron", "darcy"])
def test_numbers_have_the_loss_of_the_stored_runs(name, tmp_path):
    assert runs.load(papers.CLAIMS[name].workload, Setup.tiny_in(tmp_path)).recipe.loss == "mse"
