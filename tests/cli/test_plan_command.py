import json

import nibabel
import numpy as np
import pytest
from helpers import bright_or_dark, events, waves

SMALL = "evaluations: 1\nmodel_options: {widths: [4, 4]}"


@pytest.mark.parametrize("method", ["auto", "mrmf", "full-multiscale", "layer-parallel"])
@pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning")
def test_plan_shows_what_train_then_does(run, tmp_path, method):
    x, y = bright_or_dark(16, (32, 16))
    np.savez("d.npz", x=x, y=y)
    (tmp_path / "c.yaml").write_text(f"steps: 30\nmethod: {method}\nbatch_size: 4\n{SMALL}")
    planned = json.loads(run("plan d.npz --config c.yaml --json"))["stages"]
    assert "A step" in run("plan d.npz --config c.yaml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "d.npz"]
    run("train d.npz --config c.yaml --out r")
    [start] = events(tmp_path / "r", "start")
    assert [one["stage"]["level"] for one in planned] == [s["level"] for s in start["plan"]]
    assert sum(one["steps"] for one in planned) == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    "method",
    ["{name: mrmf, fusions: 2}", "{name: mge, levels: 3}", "{name: progressive, factors: [4, 1]}"],
)
def test_every_method_coarsens_thick_slices_last(run, tmp_path, method):
    for number in range(8):
        cells = np.random.default_rng(number).normal(number % 2, 1, (32, 32, 16)).astype("float32")
        (folder := tmp_path / "d" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(cells, np.diag([1, 1, 4, 1])), folder / f"{number}.nii")
    (tmp_path / "c.yaml").write_text(f"steps: 30\nmethod: {method}\nbatch_size: 2\n{SMALL}")
    stages = [one["stage"] for one in json.loads(run("plan d --config c.yaml --json"))["stages"]]
    grids = {tuple(level["grid"]) for one in stages for level in (one["level"], *one["coarser"])}
    assert min(grids) == (8, 8, 16)


def test_plan_counts_the_activations_that_autograd_keeps(run, tmp_path):
    np.savez("d.npz", x=waves(40), y=waves(40, seed=1))
    layers = "nn.Conv2d(1, 8, 1), nn.Tanh(), nn.Conv2d(8, 1, 1)"
    (tmp_path / "own.py").write_text(f"from torch import nn\nm = lambda: nn.Sequential({layers})")
    line = "plan d.npz --model own.py:m --method plain --loss mse --steps 9 --batch-size 10 --json"
    [stage] = json.loads(run(line))["stages"]
    # The input, tanh's result, and the loss's two arguments.
    assert stage["activation_bytes"] == 10 * 32 * 32 * 4 * (1 + 8 + 2)
    assert stage["weight_bytes"] == 4 * 4 * (16 + 9)
