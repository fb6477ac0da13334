"""Files that are saved in another way than expected, but whose meaning is clear."""

import json

import nibabel
import numpy as np
import pytest
import soundfile
from helpers import read, save, waves
from PIL import Image

import coarsefine as cf

pytestmark = pytest.mark.filterwarnings("ignore:.*will flatter")


def masks_of(root, values):
    for n in range(8):
        classes = (np.arange(16).reshape(4, 4) + n) % len(values)
        classes = classes.repeat(4, 0).repeat(4, 1)
        save(root / "images" / f"{n}.png", (40 * classes + n).astype(np.uint8))
        dtype = np.uint8 if max(values) < 256 else np.uint16
        save(root / "masks" / f"{n}.png", np.array(values, dtype)[classes])
    return root


@pytest.mark.parametrize("values", [(0, 128, 255), (0, 38, 75, 113), (0, 200), (10, 500, 1002)])
def test_grey_levels_are_classes_and_come_back_in_predictions(run, tmp_path, values):
    plain = read(masks_of(tmp_path / "plain", range(len(values))))
    with pytest.warns(cf.CoarsefineWarning, match=f"read as {len(values)} classes"):
        grey = read(masks_of(tmp_path / "d", values))
    np.testing.assert_array_equal(grey.train[1], plain.train[1])
    assert grey.description.task == plain.description.task
    run("train d --steps 2 --out r")
    trained = json.loads((tmp_path / "r" / "summary.json").read_text())["metrics"]
    assert json.loads(run("evaluate r d --json"))["metrics"] == pytest.approx(trained, rel=1e-4)
    run("predict r d/images/0.png --out p.png")
    [labels] = cf.load("r")("d/images/0.png")
    np.testing.assert_array_equal(Image.open("p.png"), np.array(values)[labels])


@pytest.mark.filterwarnings("ignore:The masks' values")
def test_an_unlabelled_value_beside_them(tmp_path):
    task = read(masks_of(tmp_path / "a", (0, 1, 2, 255))).description.task
    assert (task.classes, task.ignore_index) == (3, 255)
    loaded = read(masks_of(tmp_path / "b", (0, 128, 255)), ignore_index=255)
    assert loaded.description.task.classes == 2 and set(np.unique(loaded.train[1])) == {0, 1, 255}
    with pytest.raises(cf.CoarsefineError, match="--ignore-index"):
        read(masks_of(tmp_path / "c", (0, 1, 200)))


def test_smoothed_edges_are_no_grey_levels(tmp_path):
    for n, wave in enumerate(waves(8, (64, 64))[:, 0].numpy()):
        mask = (255 * (wave > 0).reshape(32, 2, 32, 2).mean((1, 3))).astype(np.uint8)
        save(tmp_path / "images" / f"{n}.png", mask), save(tmp_path / "masks" / f"{n}.png", mask)
    with pytest.raises(cf.CoarsefineError, match="smoothed"):
        read(tmp_path)


@pytest.mark.parametrize("stored", ["uint8", "int16", "float32"])
def test_labels_that_nifti_has_scaled(tmp_path, stored):
    labels = np.arange(4 * 6 * 8).reshape(4, 6, 8) % 3
    for folder in "images", "labels":
        (tmp_path / folder).mkdir()
        for n in range(4):
            image = nibabel.Nifti1Image(labels.astype(float), np.eye(4))
            image.set_data_dtype(stored)
            nibabel.save(image, tmp_path / folder / f"{n}.nii")
    np.testing.assert_array_equal(read(tmp_path, val_fraction=0).train[1][0], labels)


def test_fractions_that_rounding_would_join_are_refused(tmp_path):
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
        for n in range(4):
            np.save(tmp_path / folder / f"{n}.npy", np.eye(8) / 255)
    with pytest.raises(cf.CoarsefineError, match=r"0.npy holds fractions, such as 0, 0.0039"):
        read(tmp_path, val_fraction=0)


