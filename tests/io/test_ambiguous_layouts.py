"""Layouts and values that once passed for something else are read rightly, or refused."""

import json

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr
from helpers import picture, read, save
from PIL import Image

import coarsefine as cf
from coarsefine import CoarsefineError, CoarsefineWarning

QUICK = '--steps 1 --method plain --model-options {"widths":[2]}'


def photo(n, size=(16, 16)):
    return np.random.default_rng(n).integers(0, 255, size, np.uint8)


def disc(n, size=(16, 16), radius=4):
    down, across = np.indices(size)
    y, x = np.random.default_rng(n).integers(radius + 1, np.subtract(size, radius + 1))
    return ((down - y) ** 2 + (across - x) ** 2 < radius**2).astype(np.uint8)


def pairs(root, image, mask, count=8):
    for n in range(count):
        names = {"n": n, "kind": "ab"[n % 2]}
        save(root / image.format(**names), photo(n))
        save(root / mask.format(**names), disc(n))


def assert_paired(data, count):
    inputs, masks = data.train
    assert data.description.task.kind == "segment" and len(inputs) == count
    for image, mask in zip(inputs, masks, strict=True):
        [n] = [n for n in range(20) if np.array_equal(image[0], photo(n))]
        assert np.array_equal(mask, disc(n))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{n}.png", "{n}_mask.png"),
        ("img_{n}.png", "GT_{n}.png"),
        ("eye_{n}.png", "eye_{n}_manual1.png"),
        ("patient{n}/scan.png", "patient{n}/seg.png"),
        ("{n}x/images/{n}.png", "{n}x/masks/{n}.png"),
        ("raw/{n}.png", "groundTruth/{n}.png"),
        ("train/frames/{n}.png", "train/seg_maps/{n}_L.png"),
        ("VOC2012/JPEGImages/{n}.png", "VOC2012/SegmentationClass/{n}.png"),
    ],
)
def test_masks_are_found_beside_their_samples_and_in_folders_of_any_name(tmp_path, image, mask):
    pairs(tmp_path, image, mask)
    assert_paired(read(tmp_path, val_fraction=0), 8)


