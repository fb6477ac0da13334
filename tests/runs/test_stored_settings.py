"""On resuming, an option that is left out is the stored one, and one that differs is refused."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    bright_or_dark,
    class_folders,
    dense,
    events,
    fit,
    flat,
    mask_folders,
    read,
    save,
    waves,
    weights,
)
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.config.options import from_values
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import TrainConfig
from coarsefine.data.standardise import Standardiser
from coarsefine.runs.migrations.checkpoints import migrate
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.training.preparation import TrainingData

DATA = bright_or_dark()
SETTINGS = {
    "method": cf.Progressive([2], shares=[1, 3]),
    "steps": 12,
    "batch_size": 4,
    "accumulate": 2,
    "lr": 0.02,
    "weight_decay": 0.2,
    "label_smoothing": 0.1,
    "augment": cf.Augment(shift=0.25),
    "seed": 3,
    "stop_at": {"accuracy": 2},
}


class Stop(Exception):
    pass


def begin(model, *data, **options):
    """Leaves a run that has stopped at its first evaluation."""

    def stop(event):
        if event["event"] == "evaluation":
            raise Stop

    with pytest.raises(Stop):
        fit(model, *data, callbacks=[stop], evaluations=2, checkpoint_seconds=0, **options)


@pytest.mark.parametrize("given", [{}, {"method": "progressive"}, SETTINGS])
def test_options_that_are_left_out_are_the_stored_ones(given, tmp_path):
    fit(unbroken := flat(), DATA, DATA, **SETTINGS)
    begin(flat(), DATA, DATA, out=tmp_path, **SETTINGS)
    fit(resumed := flat(seed=1), DATA, DATA, out=tmp_path, resume=True, **given)
    assert events(tmp_path, "resume")[0]["step"] == 5
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 0}, "seed"),
        ({"method": "auto"}, "method"),
        ({"method": cf.Progressive([2])}, "method's shares"),
        ({"accumulate": 1}, "accumulate"),
        ({"batch_size": 8}, "batch_size"),
        ({"weight_decay": 0.05}, "optimizer's weight_decay"),
        ({"label_smoothing": 0}, "label_smoothing"),
        ({"augment": cf.Augment()}, "Augment"),
        ({"stop_at": 2}, "stop_at"),
        ({"epochs": 12}, "budget"),
    ],
)
def test_an_option_that_is_given_is_never_replaced(change, name, tmp_path):
    """Not even where its value is the default."""
    begin(flat(), DATA, DATA, out=tmp_path, **SETTINGS)
    with pytest.raises(cf.CoarsefineError, match=f"its {name} was"):
        fit(flat(), DATA, DATA, out=tmp_path, resume=True, **change)


def test_a_loader_with_another_batch_size_is_refused(tmp_path):
    begin(flat(), DataLoader(TensorDataset(*DATA), 4), DATA, steps=8, out=tmp_path)
    with pytest.raises(cf.CoarsefineError, match="its batch_size was 4, and is now 6"):
        fit(flat(), DataLoader(TensorDataset(*DATA), 6), DATA, out=tmp_path, resume=True)


def test_a_restoration_goes_on_with_its_stored_corruption(tmp_path):
    how = {"task": cf.Restoration("deblur", blur=1, noise=0.2), "steps": 8}
    fit(unbroken := dense(outputs=1), waves(), waves(4), **how)
    begin(dense(outputs=1), waves(), waves(4), out=tmp_path, **how)
    with pytest.raises(cf.CoarsefineError, match="its corruption was"):
        other = cf.Restoration("deblur", noise=0.1)
        fit(dense(outputs=1), waves(), waves(4), out=tmp_path, resume=True, task=other)
    fit(resumed := dense(outputs=1), waves(), waves(4), out=tmp_path, resume=True)
    assert_same(weights(resumed), weights(unbroken))


def photos(root):
    for number in range(6):
        save(
            root / f"{number}.png", (127 * waves(1, (300, 150), number)[0, 0] + 128).byte().numpy()
        )
    return root


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (class_folders, {"size": [16, 24]}),
        (class_folders, {"own_scale": True}),
        (mask_folders, {}),
        (lambda root: mask_folders(root, foreground=255), {}),
        (photos, {"task": "inpaint", "patch": [40], "hole": 7}),
        (photos, {"task": "super-resolve", "patch": [40], "scale": 4}),
        (photos, {"task": "super-resolve", "patch": [40], "scale": 3}),
    ],
)
def test_the_stored_record_reads_the_data_as_it_was_read(make, options, tmp_path):
    first = read(make(tmp_path), **options)
    again = read(tmp_path, **first.options)
    assert again.description == first.description
    np.testing.assert_equal((again.train, again.val), (first.train, first.val))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("None", None),
        ("2", 2.0),
        ("{'a': 0.5}", {"a": 0.5}),
        ("OrderedDict([('a', 1e-05), ('b c', 2)])", {"a": 1e-5, "b c": 2}),
        ("{'a': np.float64(0.5)}", {"a": 0.5}),
    ],
)
def test_format_2_has_its_stop_at_migrated(text, value):
    path = Path(__file__).parents[1] / "fixtures/run-1/unfinished/checkpoint.pt"
    state = torch.load(path)
    assert state["format_version"] == 2
    state["identity"]["stop_at"] = text
    assert migrate(state, path)["run"]["options"]["stop_at"] == value


@pytest.mark.parametrize(("version", "message"), [(1, "development version"), (99, "newer")])
def test_a_format_that_was_never_released_is_refused(version, message, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-1/unfinished", tmp_path / "run")
    file = tmp_path / "run/checkpoint.pt"
    torch.save(torch.load(file) | {"format_version": version}, file)
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(flat(), DATA, out=tmp_path / "run", resume=True)


def test_a_run_from_before_an_option_existed_has_its_default(tmp_path):
    begin(flat(), DATA, DATA, steps=8, out=tmp_path)
    state = torch.load(tmp_path / "checkpoint.pt")
    del state["run"]["options"]["seed"]
    torch.save(state, tmp_path / "checkpoint.pt")
    with pytest.raises(cf.CoarsefineError, match="its seed was 0, and is now 1"):
        fit(flat(), DATA, DATA, out=tmp_path, resume=True, seed=1)
    assert fit(flat(), DATA, DATA, out=tmp_path, resume=True).steps == 8


def head_at_ten_times(parameters, lr):
    *body, last = parameters
    return torch.optim.Adam([{"params": body}, {"params": [last], "lr": 10 * lr}], lr)


@dataclass(frozen=True)
class Noisy(cf.Augment):
    deviation: float = 0.1


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"optimizer": head_at_ten_times}, "optimizer"),
        ({"augment": Noisy()}, "Augment"),
    ],
)
def test_what_cannot_be_stored_must_be_given_again(given, name, tmp_path):
    fit(unbroken := flat(), DATA, DATA, steps=8, **given)
    begin(flat(), DATA, DATA, steps=8, out=tmp_path, **given)
    with pytest.raises(cf.CoarsefineError, match=f"its {name} was"):
        fit(flat(), DATA, DATA, out=tmp_path, resume=True)
    fit(resumed := flat(), DATA, DATA, out=tmp_path, resume=True, **given)
    assert_same(weights(resumed), weights(unbroken))


def test_a_resumed_run_is_evaluated_as_often_and_tuned_as_it_was(tmp_path):
    """When the model is evaluated decides which one `keep="best"` returns."""
    begin(flat(), DATA, DATA, steps=8, out=tmp_path, tuning=cf.Tuning(threads=2))
    run = cf.fit(flat(), DATA, DATA, out=tmp_path, resume=True, progress=False)
    assert len(events(tmp_path, "evaluation")) == 2 and run.summary["threads"] == 2


def test_the_checkpoint_alone_resumes_a_run_of_the_command(run, tmp_path):
    class_folders(tmp_path / "data")
    options = "--steps 2 --size 16 --val-fraction 0.4 --no-flip --model-options.widths=[2,4]"
    run(f"train data --out r {options}")
    (tmp_path / "r/config.yaml").unlink()
    assert "already finished" in run("train data --out r --resume")
    assert "its Augment was" in run("train data --out r --resume --flip", 2)
    assert "its task was classify" in run("train data --out r --resume --task regress", 2)


def test_a_run_starts_from_another_network_than_the_default_with_its_options(run, tmp_path):
    class_folders(tmp_path / "data", size=(8, 8))
    flags = "--steps 1 --method plain --model-options.depth=8"
    run(f"train data --out a --model cifar-resnet {flags}")
    run(f"train data --out b --init-from a {flags}")
    assert json.loads((tmp_path / "b/summary.json").read_text())["model"]["name"] == "cifar-resnet"


def test_a_standardisation_from_outside_the_readers_is_recorded(tmp_path):
    """The demo trains so, and its model must get standardised inputs when it is loaded."""
    data = TrainingData(DATA, standardiser=Standardiser((0.5,), (2.0,)))
    with RunOutput(TrainConfig(steps=1, out=tmp_path, progress=False)) as output:
        recorded = train_model(flat(), data, output.resolved_config(), output).summary["data"]
    assert (recorded["input_mean"], recorded["input_std"]) == ([0.5], [2.0])


@pytest.mark.filterwarnings("ignore:The cells of")
def test_volumes_from_before_resampling_are_still_padded(tmp_path):
    for number, (edge, spacing) in enumerate([(6, 1.0), (8, 2.0), (8, 1.0)]):
        for folder, value in ("imagesTr", 9 + number), ("labelsTr", 1):
            (tmp_path / folder).mkdir(exist_ok=True)
            cells = np.full((edge, 8, 8), value, np.int16)
            cells[:, -1] = 0
            image = nibabel.Nifti1Image(cells, np.diag([spacing, 1, 1, 1]))
            nibabel.save(image, tmp_path / folder / f"{number}.nii")
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "ignore": 1}}')
    path = Path(__file__).parents[1] / "fixtures/run-1/unfinished/checkpoint.pt"
    state = torch.load(path)
    data = state["events"][0]["data"]
    data |= {"input_shape": [1, 8, 8, 8], "task": data["task"] | {"kind": "segment"}}
    options = migrate(state, path)["run"]["options"] | {"val_fraction": 0}
    loaded = read(tmp_path, **asdict(from_values(ReadOptions, options)))
    inputs, task = loaded.train[0], loaded.description.task
    assert (task.classes, task.ignored) == (2, 255)  # The padding, and not the label 1.
    assert inputs[:, 0, :, 0, 0].tolist() == [[0, *[9] * 6, 0], [10] * 8, [11] * 8]
