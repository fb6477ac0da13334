import numpy as np
import pytest
from helpers import mask_folders, read, save, waves
from PIL import Image

from coarsefine import CoarsefineError

RNG = np.random.default_rng(0)


def test_masks_beside_a_folder_of_another_name_are_no_class(tmp_path):
    (mask_folders(tmp_path) / "images").rename(tmp_path / "scans")
    assert read(tmp_path).description.task.kind == "segment"


def test_smoothed_masks_are_refused(tmp_path):
    save(mask_folders(tmp_path) / "masks/0.png", np.arange(768).reshape(24, 32).astype(np.uint8))
    with pytest.raises(CoarsefineError, match="smoothed"):
        read(tmp_path)


def test_splits_with_two_foreground_values_are_refused(tmp_path):
    mask_folders(tmp_path / "train"), mask_folders(tmp_path / "val", 8, (32, 24), 255)
    with pytest.raises(CoarsefineError, match="0 and 255"):
        read(tmp_path)


def test_a_named_value_is_unlabelled(tmp_path):
    save(mask_folders(tmp_path) / "masks/0.png", np.full((24, 32), 11, np.uint8))
    task = read(tmp_path, ignore_index=11).description.task
    assert (task.classes, task.ignored) == (2, 11)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{}.png", "{}_mask.tif"), ("img_{}.png", "GT{}.png"), ("a{}_0000.png", "a{}.bmp")],
)
def test_masks_whose_names_differ_alike(tmp_path, image, mask):
    due = read(mask_folders(tmp_path / "clean", count=9), val_fraction=0).train
    for number in range(9):
        for side, name in (("images", image), ("masks", mask)):
            cells = np.asarray(Image.open(tmp_path / f"clean/{side}/{number}.png"))
            save(tmp_path / "odd" / side / name.format(number), cells)
    np.testing.assert_equal(read(tmp_path / "odd", val_fraction=0).train, due)


def test_masks_in_colour_are_predicted_in_colour(run, tmp_path):
    palette = np.array([[0, 0, 0], [0, 200, 0], [128, 64, 0]], np.uint8)
    labels = np.digitize(waves(8, (24, 32))[:, 0], [-0.4, 0.4])
    for number, cells in enumerate(labels):
        save(tmp_path / f"d/images/{number}.png", (100 * cells).astype(np.uint8))
        save(tmp_path / f"d/masks/{number}.png", palette[cells])
    Image.fromarray(palette[labels[0]]).quantize(3).save(tmp_path / "d/masks/0.png")
    data = read(tmp_path / "d", val_fraction=0)
    assert data.description.class_names == ["#000000", "#00c800", "#804000"]
    assert np.array_equal(data.train[1], labels)
    run("train d --steps 60 --lr 1e-2 --method plain --evaluations 1 --out r")
    run("predict r d/images --out p")
    assert (np.asarray(Image.open("p/3.png")) == palette[labels[3]]).mean() > 0.9
    save(tmp_path / "d/masks/1.png", palette[labels[1]] + 1)
    assert "never saw" in run("evaluate r d --split all", status=2)


def test_masks_with_palettes_of_their_own_go_by_colour(tmp_path):
    due = read(mask_folders(tmp_path), val_fraction=0).train[1]
    for number, labels in enumerate(due):
        mask = Image.fromarray(1 - labels if number % 2 else labels)
        mask.putpalette([255, 0, 0, 0, 0, 0] if number % 2 else [0, 0, 0, 255, 0, 0])
        mask.save(tmp_path / f"masks/{number}.png")
    assert np.array_equal(read(tmp_path, val_fraction=0).train[1], due)


def test_masks_with_two_foreground_values_are_refused(tmp_path):
    save(mask_folders(tmp_path, foreground=255) / "masks/3.png", np.eye(24, 32, dtype=bool))
    with pytest.raises(CoarsefineError, match="holds 0 and 1"):
        read(tmp_path, val_fraction=0)


@pytest.mark.parametrize("foreground", [1, 255])
def test_masks_line_up_with_their_images(foreground, tmp_path):
    data = read(mask_folders(tmp_path, foreground=foreground), val_fraction=0)
    assert (data.description.task.kind, data.description.task.classes) == ("segment", 2)
    assert ((data.train[0][:, 0] >= 128) == data.train[1]).mean() > 0.999


def test_palette_masks_give_indices_and_255_is_unlabelled(tmp_path):
    labels = RNG.choice([0, 1, 2, 255], (24, 32)).astype(np.uint8)
    mask = Image.fromarray(labels)
    mask.putpalette(RNG.integers(0, 256, 768).tolist())
    mask.save(mask_folders(tmp_path) / "masks/0.png")
    data = read(tmp_path, val_fraction=0)
    assert (data.train[1][0] == labels).all()
    assert (data.description.task.classes, data.description.task.ignore_index) == (3, 255)


@pytest.mark.parametrize(
    ("file", "cells", "message"),
    [
        ("masks/2.png", np.zeros((5, 5)), r"2\.png is 5×5"),
        ("masks/2.png", RNG.integers(0, 9, (24, 32, 3)), "in colour"),
        ("images/lone.png", np.zeros((24, 32)), r"lone\.png has no partner"),
    ],
)
def test_masks_that_do_not_match(file, cells, message, tmp_path):
    save(mask_folders(tmp_path) / file, cells.astype(np.uint8))
    with pytest.raises(CoarsefineError, match=message):
        read(tmp_path)