def test_recordings_of_other_rates_and_channels(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 400 * np.arange(rate // 20) / rate) / 2

    for name in "ab":
        (tmp_path / name).mkdir()
        for n, (rate, channels) in enumerate([(8000, 2), (8000, 1), (16000, 2), (6000, 1)]):
            soundfile.write(
                tmp_path / name / f"{n}.wav", np.tile(tone(rate), (channels, 1)).T, rate
            )
    with pytest.warns(cf.CoarsefineWarning) as said:
        loaded = read(tmp_path)
    assert "resampled to 8000 Hz" in str(said[1].message) and "mono" in str(said[0].message)
    np.testing.assert_allclose(loaded.train[0], np.broadcast_to(tone(8000), (6, 2, 400)), atol=1e-3)


def table(root, header, row):
    for n in range(12):
        save(root / f"{n}.png", np.full((8, 8), n, np.uint8))
    lines = [f"file,{header}", *(f"{n}.png,{row(n)}" for n in range(12))]
    (root / "labels.csv").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize(
    ("header", "row", "names"),
    [
        ("angle,notes", lambda n: f"{n / 7},{['dark', 'ok'][n % 2]}", ["angle"]),
        ("x,y,seen by", lambda n: f"{n / 7},{n / 9},viewer {n}", ["x", "y"]),
        ("species,site", lambda n: f"{'ab'[n % 2]},north", ["a", "b"]),
        ("species,flaw", lambda n: f"{'ab'[n % 2]},{'blurred' * (n == 3)}", ["a", "b"]),
    ],
)
def test_a_column_of_free_text_is_left_out(tmp_path, header, row, names):
    with pytest.warns(cf.CoarsefineWarning, match="is not used"):
        assert read(table(tmp_path, header, row)).description.names == names


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("label,age", lambda n: f",{20.5 + n}", "column label .* is empty"),
        ("age,Class Name", lambda n: f"{20.5 + n},", "column Class Name .* is empty"),
        ("sex,age", lambda n: f"{'fm'[n % 2]},{20.5 + n}", "Cannot tell"),
    ],
)
def test_a_doubtful_target_has_to_be_named(tmp_path, header, row, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        read(table(tmp_path, header, row))
    assert read(tmp_path, target_key="age").description.names == ["age"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 2\nmethod:\n\tname: plain", "has a tab at line 3"),
        ("steps:\t2", "has a tab at line 1"),
        ("seed: 1\nsteps:\u00a02", "Line 2 of the config c.yaml has a no-break space"),
        ("steps: 2\nmethod:\n\u00a0 name: plain", "Line 3 of the config c.yaml has a no-break"),
        ("steps: 2\nmethod: {factors: [2, 1]}", "has options (factors) but no name"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_config_fault_is_named(run, tmp_path, text, message, encoding):
    (tmp_path / "c.yaml").write_text(text, encoding)
    assert message in run("train d --config c.yaml --out r", 2)


@pytest.mark.parametrize("role", ["x", "y"])
def test_large_samples_are_scaled_by_many_of_them(tmp_path, role, monkeypatch):
    for module in "rows", "regions":
        monkeypatch.setattr(f"coarsefine.data.{module}.CHUNK_VALUES", 2**12)
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 1, 64, 64)) + np.linspace(0, 4, 64)
    values[[0, -1]] = 0
    np.savez(tmp_path / "d.npz", x=values, y=values[:, 0])
    data = read(tmp_path / "d.npz", val_fraction=0).description
    found = (
        (data.input_mean, data.input_std) if role == "x" else (data.target_mean, data.target_std)
    )
    assert np.ravel(found) == pytest.approx([values.mean(), values.std()], rel=0.05)


def test_grey_levels_with_zero_unlabelled(run, tmp_path):
    masks_of(tmp_path / "d", (0, 85, 170, 255))
    counts = json.loads(run("inspect d --json --ignore-index 0"))["splits"]["train"]["class_counts"]
    assert counts == [7 * 64] * 3
    run("train d --steps 2 --ignore-index 0 --out r")
    trained = json.loads((tmp_path / "r" / "summary.json").read_text())["metrics"]
    assert json.loads(run("evaluate r d --json"))["metrics"] == pytest.approx(trained, rel=1e-4)
    (tmp_path / "r" / "summary.json").unlink()
    run("train d --out r --resume")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("tags", ["a b", "c b", "a c b"]),
        ("label", ['"a, b"', '"b, c"', '"a, c"']),
        ("label", ["\"['a', 'b']\"", "['c']", "['c']"]),
    ],
)
def test_tags_that_never_stand_alone(tmp_path, header, cells):
    with pytest.warns(cf.CoarsefineWarning, match="multi-label"):
        data = read(table(tmp_path, header, lambda n: cells[n % 3])).description
    assert data.task.multi_label and data.class_names == ["a", "b", "c"]
