import csv
import json

import h5py
import numpy as np
import pytest
import safetensors.torch
from hdf5_data import BOXES, PARAMETERS, RNG, sharded, write

import coarsefine as cf
from coarsefine.cli.main import main
from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.io.loading import load


def read(path, **options):
    return load(path, ReadOptions(**{"val_fraction": 0, **options}), Store())


def one_each(folder, x, y, boxes=BOXES):
    for number in range(len(boxes)):
        write(folder / f"univ {number:02}.HDF5", {x: boxes[number], y: PARAMETERS[number]})
    return folder


LAYOUTS = {
    "one file": lambda p: write(p / "a.h5", {"3Dmap": BOXES, "unitPar": PARAMETERS, "z": [0, 1]}),
    "shards": sharded,
    "x and y": lambda p: one_each(p, "x", "y"),
    "full": lambda p: one_each(p, "full", "unitPar"),
    "full, channels first": lambda p: one_each(p, "full", "unitPar", np.moveaxis(BOXES, -1, 1)),
    "channels first": lambda p: write(
        p / "a.h5", {"x": np.moveaxis(BOXES, -1, 1), "y": PARAMETERS}
    ),
    "big-endian, compressed": lambda p: write(
        p / "a.h5", {"x": BOXES.astype(">u2"), "y": PARAMETERS.astype(">f8")}, compression="gzip"
    ),
    "half floats in groups": lambda p: write(
        p / "a.h5", {"train/x": BOXES.astype("f2"), "train/y": PARAMETERS}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same(layout, tmp_path):
    loaded = read(LAYOUTS[layout](tmp_path))
    np.testing.assert_array_equal(loaded.train[0][:], np.moveaxis(BOXES, -1, 1))
    np.testing.assert_array_equal(loaded.train[1], PARAMETERS)
    assert loaded.description.task.kind == "regress"


def test_neuron_inverter_with_many_probes_and_its_own_splits(tmp_path):
    frames, sizes = RNG.normal(size=(9, 64, 7)).astype("f2"), {"train": 9, "val": 3, "test": 2}
    arrays = {f"{split}_frames": frames[:size] + size for split, size in sizes.items()}
    arrays |= {f"{split}_unitStar_par": PARAMETERS[:size] for split, size in sizes.items()}
    loaded = read(write(tmp_path / "cell.h5", arrays))
    assert (loaded.train[0].shape, loaded.val[0].shape) == ((9, 7, 64), (3, 7, 64))


@pytest.mark.parametrize(
    "names",
    [
        ("train/a.h5", "validation/a.h5"),
        ("dev_train0.h5", "dev_val0.h5"),
        ("train_set/a.h5", "val.h5"),
    ],
)
def test_splits_by_folder_or_file_name(names, tmp_path):
    for name, size in zip(names, (8, 3), strict=True):
        write(tmp_path / name, {"3Dmap": BOXES[-size:] + size, "unitPar": PARAMETERS[:size]})
    loaded = read(tmp_path)
    assert (len(loaded.train[0]), len(loaded.val[0]), loaded.val_origin) == (8, 3, "val")


def test_any_other_layout_by_its_keys_with_label_maps(tmp_path):
    masks = (BOXES[..., 0] > 8).astype(np.uint8) * 255
    path = write(
        tmp_path / "a.h5", {"scan/raw": BOXES[..., 0], "scan/cells": masks, "scan/RAW": [0]}
    )
    loaded = read(path, input_key="/scan/raw", target_key="scan/cells", val_fraction=0.25)
    assert loaded.description.task.kind == "segment"
    np.testing.assert_array_equal(loaded.val[1][:], loaded.val[0][:][:, 0] > 8)


def with_nan(folder):
    boxes = BOXES.astype("f4")
    boxes[7, 1, 2, 3, 0] = np.inf
    write(folder / "a.h5", {"x": boxes[:5], "y": PARAMETERS[:5]})
    write(folder / "b.h5", {"x": boxes[5:], "y": PARAMETERS[5:]})


def truncated(folder):
    file = sharded(folder) / "1.h5"
    file.write_bytes(file.read_bytes()[:-2000])


def beside(arrays):
    return lambda folder: write(sharded(folder) / "odd.h5", arrays)


def twice(arrays):
    return lambda folder: [write(folder / name, arrays) for name in ("a.h5", "b.h5")]


def lost_source(folder):
    layout = h5py.VirtualLayout(BOXES.shape, BOXES.dtype)
    layout[:] = h5py.VirtualSource("gone.h5", "x", BOXES.shape)
    with h5py.File(write(folder / "a.h5", {"y": PARAMETERS}), "r+") as file:
        file.create_virtual_dataset("x", layout)


def test_what_is_unwritten_unread_or_unreachable_is_warned_of(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", {"y": PARAMETERS, "extra": [1]}), "r+") as file:
        file.create_dataset("x", BOXES.shape, BOXES.dtype, chunks=(1, 8, 8, 8, 4))[:5] = BOXES[:5]
        file["loop"], file["lost"] = h5py.SoftLink("/"), h5py.ExternalLink("gone.h5", "/")
        file[b"temp\xb0C"] = [1]
    with pytest.warns(cf.CoarsefineWarning) as caught:
        read(tmp_path)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(part in said for part in ("never written", "not read: extra", "link lost"))


def one_or_four(folder):
    one_each(folder, "x", "y", np.moveaxis(BOXES, -1, 1))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (sharded, {"input_key": "rho"}, r"no rho in .*0\.h5, which holds: 3Dmap, unitPar"),
        (beside({"rho": BOXES}), {}, r"odd\.h5, which holds: rho"),
        (beside({"3Dmap": BOXES[:, :4], "unitPar": PARAMETERS}), {}, r"odd\.h5 is 4×8×8×4.*0\.h5"),
        (beside({"3Dmap": BOXES, "unitPar": PARAMETERS[:, :3]}), {}, r"unitPar in .*odd\.h5 is 3 "),
        (
            beside({"3Dmap": BOXES, "unitPar": PARAMETERS[:5]}),
            {},
            r"odd\.h5 is 12×.*unitPar is 5×4",
        ),
        (truncated, {}, r"1\.h5.*truncated"),
        (with_nan, {}, r"Sample 2 of x in .*b\.h5 is not finite"),
        (one_or_four, {}, "--one-per-file"),
        (twice({"x": BOXES[0, 0], "y": BOXES[0, 0, ..., 0]}), {}, "may be one sample or 8"),
        (twice({"x": BOXES, "y": PARAMETERS.T}), {}, "samples along the first axis"),
        (twice({"x": BOXES, "x_train": BOXES, "y": PARAMETERS}), {}, "Both x and x_train"),
        (twice({"x": BOXES.astype(np.longdouble), "y": PARAMETERS}), {}, "up to 64 bits"),
        (twice({"x": 1e42 * BOXES, "y": PARAMETERS}), {}, "nearer to 1"),
        (twice({"frames": BOXES[..., 0, :6, 0], "y": PARAMETERS}), {}, "--channel-axis"),
        (beside({"x": BOXES, "y": PARAMETERS}), {}, r"odd\.h5 has other names"),
        (lost_source, {}, r"partly in gone\.h5"),
        (lambda p: (p / "a.h5").symlink_to(p / "purged"), {}, "broken link"),
        (
            lambda p: write(p / "a.h5", {"x": BOXES[..., :6, 0], "y": PARAMETERS}),
            {},
            "--channel-axis",
        ),
    ],
)
def test_bad_files_are_named(make, options, message, tmp_path):
    make(tmp_path)
    with pytest.raises(cf.CoarsefineError, match=message):
        read(tmp_path, **options)


def test_train_evaluate_and_predict_with_named_targets(tmp_path, capsys):
    data, run = one_each(tmp_path / "data", "x", "y"), tmp_path / "run"
    names = ["=Ω", "<b>", "c", "d"]
    with h5py.File(min(data.iterdir()), "r+") as file:
        file["y"].attrs["names"] = names
    options = "--model", "cosmoflow", "--model-options", "{hidden: [8]}", "--method", "plain"
    assert main(["train", str(data), "--out", str(run), "--steps", "3", *options]) == 0
    assert safetensors.torch.load_file(run / "model.safetensors")["head.0.bias"].shape == (8,)
    assert "&lt;b&gt;" in (run / "report.html").read_text()
    capsys.readouterr()
    assert main(["evaluate", str(run), str(data), "--split", "all", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert main(["predict", str(run), str(data), "--out", str(tmp_path / "p.csv")]) == 0
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert (header[1], rows[3][0]) == ("'=Ω", "univ 03.HDF5")
    errors = np.array([row[1:] for row in rows], float) - PARAMETERS
    assert [metrics[f"rmse[{n}]"] for n in names] == pytest.approx(
        np.sqrt((errors**2).mean(0)), 1e-4
    )