def test_voc_has_its_own_splits_and_photographs_without_masks(tmp_path):
    pairs(tmp_path, "JPEGImages/{n}.png", "SegmentationClass/{n}.png")
    save(tmp_path / "JPEGImages" / "unlabelled.png", photo(9))
    save(tmp_path / "SegmentationObject" / "0.png", disc(0))
    for name, text in ("Annotations/0.xml", ""), ("ImageSets/Segmentation/train.txt", "0\n1\n2\n"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text("5\r\n6\r\n")
    assert_paired(data := read(tmp_path), 3)
    assert (data.val_origin, len(data.val[0])) == ("val", 2)


def test_masks_in_class_folders_need_the_task_and_are_never_samples(run, tmp_path):
    pairs(tmp_path / "d", "{kind}/{kind} ({n}).png", "{kind}/{kind} ({n})_mask.png")
    assert "--task segment" in run("inspect d", 2)
    assert_paired(read(tmp_path / "d", task="segment", val_fraction=0), 8)
    run(f"train d {QUICK} --task classify --out r")
    run("train d --init-from r --steps 1 --out again")
    assert "Wrote 8 predictions" in run("predict r d --out found.csv")


def test_photographs_that_are_named_mask_are_samples(tmp_path):
    for n in range(8):
        name = ("with_mask", "without")[n % 2]
        save(tmp_path / name / f"{name}_{n // 2}.png", photo(n))
    assert len(read(tmp_path, val_fraction=0).train[0]) == 8


def test_two_folders_that_look_like_pairs_are_refused_until_they_are_named(tmp_path):
    pairs(tmp_path, "a/{n}.png", "b/{n}.png")
    with pytest.raises(CoarsefineError, match="--input-key a --target-key b"):
        read(tmp_path)
    assert_paired(read(tmp_path, input_key="a", target_key="b", val_fraction=0), 8)
    assert read(tmp_path, task="classify").description.class_names == ["a", "b"]


@pytest.mark.parametrize(
    "names",
    [
        [f"patient{p}/{n}.png" for p in range(2) for n in range(9)],
        [f"{name}/{scan}.png" for name in "pqrs" for scan in ("t1", "flair")],
        [f"X{p}7/{p}-{n}.png" for p in range(6) for n in range(3)],
        [f"LIDC-IDRI-000{p}/{p}-{n}.png" for p in range(4) for n in range(9)],
        [f"{10253 + 7 * p}/{n % 2}/{p}-{n}.png" for p in range(4) for n in range(9)],
    ],
)
def test_a_folder_for_each_patient_is_not_a_class_for_each(tmp_path, names):
    for n, name in enumerate(names):
        save(tmp_path / name, photo(n))
    with pytest.raises(CoarsefineError, match=r"each patient or case.*--task classify"):
        read(tmp_path)
    assert read(tmp_path, task="classify").description.task.kind == "classify"


@pytest.mark.parametrize(
    ("background", "objects", "name"),
    [
        ((255, 255, 255), (255, 0, 0), "#ffffff"),
        ((68, 1, 84), (9, 9, 9), "#440154"),
        (255, 0, 1),
        (2, 1, 2),
    ],
)
def test_dice_leaves_out_the_class_that_surrounds_the_others(
    run, tmp_path, background, objects, name
):
    for n in range(8):
        save(tmp_path / "d/images" / f"{n}.png", photo(n))
        is_object = disc(n)[..., None] if isinstance(background, tuple) else disc(n)
        save(
            tmp_path / "d/masks" / f"{n}.png", np.where(is_object, objects, background).astype("u1")
        )
    run(f"train d {QUICK} --out r")
    trained = json.loads((tmp_path / "r/summary.json").read_text())["metrics"]
    assert f"dice[{name}]" not in trained and trained["dice"] < 0.6
    assert json.loads(run("evaluate r d --json"))["metrics"]["dice"] == pytest.approx(
        trained["dice"]
    )


def test_the_option_background_takes_a_colour_a_value_or_none(tmp_path):
    for n in range(4):
        save(tmp_path / "images" / f"{n}.png", photo(n))
        halves = np.where(np.arange(16)[:, None, None] < 8, (0, 0, 255), (0, 128, 0))
        save(tmp_path / "masks" / f"{n}.png", halves.repeat(16, 1).astype(np.uint8))
    for given, expected in (
        (None, None),
        ("green", 1),
        ("0,128,0", 1),
        ("#0000ff", 0),
        (1, 1),
        ("none", None),
    ):
        assert read(tmp_path, background=given).description.task.background == expected
    with pytest.raises(CoarsefineError, match="classes are #0000ff, #008000"):
        read(tmp_path, background="red")


@pytest.mark.parametrize(
    "numbering", ["in each mask", "through all masks", "equally many", "with gaps"]
)
def test_masks_that_number_objects_are_refused_until_that_is_settled(tmp_path, numbering):
    rng = np.random.default_rng(0)
    for n in range(10):
        count = 5 if numbering == "equally many" else 3 + n
        numbers = np.arange(1, count + 1) + (20 * n if numbering == "through all masks" else 0)
        if numbering == "with gaps":
            numbers = rng.permutation(15)[:count] + 1
        places = rng.permutation(np.pad(numbers, (0, 16 - count))).reshape(4, 4)
        save(tmp_path / "images" / f"{n}.png", photo(n))
        save(
            tmp_path / "masks" / f"{n}.png",
            np.kron(places, np.pad([[1] * 3] * 3, (0, 1))).astype("u1"),
        )
    with pytest.raises(CoarsefineError, match=r"each object.*--objects"):
        read(tmp_path)
    data = read(tmp_path, objects=True)
    assert data.description.task.classes == 2 and set(np.unique(data.train[1])) == {0, 1}


def test_organs_in_their_usual_places_are_classes(tmp_path):
    for n in range(10):
        save(tmp_path / "images" / f"{n}.png", photo(n))
        organs = np.kron(np.arange(16).reshape(4, 4), np.pad([[1] * 3] * 3, (0, 1)))
        save(tmp_path / "masks" / f"{n}.png", np.roll(organs, n % 2, 0).astype("u1"))
    assert read(tmp_path).description.task.classes == 16


@pytest.mark.filterwarnings("ignore:The transparency .* is read as a channel")
@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize(("band", "channels"), [("infrared", 4), ("cut-out", 3), ("drawing", 4)])
def test_a_band_that_is_tagged_as_alpha_is_kept_if_it_holds_a_picture(
    run, tmp_path, suffix, band, channels
):
    tiles = [photo(n, (16, 16, 4)) for n in range(6)]
    for n, tile in enumerate(tiles):
        if band != "infrared":
            tile[..., 3] = 255 * disc(n)
        if band == "drawing":
            tile[..., :3] = 0
        save(tmp_path / "d" / "ab"[n // 3] / f"{n}{suffix}", tile)
    inputs = read(tmp_path / "d", val_fraction=0).train[0]
    assert np.array_equal(inputs, np.moveaxis(np.stack(tiles), -1, 1)[:, :channels])
    run(f"train d {QUICK} --out r")
    predictor = cf.load("r")
    torch.testing.assert_close(predictor("d", True), predictor(inputs, True))


def turned(root, tag, size, mask_is_upright):
    exif = Image.Exif()
    exif[274] = tag
    for n in range(4):
        mask = disc(n, size)
        save(root / "images" / f"{n}.png", 200 * mask + photo(n, size) // 8, exif=exif)
        upright = np.rot90(mask, {3: 2, 6: -1, 8: 1}[tag])
        save(root / "masks" / f"{n}.png", upright if mask_is_upright else mask)


@pytest.mark.parametrize("mask_is_upright", [True, False])
@pytest.mark.parametrize(
    ("tag", "size"), [(6, (12, 16)), (8, (16, 12)), (3, (12, 16)), (6, (12, 12))]
)
def test_an_image_and_its_mask_are_turned_alike(run, tmp_path, tag, size, mask_is_upright):
    turned(tmp_path / "d", tag, size, mask_is_upright)
    options, flag = {}, ""
    if tag == 3 or size[0] == size[1]:
        with pytest.raises(CoarsefineError, match=r"EXIF.*--no-exif"):
            read(tmp_path / "d")
        options, flag = {"exif": mask_is_upright}, "--exif" if mask_is_upright else "--no-exif"
    inputs, masks = read(tmp_path / "d", **options).train
    assert np.array_equal(inputs[:, 0] > 100, masks)
    run(f"train d {QUICK} {flag} --out r")
    assert cf.load("r")("d/images").shape[1:] == masks.shape[1:]


def nifti(path, cells, scales=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(cells, np.diag([*scales, 1.0])), path)


def test_volumes_with_negative_axes_are_resampled_like_any_other(tmp_path):
    for n in range(3):
        cells = np.random.default_rng(n).random((6, 7, 8), np.float32)
        for name, sign in ("left", -1), ("right", 1):
            for folder, values in ("images", cells), ("masks", (cells > 0.5).astype("u1")):
                nifti(tmp_path / name / folder / f"{n}.nii", values[::sign], (sign * (1 + n), 1, 1))
    with pytest.warns(CoarsefineWarning, match="resampled"):
        left, right = (read(tmp_path / name, val_fraction=0).train[0] for name in ("left", "right"))
    for ours, theirs in zip(left, right, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def scans(root, channel_names):
    """The first channel is CT, of which half the crops reach the air. The second is MRI."""
    rng, volumes = np.random.default_rng(0), []
    for n in range(4):
        ct, mri = rng.normal(40, 30, (8, 8, 8)), rng.normal(5, 1, (8, 8, 8)) * 10**n
        ct[: 3 * (n % 2)] = -1000 if channel_names is None else -600
        volumes.append(np.stack([ct, mri]).astype(np.float32))
        for channel, cells in enumerate(volumes[-1]):
            nifti(root / f"imagesTr/c{n}_{channel:04}.nii", cells)
        nifti(root / f"labelsTr/c{n}.nii", (ct > 50).astype(np.uint8))
    (root / "dataset.json").write_text(json.dumps(channel_names or {}))
    return np.stack(volumes)


@pytest.mark.parametrize(
    "about",
    [{"channel_names": {"0": "CT", "1": "T2"}}, {"modality": {"0": "ct", "1": "MRI"}}, None],
)
def test_ct_keeps_its_units_beside_mri_that_has_none(tmp_path, about):
    volumes = scans(tmp_path, about)
    with pytest.warns(CoarsefineWarning, match="by itself, apart from its CT"):
        inputs = read(tmp_path, val_fraction=0).train[0]
    assert np.array_equal(inputs[:, 0], volumes[:, 0])
    np.testing.assert_allclose(inputs[:, 1].std((1, 2, 3)), 1, rtol=1e-4)


def test_every_way_to_predict_spares_ct_and_notices_a_shifted_scan(run, tmp_path):
    volumes = scans(tmp_path / "d", None)
    run(f"train d {QUICK} --out r")
    run("export r --out m.pt2")
    predictor = cf.load("r")
    expected = predictor("d/imagesTr", True)
    torch.testing.assert_close(predictor(volumes, True), expected)
    exported = torch.export.load("m.pt2").module()(torch.from_numpy(volumes))
    torch.testing.assert_close(exported.softmax(1), expected)
    nifti(tmp_path / "d/imagesTr/c3_0000.nii", volumes[3, 0] + 1024)
    with pytest.warns(CoarsefineWarning, match=r"c3_0000.nii has values.*intensity scale"):
        predictor("d/imagesTr")


def test_a_file_that_declares_too_many_samples_is_refused_at_once(run):
    shapes = {"x": (10**10, 1, 8, 8), "y": (10**10,)}
    with h5py.File("d.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "u1", chunks=(1000, *shape[1:]))
            zarr.open_group("d.zarr", mode="a").create_array(name, shape=shape, dtype="u1")
    for name in "d.h5", "d.zarr":
        assert "10,000,000,000 samples, and the limit" in run(f"inspect {name}", 2)


@pytest.mark.filterwarnings("ignore:The transparency .* is read as a channel")
def test_a_tiled_tiff_keeps_its_fourth_band_in_patches(tmp_path):
    for n in range(3):
        (tmp_path / "images").mkdir(exist_ok=True)
        tags = {"photometric": "rgb", "extrasamples": ["unassalpha"], "tile": (16, 16)}
        tifffile.imwrite(tmp_path / f"images/{n}.tif", photo(n, (32, 32, 4)), **tags)
        save(tmp_path / f"masks/{n}.png", (picture((32, 32), n) > 127).astype(np.uint8))
    inputs, _ = read(tmp_path, patch=16, val_fraction=0, background=0).train
    assert np.array_equal(inputs[1][(...,)], np.moveaxis(photo(1, (32, 32, 4)), -1, 0))


def test_packed_values_are_read_in_their_own_units(tmp_path):
    stored = np.random.default_rng(0).integers(100, size=(8, 1, 6, 6)).astype(np.int16)
    stored[:, 0, 0, 0] = -1
    packing = {"scale_factor": 0.5, "add_offset": 270.0, "_FillValue": -1}
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["x"], file["y"] = stored, np.arange(8) % 2
        file["x"].attrs.update(packing)
    group = zarr.open_group(tmp_path / "d.zarr", mode="w")
    group.create_array("x", data=stored, attributes=packing)
    group.create_array("y", data=np.arange(8) % 2)
    for name in "d.h5", "d.zarr":
        with pytest.warns(CoarsefineWarning, match="missing cells"):
            inputs = read(tmp_path / name, val_fraction=0).train[0][:]
        np.testing.assert_array_equal(inputs, np.where(stored < 0, np.nan, 270 + stored / 2))
        assert np.array_equal(
            read(tmp_path / name, val_fraction=0, unpack=False).train[0][:], stored
        )


@pytest.mark.parametrize(
    "names",
    [
        [*"0123456789"],
        [f"{n:05}" for n in range(6)],
        [f"00{n}.Bird_{name}" for n, name in enumerate("abcde")],
        [f"n0144076{n}" for n in range(5)],
        ["bottles", "cans", "labels"],
        ["with_mask", "without_mask"],
    ],
)
def test_classes_with_few_samples_and_odd_names_are_classes(tmp_path, names):
    for n in range(3 * len(names)):
        save(tmp_path / names[n // 3] / f"{names[n // 3][:2]}-{n}.png", photo(n))
    assert read(tmp_path).description.class_names == names


@pytest.mark.parametrize(
    ("image", "mask", "count"),
    [
        ("original/{n}.png", "ground_truth/{n}.png", 3),
        ("photos/{n}.png", "ground_truth/{n}.jpg", 8),
        ("CXR/{n}.png", "ManualMask/{kind}/{n}{kind}.png", 8),
        ("{kind}/{n}.png", "{kind}/{n}_anno.png", 8),
        ("{kind}/{n}.png", "{kind}/{n}_mask.jpg", 8),
    ],
)
def test_masks_that_cannot_be_used_as_they_are_do_not_become_samples(tmp_path, image, mask, count):
    for n in range(8):
        save(tmp_path / image.format(n=n, kind="ab"[n % 2]), photo(n))
    for n in range(count):
        save(tmp_path / mask.format(n=n, kind="ab"[n % 2]), 255 * disc(n))
    with pytest.raises(CoarsefineError, match=r"mask|partner"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["nested", "bright"])
def test_small_classes_that_their_size_or_brightness_tells_apart_are_classes(tmp_path, kind):
    rng = np.random.default_rng(0)
    for n in range(18):
        if kind == "nested":
            y, x = rng.integers(4, 12, 2)
            radii = np.hypot(*(np.indices((16, 16)) - np.array([y, x])[:, None, None]))
            mask = np.minimum(np.digitize(-radii, [-4, -2.5, -1.2]), 1 + n % 3)
        else:
            mask = np.kron(rng.permutation(16).reshape(4, 4), np.pad([[1] * 3] * 3, (0, 1)))
        save(tmp_path / "images" / f"{n}.png", (15 * mask + photo(n) // 16).astype("u1"))
        save(tmp_path / "masks" / f"{n}.png", mask.astype("u1"))
    assert read(tmp_path).description.task.classes == (4 if kind == "nested" else 16)
