"""Files of differing sizes, labels from 1, very many files, and formats that are not read."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import bright_or_dark, class_folders, mask_folders, picture, read, save
from PIL import Image
from test_places import write_ome

import coarsefine as cf
from coarsefine import CoarsefineError, CoarsefineWarning
from coarsefine.data.fingerprints import of_sample
from coarsefine.io import decoding, formats
from coarsefine.runs.migrations.checkpoints import load_released, migrate
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.class_scores import ClassScores
from coarsefine.tasks.labels import Classification, Segmentation

QUICK = "--method plain --evaluations 1 --model-options.widths=[2,4]"


def photographs(root):
    for n, size in enumerate([(16, 24), (16, 24), (16, 24), (32, 16), (8, 48)]):
        save(root / "ab"[n // 3] / f"{n}.png", np.full((*size, 3), 50 + 40 * n, np.uint8))
    return root


def extents(samples):
    return [(int(x[0].any(1).sum()), int(x[0].any(0).sum())) for x in samples]


def test_photographs_are_scaled_to_the_median_size_with_their_aspect(tmp_path):
    found = read(photographs(tmp_path), val_fraction=0)
    assert extents(found.train[0]) == [(16, 24)] * 3 + [(16, 8), (4, 24)]
    assert "scaled to fit 16×24 with their aspect kept" in found.catalogue.notes[0]
    resumed = read(tmp_path, val_fraction=0, **found.options)
    assert np.array_equal(resumed.train[0], found.train[0]) and resumed.key == found.key
    assert extents(read(tmp_path, val_fraction=0, size=[12]).train[0]) == [(12, 12)] * 5
    kept = read(tmp_path, val_fraction=0, size=[12], keep_aspect=True)
    assert extents(kept.train[0]) == [(8, 12)] * 3 + [(12, 6), (2, 12)]


def test_a_photograph_is_predicted_as_it_was_trained_on(run, tmp_path):
    inputs = read(photographs(tmp_path / "d"), val_fraction=0).train[0]
    run(f"train d --steps 2 {QUICK} --out r")
    predictor = cf.load("r")
    torch.testing.assert_close(predictor("d", True), predictor(inputs, True))
    tall = np.full((1, 3, 32, 16), 170, np.uint8)
    torch.testing.assert_close(predictor(tall, True), predictor(inputs[3:4], True))


def test_photographs_that_differ_only_in_their_exif_tag(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    for n in range(4):
        cells = np.full((16, 24), 200 + n, np.uint8)
        save(tmp_path / "ab"[n // 2] / f"{n}.png", cells, **({"exif": exif} if n == 3 else {}))
    assert extents(read(tmp_path, val_fraction=0).train[0]) == [(16, 24)] * 3 + [(16, 11)]


def test_a_far_larger_volume_is_shrunk_and_not_cut(tmp_path):
    for n in range(20):
        (folder := tmp_path / "ab"[n // 10]).mkdir(exist_ok=True)
        np.save(folder / f"{n:02}.npy", np.full((6, 6, 6) if n else (24, 48, 48), 1.0 + n, "f4"))
    found = read(tmp_path, val_fraction=0, channel_axis="none")
    assert (found.train[0] > 0).sum((1, 2, 3, 4)).tolist() == [3 * 6 * 6] + [6**3] * 19
    assert "1 larger ones are shrunk" in found.catalogue.notes[0]


def test_labels_from_one_are_predicted_as_they_were_given(run):
    inputs, labels = bright_or_dark(24, (8, 8))
    np.savez("d.npz", x=inputs, y=labels + 1)
    run(f"train d.npz --steps 30 --lr 0.03 {QUICK} --out r")
    assert torch.equal(cf.load("r")(inputs), labels + 1)
    assert torch.equal(cf.load("r")(inputs, probabilities=True).argmax(1), labels + 1)
    assert cf.evaluate(cf.load("r"), (inputs, labels + 1))["accuracy"] == 1
    data = json.loads(Path("r/summary.json").read_text())["data"]
    assert (data["task"]["classes"], data["outputs"]) == (2, 3)
    assert json.loads(run("evaluate r d.npz --json"))["metrics"]["accuracy"] == 1
    run("predict r d.npz --out p.csv")
    assert np.loadtxt("p.csv", delimiter=",", skiprows=1)[:, 1].tolist() == (labels + 1).tolist()


@pytest.mark.parametrize(("unlabelled", "options"), [(255, {}), (0, {"ignore_index": 0})])
def test_masks_from_one(tmp_path, unlabelled, options):
    for n in range(4):
        save(tmp_path / f"images/{n}.png", cells := picture((16, 16), n))
        mask = np.where(np.arange(16) < 2, unlabelled, 1 + (cells > 128))
        save(tmp_path / f"masks/{n}.png", mask.astype(np.uint8))
    found = read(tmp_path, val_fraction=0, **options)
    task, labels = found.description.task, found.train[1][3]
    assert (task.classes, task.foreground(3), task.ignore_index) == (3, [1, 2], unlabelled)
    assert np.array_equal(labels, mask)


@pytest.mark.parametrize("task", [Classification(), Segmentation(background=None)])
def test_an_unused_output_is_in_no_average(task):
    scores, group = ClassScores(task, range(3), torch.device("cpu")), ProcessGroup()
    scores.add(torch.tensor([[0, 1, 2, 2]]), torch.tensor([[1, 1, 2, 2]]))
    found = scores.metrics(scores.by_class(group), group)[0]
    assert found["dice" if task.spatial else "macro_f1"] == pytest.approx((2 / 3 + 1) / 2)
    assert found.get("mean_iou", 0.75) == pytest.approx(0.75)


def test_a_released_run_resumes_with_its_classes_and_its_cells(tmp_path):
    file = Path(__file__).parents[1] / "fixtures/run-4/unfinished/checkpoint.pt"
    options = migrate(load_released(file), file)["run"]["options"]
    for n in range(4):
        for side, cells in ("images", picture((8, 8), n)), ("masks", 1 + np.tri(8, dtype="u1")):
            write_ome(tmp_path / f"{side}/{n}.ome.tif", cells, (1 + n, 1))
    data = read(tmp_path, resample=options["resample"]).description
    assert (data.task.classes, data.spacing, data.input_shape) == (3, None, [1, 8, 8])


@pytest.mark.parametrize("many", [0, 10**6])
def test_small_pictures_are_decoded_as_any_others(tmp_path, monkeypatch, many):
    monkeypatch.setattr(decoding, "MANY_FILES", many)
    for n, suffix in enumerate(["png", "jpg", "png", "jpg", "bmp"]):
        save(tmp_path / f"{n}.{suffix}", picture((9, 14), n, colour=n > 1))
    save(tmp_path / "5.png", picture((9, 14), dtype=np.uint16))
    (tmp_path / "6.png").write_bytes((tmp_path / "0.png").read_bytes()[:60])
    files = sorted(tmp_path.iterdir())
    found = decoding.decode_small(files, 10**6)
    assert [*found] == files[:4]
    assert all(np.array_equal(found[file].cells, formats.read(file, None)) for file in found)
    assert all(one.fingerprint == of_sample(one.cells, 2**12) for one in found.values())
    assert [*decoding.decode_small(files, 200)] == files[:2]


def unread(root, pattern, suffix):
    for file in sorted(root.glob(pattern)):
        file.rename(file.with_suffix(suffix))
    return root


def table(root):
    rows = (f"{file.relative_to(root)},{file.parent.name}\n" for file in root.glob("*/*"))
    (root / "labels.csv").write_text("file,label\n" + "".join(rows))
    return root / "labels.csv"


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda d: unread(class_folders(d), "*/*", ".heic"), {}, "HEIF.*mogrify"),
        (lambda d: unread(class_folders(d, "abc"), "c/*", ".mp3"), {}, "MP3.*ffmpeg"),
        (lambda d: unread(mask_folders(d), "images/*", ".czi"), {}, r"\.czi.*bfconvert"),
        (lambda d: unread(mask_folders(d), "masks/*", ".geojson"), {}, "outline.*mask"),
        (lambda d: table(unread(class_folders(d), "*/*", ".jp2")), {}, "JPEG 2000"),
        (lambda d: unread(class_folders(d), "*/*", ".exr"), {"task": "denoise"}, "OpenEXR"),
        (lambda d: unread(class_folders(d), "*/*", ".grib") / "dark/0.grib", {}, "GRIB.*NetCDF"),
        (lambda d: unread(class_folders(d), "*/*", ".xyz"), {}, r"\.xyz files.*Convert"),
    ],
)
def test_a_format_that_is_not_read_is_named_in_every_layout(tmp_path, make, options, message):
    with pytest.raises(CoarsefineError, match=message):
        read(make(tmp_path), **options)


def test_stray_files_of_such_a_format_are_named_too(tmp_path):
    with pytest.warns(CoarsefineWarning, match="1 files were not read.*AVIF"):
        read(unread(class_folders(tmp_path), "dark/0.png", ".avif"))


def test_a_run_from_one_that_was_not_resampled_is_not_either(run):
    for n in range(4):
        for side, cells in ("images", picture((8, 8), n)), ("masks", np.tri(8, dtype="u1")):
            write_ome(Path(f"d/{side}/{n}.ome.tif"), cells, (1, 1))
    run(f"train d --steps 1 {QUICK} --out r")
    summary = json.loads((file := Path("r/summary.json")).read_text())
    summary["data"]["spacing"] = None  # A released run has no spacing and no such choice.
    del summary["data"]["choices"]["resample"]
    file.write_text(json.dumps(summary))
    run("train d --steps 1 --method plain --init-from r --out s")
    assert cf.load("s").trained.data.spacing is None
