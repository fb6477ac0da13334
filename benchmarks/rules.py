"""The defaults with and without each rule of the planner, on data that it was not made on.

It prints the stored runs. With --data it first makes those that are missing.
"""

import math
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import coarsefine as cf
from benchmarks import internals
from benchmarks.records import StoredRuns, markdown_table
from benchmarks.run_setup import SEEDS, Setup
from benchmarks.scoreboard.workloads import TINY_SECONDS


@dataclass(frozen=True)
class Trial:
    data: str
    metric: str
    without: dict
    """Values of the planner's constants that turn the rule off."""
    options: dict = field(default_factory=dict)
    seconds: float = 20
    derive: Callable[[Path, Path], Path] | None = None
    """Writes a variant of the data set into a folder, and returns its path."""


def with_outlines(source: Path, folder: Path) -> Path:
    """Copy a data set of masks, with class 3 on the cells to either side of a class's border."""
    for path in source.glob("*/masks/*"):
        mask = torch.tensor(np.array(Image.open(path)))[None]
        most, least = (sign * F.max_pool2d(sign * mask.float(), 3, 1, 1) for sign in (1, -1))
        (target := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask.masked_fill(most != least, 3)[0].numpy()).save(target)
    for images in source.glob("*/images"):
        (folder / images.relative_to(source)).symlink_to(images.resolve())
    return folder


def with_mean_targets(source: Path, folder: Path) -> Path:
    """Copy a data set of fields, with the mean of each field as its target."""
    arrays = dict(np.load(source))
    means = {name: arrays[name].mean((2, 3)) for name in ("y_train", "y_val")}
    np.savez(folder / source.name, **arrays | means)
    return folder / source.name


SHALLOW = {"model_options": {"widths": [16, 32, 64]}}
WIDE_DENOISER = {"task": "denoise", "model_options": {"widths": [64, 128, 256]}}
OWN_RESNET = {"model": "benchmarks.networks:monai_resnet", "resolution": "auto"}
ON_PATCHES = {"model": "benchmarks.networks:monai_unet", "patch": [256]}
INSTANCE_NORM = ON_PATCHES | {"resolution": "auto"}
TRIALS = {
    "ladder": Trial("flowers", "accuracy", {"LADDER": ((1, 1),)}, {"size": [320]}),
    "short-ladder": Trial(
        "flowers", "accuracy", {"LADDER_SAMPLES": 0}, {"size": [320], "resolution": "full"}
    ),
    "short-ladder-volumes": Trial(
        "boxes64.h5", "mse", {"LADDER_SAMPLES": 0}, {"model": "cosmoflow"}, seconds=60
    ),
    "coarse-batch": Trial(
        "flowers", "accuracy", {"COARSE_BATCH": 0}, {"size": [320], "resolution": "full"}, 8
    ),
    "coarse-end": Trial("imagenette224", "accuracy", {"ENOUGH_SAMPLES": 0}, OWN_RESNET),
    "refitting": Trial("boxes.h5", "mse", {"REFIT_STEPS": 0}, seconds=30),
    "refitting-means": Trial("darcy.npz", "mse", {"REFIT_STEPS": 0}, derive=with_mean_targets),
    "small-saving": Trial("traces.h5", "mse", {"AMPLE_GAIN": 0}, {"model": "neuron-inverter"}),
    "shared-layout": Trial("camvid", "mean_iou", {"SHARED_LAYOUT": math.inf}, {"ignore_index": 11}),
    "whole-view": Trial(
        "camvid", "mean_iou", {"WHOLE_VIEW": 0}, {"ignore_index": 11, "size": [288, 384]}
    ),
    "least-view": Trial("weeds", "mean_iou", {"LEAST_VIEW": 0}, SHALLOW, derive=with_outlines),
    "thin-classes": Trial("weeds", "mean_iou", {"KEPT_BY_THIN": 0}, SHALLOW, derive=with_outlines),
    "short-restoration": Trial("photos", "psnr", {"RESTORING_STEPS": 1e-6}, WIDE_DENOISER, 10),
    "larger-end": Trial("weeds", "mean_iou", {"WHOLE_SHARE": 1e-6}, INSTANCE_NORM),
    "larger-end-nuclei": Trial("nuclei", "dice", {"WHOLE_SHARE": 1e-6}, ON_PATCHES),
}
ARMS = ("with", "without")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rules", nargs="+", choices=TRIALS, default=list(TRIALS))


def one_run(trial: Trial, work: internals.Loaded, arm: str, seed: int, seconds: float) -> dict:
    turned_off = patch.multiple(internals.planner_constants, **trial.without)
    with turned_off if arm == "without" else nullcontext():
        run = internals.train(work, seed, seconds=seconds, tuning=cf.Tuning(threads=1))
    stages = ", ".join(map(stage_text, run.summary["stages"]))
    return {"quality": float(f"{run.metrics[trial.metric]:.4g}"), "stages": stages}


def stage_text(stage: dict) -> str:
    shapes = ("×".join(map(str, stage[part])) for part in ("window", "grid") if stage[part])
    return f"{stage['steps']} steps on {' of '.join(shapes)}"


def run(setup: Setup, args: Namespace) -> dict:
    stored = StoredRuns(setup.results / "rules.json")
    for name in args.rules if setup.data else ():
        trial = TRIALS[name]
        seconds, path = setup.size(trial.seconds, tiny=TINY_SECONDS), setup.dataset(trial.data)
        with tempfile.TemporaryDirectory() as scratch:
            path = trial.derive(path, Path(scratch)) if trial.derive else path
            work = internals.load_workload(path, **trial.options)
            for seed in setup.seeds:
                for arm in ARMS:
                    stored.once(key(name, arm, seed), one_run, trial, work, arm, seed, seconds)
    return stored.runs


def key(rule: str, arm: str, seed: int) -> str:
    return f"{arm} {rule}, seed {seed}"


def markdown(found: dict) -> str:
    def cell(rule: str, arm: str) -> str:
        values = [found[name]["quality"] for s in SEEDS if (name := key(rule, arm, s)) in found]
        if not values:
            return "not run"
        return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    rows = [
        [name, f"{trial.data}, {trial.metric}", *(cell(name, arm) for arm in ARMS)]
        for name, trial in TRIALS.items()
    ]
    return markdown_table(["Rule", "Data", "With it", "Without it"], rows)
