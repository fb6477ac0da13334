"""`cf.load` against the command, and exported models in a process without coarsefine."""

import csv
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from helpers import bright_or_dark, class_folders, fit, mask_folders, picture, pooled, save
from PIL import Image

import coarsefine as cf

QUICK = '--steps 3 --method plain --evaluations 1 --model-options {"widths":[4,4]} --out r'
ALONE = """
import sys, numpy as np, onnxruntime, torch
x = np.load("x.npy")
program, session = torch.export.load("m.pt2").module(), onnxruntime.InferenceSession("m.onnx")
for count in 1, 3:
    batch = x[:count]
    found = program(torch.from_numpy(batch)).detach(), session.run(None, {"inputs": batch})[0]
    np.save(f"found{count}.npy", np.stack(found))
assert "coarsefine" not in sys.modules
"""


def raw(files):
    return np.stack([np.atleast_3d(Image.open(file)).transpose(2, 0, 1) for file in sorted(files)])


def test_classes_agree_with_the_command_and_with_the_exported_models(run, tmp_path):
    class_folders(tmp_path / "d")
    class_folders(tmp_path / "new", ["a"], count=3, size=(40, 48), seed=1)
    run(f"train d --own-scale {QUICK}")
    run("predict r new --out p.csv --probabilities")
    with (tmp_path / "p.csv").open() as file:
        rows = list(csv.DictReader(file))
    predictor, batch = cf.load("r"), raw(tmp_path.glob("new/a/*"))
    expected = [[float(row[name]) for name in predictor.class_names] for row in rows]
    for inputs in "new", batch, torch.from_numpy(batch):
        np.testing.assert_allclose(predictor(inputs, probabilities=True), expected, atol=2e-3)
        assert [predictor.class_names[n] for n in predictor(inputs)] == [r["class"] for r in rows]
    with pytest.raises(cf.CoarsefineError, match=r"sample\[None\]"):
        predictor(batch[0])

    np.save("x.npy", x := raw(tmp_path.glob("d/dark/*"))[:3].astype(np.float32))
    run("export r --out m.pt2"), run("export r --out m.onnx")
    assert "--overwrite" in run("export r --out m.pt2", status=2)
    subprocess.run([sys.executable, "-c", ALONE], check=True)
    for count in 1, 3:
        for found in torch.from_numpy(np.load(f"found{count}.npy")):
            torch.testing.assert_close(found.softmax(1), predictor(x[:count], probabilities=True))


@pytest.mark.parametrize("flags", ["", "--patch 16", "--size 12 16"])
def test_masks_agree_with_the_command(run, tmp_path, flags):
    mask_folders(tmp_path / "d", count=3)
    run(f"train d {flags} {QUICK}")
    run("predict r d/images --out masks"), run("predict r d/images --out soft --probabilities")
    predictor, batch = cf.load("r"), raw(tmp_path.glob("d/images/*"))
    assert np.array_equal(predictor(batch), raw(tmp_path.glob("masks/*"))[:, 0])
    soft = predictor("d/images", probabilities=True)
    assert torch.equal(soft.argmax(1), predictor(batch))
    np.testing.assert_allclose(soft[0], tifffile.imread("soft/0.tif"))


def test_a_restoration_agrees_with_the_command(run, tmp_path):
    [save(tmp_path / f"d/{n}.png", picture((20, 20), n)) for n in range(3)]
    run("train d --task denoise --steps 2 --method plain --evaluations 1 --out r")
    run("predict r d --out p")
    for inputs in "d", raw(tmp_path.glob("d/*")):
        assert np.array_equal(cf.load("r")(inputs), raw(tmp_path.glob("p/*")))
    with pytest.raises(cf.CoarsefineError, match="for classes and masks"):
        cf.load("r")("d", probabilities=True)


def test_a_model_of_ones_own_is_given_the_weights(tmp_path):
    inputs, labels = bright_or_dark(8)
    fit(model := pooled(), (inputs, labels), steps=2, out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="instance as model"):
        cf.load(tmp_path)
    predictor = cf.load(tmp_path, model=pooled(seed=1), device="cpu")
    torch.testing.assert_close(predictor(inputs, True), model.eval()(inputs).softmax(1))
    assert not predictor.model.training
