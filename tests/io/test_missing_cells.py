"""Missing cells stay out of statistics, resampling, losses and metrics."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from helpers import dense, fit, read, save, waves
from hypothesis import given
from hypothesis import strategies as st

import coarsefine as cf
from coarsefine.grids.resample import resample
from coarsefine.inference.export import WithPreprocessing
from coarsefine.inference.trained_run import TrainedRun


def write(path, cells, tag=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [] if tag is None else [(42113, "s", 0, tag, True)]
    tifffile.imwrite(path, cells, extratags=tags, **options)


def tiles(root, value, tag, dtype="float32"):
    for label, mean in ("bare", 30), ("forest", 50):
        for number in range(10):
            cells = np.full((16, 16), mean, dtype)
            cells[:5] = value
            write(root / label / f"{number}.tif", cells, tag)
    return root


@pytest.mark.filterwarnings(
    "ignore:Too many of the samples are identical", "ignore:Several samples hold NaN"
)
@pytest.mark.parametrize(
    ("value", "tag", "dtype", "options"),
    [
        (-9999, "-9999", "float32", {}),
        (-9999, "-9999", "float64", {"size": [7]}),
        (-32768, "-32768", "int16", {}),
        (255, "255", "uint8", {}),
        (np.finfo("float32").min, "-3.40282e+38", "float32", {}),
        (np.nan, "nan", "float32", {}),
        (np.nan, None, "float32", {"size": [7]}),
        (-1, None, "int16", {"nodata": -1}),
    ],
)
def test_the_standardisation_is_that_of_the_real_cells(tmp_path, value, tag, dtype, options):
    data = read(tiles(tmp_path, value, tag, dtype), **options).description
    assert (data.input_mean, data.input_std) == (pytest.approx([40]), pytest.approx([10]))
    assert data.missing and data.image_dtype == dtype


@given(st.integers(0, 99), st.sampled_from(["antialias", "mean"]), st.integers(1, 3))
def test_resampling_a_constant_with_holes_gives_that_constant(seed, rule, dims):
    rng = np.random.default_rng(seed)
    x = torch.full((2, 1, *rng.integers(4, 9, dims)), 7.0)
    x[torch.from_numpy(rng.random(x.shape) < 0.4)] = np.nan
    x[0], x[(1, 0, *[0] * dims)] = np.nan, 7
    y = resample(x, tuple(rng.integers(1, 4, dims).tolist()), rule)
    assert y[0].isnan().all() and not y[1].isnan().all()
    torch.testing.assert_close(y[1].nan_to_num(7), torch.full_like(y[1], 7))


def test_a_block_mean_is_that_of_the_known_cells():
    x = torch.tensor([[[1, np.nan, 3, 8, np.nan, np.nan]]])
    expected = torch.tensor([[[1, 5.5, np.nan]]])
    torch.testing.assert_close(resample(x, (3,), "mean"), expected, equal_nan=True)


@pytest.mark.parametrize("loss", ["mse", "l1"])
def test_a_field_with_gaps_trains_as_under_a_masked_loss(loss):
    x, function = waves(8, (16, 16)), {"mse": F.mse_loss, "l1": F.l1_loss}[loss]
    y = (2 * x).masked_fill(torch.rand(x.shape) < 0.3, np.nan)
    ours, theirs, known = dense(outputs=1), dense(outputs=1), ~y.isnan()
    options = {"steps": 4, "method": "progressive", "optimizer": "adamw"}
    run = fit(ours, (x, y), (x, y), loss=loss, **options)
    fit(
        theirs,
        (x, y),
        loss=lambda o, t: function(o[~t.isnan()], t[~t.isnan()]),
        metrics=[],
        **options,
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)
    errors = (ours(x) - y)[known].detach()
    assert run.metrics["mse"] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    assert run.metrics["loss"] == pytest.approx(run.metrics["mae" if loss == "l1" else "mse"], 1e-4)


@pytest.mark.parametrize("options", ["", "--patch 8"])
@pytest.mark.parametrize(("value", "flag"), [(-9999, "--nodata -9999"), (np.nan, "")])
def test_arrays_of_fields(run, tmp_path, value, flag, options):
    x = waves(12, (16, 16)).numpy()
    y = 5 + x
    x[:, :, :3], y[:, :, :, :4] = value, value
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["x"], file["y"] = x, y
    run(f"train d.h5 --steps 3 --out r {flag} {options}")
    summary = json.loads((tmp_path / "r" / "summary.json").read_text())
    assert summary["data"]["target_mean"] == pytest.approx([5], abs=0.5)
    found = json.loads(run("evaluate r d.h5 --json"))["metrics"]["mse"]
    assert found == pytest.approx(summary["metrics"]["mse"], rel=1e-4) and found < 10
    run("predict r d.h5 --out p.npy")
    np.testing.assert_allclose(cf.load("r")(x), np.load("p.npy"), atol=1e-5)
    assert np.abs(np.load("p.npy")).max() < 20
    assert "already finished" in run("train d.h5 --out r --resume")


@pytest.mark.parametrize("options", ["", "--patch 16"])
def test_cells_without_inputs_have_no_label(run, tmp_path, options):
    for number, wave in enumerate(waves(8, (32, 32))[:, 0].numpy()):
        save(tmp_path / "d" / "masks" / f"{number}.png", (wave > 0).astype(np.uint8))
        wave[:8] = -9999
        write(tmp_path / "d" / "images" / f"{number}.tif", wave, "-9999", tile=(16, 16))
    splits = json.loads(run(f"inspect d --json {options}"))["splits"].values()
    assert sum(sum(split["class_counts"]) for split in splits) == 8 * 24 * 32
    assert min(split["range"][0] for split in splits) >= -1
    run(f"train d --steps 2 --out r {options}")
    trained = json.loads((tmp_path / "r" / "summary.json").read_text())["metrics"]
    assert json.loads(run("evaluate r d --json"))["metrics"] == pytest.approx(trained, rel=1e-4)
    assert "Wrote 8" in run("predict r d/images --out p")


def test_nan_in_one_sample_is_damage_until_the_option_says_otherwise(run, tmp_path):
    x = waves(12, (16, 16)).numpy()
    x[3, 0, 2, 2] = np.nan
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(12) % 2)
    assert "add --nodata nan" in run("train d.npz --steps 2 --out r", 2)
    run("train d.npz --steps 2 --out r --nodata nan")
    run("train d.npz --config r/config.yaml --out again")


def test_an_array_may_have_the_value_that_the_files_were_tagged_with(run, tmp_path):
    tiles(tmp_path / "d", -9999, "-9999")
    run("train d --steps 2 --method plain --out r")
    predictor, file = cf.load("r"), "d/bare/0.tif"
    expected = predictor(file, probabilities=True)
    cells = torch.from_numpy(tifffile.imread(file))[None, None]
    torch.testing.assert_close(predictor(cells, probabilities=True), expected)
    exported = WithPreprocessing(TrainedRun.open(tmp_path / "r", None, "cpu"))
    torch.testing.assert_close(exported(cells).softmax(1), expected)


def test_restoration_refuses_missing_cells(run, tmp_path):
    tiles(tmp_path / "d", -9999, "-9999")
    assert "has missing cells" in run("train d/bare --task denoise --steps 2 --out r", 2)


@pytest.mark.filterwarnings("ignore:Too many of the samples are identical")
def test_tags_can_be_ignored_and_a_run_remembers_that(tmp_path):
    loaded = read(tiles(tmp_path, -5, "-5"), nodata_tags=False, val_fraction=0)
    assert loaded.train[0][:].min() == -5 and not loaded.description.missing
    assert loaded.options["nodata_tags"] is False
