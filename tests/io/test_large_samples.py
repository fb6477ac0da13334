"""The command on samples of differing sizes and spacings, and on files that are read in parts."""

import json

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
import zarr
from helpers import read, save, waves
from PIL import Image

from coarsefine import CoarsefineError, CoarsefineWarning
from coarsefine.data.cases import open_cases
from coarsefine.data.entry import pair_entries
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import WHOLE, LazySample
from coarsefine.grids.level import Level
from coarsefine.io import formats
from coarsefine.models.unet import UNet

QUICK = '--lr 0.05 --method plain --evaluations 1 --model-options {"widths":[4]} --out r'
REGION = (..., slice(5, 21), slice(17, 40))


def image(size, seed=0):
    return (127 + 120 * waves(1, size, seed)[0, 0].numpy()).astype(np.uint8)


def stripes(size, seed):
    return np.broadcast_to(127 + 120 * np.sin(np.arange(size[1]) / 2 + seed), size).astype(np.uint8)


def volume(path, cells, spacing=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(cells, np.diag([*spacing, 1.0])), path)


def test_images_of_differing_sizes_are_scored_as_they_are_predicted(run, tmp_path):
    for n, size in enumerate([(20, 24), (40, 19), (13, 50), (24, 24)]):
        save(tmp_path / f"d/images/{n}.png", cells := stripes(size, n))
        save(tmp_path / f"d/masks/{n}.png", 255 * (cells > 127).astype(np.uint8))
    assert "sizes 13×19 to 40×50" in run("inspect d --val-fraction 0")
    run(f"train d --steps 30 {QUICK}")
    run("predict r d/images --out p")
    for case in json.loads(run("evaluate r d --split all --json"))["cases"]:
        name = case["sample"].rpartition("/")[2]
        found, due = (np.asarray(Image.open(f"{side}/{name}")) > 0 for side in ("p", "d/masks"))
        assert case["dice"]["1"] == pytest.approx(
            2 * (found & due).sum() / (found.sum() + due.sum())
        )
        assert case["dice"]["1"] > 0.8
    assert "already finished" in run("train d --out r --resume")
    for file in (tmp_path / "d/masks").iterdir():
        save(file, np.asarray(Image.open(file))[..., None] // 255 * np.uint8([9, 0, 200]))
    assert "knows them by number" in run("evaluate r d", status=2)
    assert "more than windows" in run("predict r d/images --out q --overlap 99", status=2)


def test_a_run_on_whole_samples_slides_over_a_large_one(run, monkeypatch):
    x = np.stack([image((16, 16), seed) for seed in range(8)])
    np.savez("d.npz", x=x, y=(x > 127).astype(np.uint8))
    run(f"train d.npz --steps 30 {QUICK}")
    np.save("large.npy", large := image((70, 90)))
    run("predict r large.npy --out whole.npy")
    np.save("stack.npy", x[:1])
    run("predict r stack.npy --out one.npy")
    assert np.load("one.npy").shape == (1, 16, 16)
    monkeypatch.setattr("coarsefine.inference.maps.WHOLE_CELLS", 1000)
    monkeypatch.setattr("coarsefine.inference.trained_run.TrainedRun.predict", None)
    run("predict r large.npy --out windows.npy")
    assert (np.load("windows.npy") == np.load("whole.npy")).mean() > 0.97
    assert (np.load("windows.npy") == (large > 127)).mean() > 0.8


def test_mixed_spacings_are_brought_to_the_median_and_predicted_on_their_own_grids(run, tmp_path):
    for n, edge in enumerate([2, 2, 1, 4, 2]):
        cells = image((24 // edge, 32 // edge, 4), n)
        volume(tmp_path / f"d/images/{n}.nii", cells, (edge, edge, 9))
        volume(tmp_path / f"d/labels/{n}.nii", (cells > 127).astype(np.uint8), (edge, edge, 9))
    with pytest.warns(CoarsefineWarning, match="2 of 5 files are resampled to cells of 2×2×9"):
        inputs, labels = read(tmp_path / "d", val_fraction=0).train
    assert inputs.shape == (5, 1, 12, 16, 4) and ((inputs[:, 0] > 127) == labels).mean() > 0.95
    run(f"train d --spacing 2 2 9 --patch 8 --steps 30 {QUICK}")
    run("predict r d/images --out p")
    for n in 2, 3:
        found, due = (nib.load(f"{side}/{n}.nii") for side in ("p", "d/labels"))
        assert np.array_equal(found.affine, due.affine)
        assert (found.get_fdata() == due.get_fdata()).mean() > 0.8
    assert "dice" in run("evaluate r d --split all")


def test_stacks_of_pages_resume_and_take_no_size_beside_patches(run, tmp_path):
    for side in "images", "masks":
        (tmp_path / "d" / side).mkdir(parents=True)
        for n in range(3):
            cells = image((8, 6, 6), n)
            tifffile.imwrite(f"d/{side}/{n}.tif", cells if side == "images" else cells // 128)
    (tmp_path / "d/dataset.json").write_text('["of another tool"]')
    run(f"train d --steps 1 {QUICK}")
    kept = run("cache d --list").count("labels")
    assert "already finished" in run("train d --out r --resume")
    assert run("cache d --list").count("labels") == kept == 1
    assert "Leave --size out" in run("inspect d --size 12 --patch 4", status=2)


def test_masks_that_stay_in_their_files_may_not_mix_two_foregrounds(tmp_path):
    for n, value in enumerate([1, 255, 1]):
        for side, cells in ("images", np.eye(8 + n)), ("masks", value * np.eye(8 + n, dtype="u1")):
            (tmp_path / side).mkdir(exist_ok=True)
            np.save(tmp_path / f"{side}/{n}.npy", cells)
    with pytest.raises(CoarsefineError, match="0 and 255"):
        read(tmp_path, val_fraction=0)


def test_the_unet_works_within_thick_slices_at_first():
    x = torch.zeros(1, 1, 16, 16, 5)
    x[..., 2] = torch.nan
    for levels, reached in (2, [2]), (3, [0, 1, 2, 3, 4]):
        model = UNet(3, 1, 2, [2] * levels, [1] * 3, spacing=[1.5, 1.5, 10]).eval()
        assert model(x).isnan().any(3).any(2)[0, 0].nonzero().flatten().tolist() == reached


@pytest.mark.parametrize(
    "labels", [{"background": 0, "liver": 1, "ignore": 2}, {"0": "background", "1": "liver"}]
)
def test_the_layout_of_nnunet_is_read_as_it_is(run, tmp_path, labels):
    for n in range(3):
        cells = image((8, 8, 8), n)
        for folder in "imagesTr", "imagesTs":
            volume(tmp_path / f"d/{folder}/a_{n}_0000.nii.gz", cells)
            volume(tmp_path / f"d/{folder}/a_{n}_0001.nii.gz", -cells.astype(np.int16))
        volume(tmp_path / f"d/labelsTr/a_{n}.nii.gz", (cells > 127).astype(np.uint8))
    (tmp_path / "d/dataset.json").write_text(json.dumps({"labels": labels}), "utf-8-sig")
    data = read(tmp_path / "d", val_fraction=0)
    assert np.array_equal(data.train[0][:, 0], -data.train[0][:, 1])
    assert data.description.class_names == ["background", "liver"]
    assert data.description.task.ignored == labels.get("ignore")
    run(f"train d --steps 1 {QUICK}")
    assert "Dice of each class: liver" in run("evaluate r d")
    run("predict r d/imagesTs --out p")
    assert sorted(file.name for file in (tmp_path / "p").iterdir())[0] == "a_0.nii.gz"
    (tmp_path / "d/imagesTr/a_1_0001.nii.gz").unlink()
    assert "no file for the channel _0001" in run("inspect d", status=2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((48, 64), {}),
        ((48, 64, 3), {"photometric": "rgb"}),
        ((2, 6, 48, 64), {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_a_tiled_tiff_is_read_by_region(tmp_path, shape, options):
    cells = np.random.default_rng(0).integers(255, size=shape, dtype=np.uint8)
    tifffile.imwrite(
        file := tmp_path / "a.tif", cells, tile=(16, 16), compression="zlib", **options
    )
    assert np.array_equal(formats.lazy_sample(file, None)[REGION], formats.read(file, None)[REGION])


def test_time_in_an_ome_tiff_is_not_depth(tmp_path):
    cells, file = np.zeros((6, 8, 9), np.uint8), tmp_path / "a.ome.tif"
    tifffile.imwrite(file, cells, metadata={"axes": "TYX"})
    with pytest.raises(CoarsefineError, match="time is not depth"):
        formats.header(file, None)
    assert formats.header(file, "first").channels == formats.header(file, "none").grid[0] == 6


@pytest.mark.parametrize("kind", ["h5", "zarr", "npy"])
def test_a_file_of_arrays_gives_regions_with_their_channels_first(tmp_path, kind):
    x = np.random.default_rng(0).random((3, 30, 50, 2), np.float32)
    arrays, path = {"x": x, "y": (x[..., 0] > 0.5).astype(np.uint8)}, tmp_path / f"d.{kind}"
    if kind == "npy":
        path.mkdir()
        [np.save(path / name, values) for name, values in arrays.items()]
    else:
        root = h5py.File(path, "w") if kind == "h5" else zarr.open_group(path)
        root["x"], root["y"] = arrays.values()
        getattr(root, "close", list)()
    inputs, targets = read(path, patch=[8], val_fraction=0).train
    assert np.array_equal(inputs[1][REGION], np.moveaxis(x[1], -1, 0)[REGION])
    assert np.array_equal(targets[1][REGION], arrays["y"][1][REGION])


def ome_zarr(path, levels, version):
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    scales = [[{"type": "scale", "scale": [1, 1, 1, 2**n, 2**n]}] for n in range(len(levels))]
    stored = [{"path": str(n), "coordinateTransformations": s} for n, s in enumerate(scales)]
    attributes = {"multiscales": [{"axes": axes, "datasets": stored}]}
    attributes = {"ome": attributes} if version == 3 else attributes
    group = zarr.open_group(path, zarr_format=version, attributes=attributes)
    for n, cells in enumerate(levels):
        group[str(n)] = cells[None, None, None]


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_uses_a_stored_level_only_if_it_is_a_block_mean(tmp_path, version):
    fine = np.random.default_rng(0).random((32, 48), np.float32)
    means = F.avg_pool2d(torch.from_numpy(fine)[None], 2)[0].numpy()
    ome_zarr(tmp_path / "a.ome.zarr", [fine, means, fine[::4, ::4]], version)
    ome_zarr(tmp_path / "a.ome.zarr/labels/cells", [(fine > 0.5).astype(np.uint8)], version)
    data = read(tmp_path, patch=[16])
    [case] = open_cases(data.train, "train", None)
    assert data.description.spacing == [0.001, 0.001]
    assert list(case.inputs.stored_levels) == [(2, 2)]
    assert np.array_equal(case.targets[WHOLE], fine > 0.5)
    samples = PatchSamples([case], (32, 48))
    samples.entries = pair_entries("label map")
    case.inputs = LazySample(None, case.inputs.shape, case.inputs.dtype, case.inputs.coarser)
    batch = next(samples.stream(Level((16, 24), (16, 24)), 1, 0, 0))
    assert np.array_equal(batch.inputs[0, 0], means)
