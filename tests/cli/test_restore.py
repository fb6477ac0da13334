import json

import numpy as np
import pytest
from helpers import events, picture, save, waves
from PIL import Image

from coarsefine.cli.main import main


def photos(root, sizes=((40, 56), (56, 40), (45, 47), (40, 40)), suffix="png", **options):
    for number, size in enumerate(sizes):
        save(root / f"{number}.{suffix}", picture(size, number, **options))
    return root


@pytest.mark.parametrize("task", ["denoise", "deblur", "inpaint", "super-resolve"])
def test_from_a_folder_of_photos_to_restored_files(task, run, tmp_path):
    photos(tmp_path / "data", colour=True)
    assert f"Task     {task}: " in run(f"inspect data --task {task}")
    run(f"train data --task {task} --steps 6 --out a")
    summary = json.loads((tmp_path / "a" / "summary.json").read_text())
    assert list(summary["metrics"]) == ["psnr", "ssim", "loss"]
    assert summary["stages"][0]["window"]
    scored = json.loads(run("evaluate a data --json"))["metrics"]
    assert scored == pytest.approx(summary["metrics"], rel=1e-4)
    [shown] = events(tmp_path / "a", "examples")
    assert list(shown["examples"][0]) == ["input", "restored", "target"]
    assert "Before and after" in (tmp_path / "a" / "report.html").read_text()
    assert "already finished" in run("train data --out a --resume")

    run("predict a data --out restored")
    scale = 2 if task == "super-resolve" else 1
    with Image.open(tmp_path / "restored" / "2.png") as image:
        assert (image.size, image.mode) == ((47 * scale, 45 * scale), "RGB")
    assert "exists" in run("predict a data --out restored", 2)
    assert "one of the inputs" in run("predict a data --out data --overwrite", 2)
    assert "must end in .png" in run("predict a data/0.png --out lossy.jpg", 2)


@pytest.mark.parametrize(
    ("dtype", "suffix"), [(np.uint16, "png"), (np.uint16, "tif"), (np.float32, "tif")]
)
def test_tiles_keep_every_bit(dtype, suffix, run, tmp_path):
    """The untrained network is the identity, so any loss is the pipeline's."""
    photos(tmp_path / "data", suffix=suffix, dtype=dtype)
    run("train data --task denoise --steps 1 --lr 1e-12 --out a")
    save(tmp_path / f"large.{suffix}", large := picture((90, 131), dtype=dtype))
    run(f"predict a large.{suffix} --out b.{suffix} --tile 32 --overlap 0")
    with Image.open(tmp_path / f"b.{suffix}") as image:
        assert np.asarray(image).dtype == dtype
        np.testing.assert_allclose(np.asarray(image), large, rtol=0, atol=1e-6)


def test_a_folder_of_volumes(run, tmp_path):
    (tmp_path / "data").mkdir()
    for number, grid in enumerate([(16, 18, 20), (20, 16, 17), (16, 16, 40)]):
        volume = (1000 * waves(1, grid, number)[0, 0]).numpy().astype(">i2")
        np.save(tmp_path / "data" / f"scan{number}.npy", volume)
    assert "--channel-axis" in run("train data --task deblur --steps 1 --out a", 2)
    run("train data --task deblur --channel-axis none --steps 1 --lr 1e-12 --out a")
    run("predict a data --out all")
    run("predict a data/scan2.npy --out one.npy --tile 16 --overlap 0")
    np.save(tmp_path / "stack.npy", np.stack([volume, -volume]))
    run("predict a stack.npy --out two.npy")
    for name, expected in {"all/scan2": volume, "one": volume, "two": [volume, -volume]}.items():
        found = np.load(tmp_path / f"{name}.npy")
        assert found.dtype == np.int16 and np.array_equal(found, expected)


def test_a_model_of_some_sizes_restores_any(run, tmp_path):
    layers = "nn.Conv2d(1, 2, 4, 4), nn.ConvTranspose2d(2, 1, 4, 4)"
    (tmp_path / "own.py").write_text(f"from torch import nn\nnet = nn.Sequential({layers})")
    photos(tmp_path / "data")
    run("train data --task denoise --model own.py:net --steps 2 --out a")
    run("predict a data/2.png --model own.py:net --out b.png")
    with Image.open(tmp_path / "b.png") as image:
        assert image.size == (47, 45)


@pytest.mark.filterwarnings("default::coarsefine.CoarsefineWarning")
def test_pairs_of_two_bit_depths(run, tmp_path, capsys):
    photos(tmp_path / "data" / "inputs", dtype=np.uint16)
    photos(tmp_path / "data" / "targets")
    run("train data --task denoise --steps 1 --lr 1e-12 --out a")
    assert json.loads(run("evaluate a data --json"))["metrics"]["psnr"] > 50
    [shown] = events(tmp_path / "a", "examples")
    assert shown["examples"][0]["input"]["psnr"] is None
    run("predict a data/inputs/0.png --out b.png")
    with Image.open(tmp_path / "b.png") as image:
        np.testing.assert_allclose(np.asarray(image), picture((40, 56)), atol=1)
    np.save(tmp_path / "small.npy", picture((16, 16), dtype=np.float32)[..., None])
    assert main(["predict", "a", "small.npy", "--out", "c.npy"]) == 0
    assert "same units" in capsys.readouterr().err
    assert np.load(tmp_path / "c.npy").shape == (16, 16, 1)


def test_bad_folders_name_the_file_or_the_option(run, tmp_path):
    train = "train data --steps 1 --out a"
    for name in ("noisy", "clean"):
        photos(tmp_path / "data" / name)
    assert "Add --task denoise" in run(train, 2)
    assert "--task" in run("train data/clean --steps 1 --out a", 2)
    assert "noise is for restoration" in run(f"{train} --noise 0.1", 2)
    train += " --task denoise"
    assert "0.png is 40×56, smaller than a patch of 48×48" in run(f"{train} --patch 48", 2)
    assert "does not suit the task 'denoise'" in run(f"{train} --model cosmoflow", 2)
    save(tmp_path / "data" / "noisy" / "1.png", picture((56, 41)))
    assert "noisy/1.png is 56×41, but data/clean/1.png is 56×40" in run(train, 2)
    (tmp_path / "data" / "noisy" / "1.png").unlink()
    assert "clean/1.png has no partner in data/noisy" in run(train, 2)
    assert not (tmp_path / "a").exists()
