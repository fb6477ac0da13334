"""The time of everything but training: starting, each command and function, and predicting.

Each ratio compares two things that were timed in turns, on one thread. It needs Linux.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import nibabel
import numpy as np
import torch
from monai.inferers import sliding_window_inference

import coarsefine as cf
from benchmarks import internals
from benchmarks.run_setup import Setup

PARTS = ("start", "commands", "predicting")
INPUTS = {"small": "mnist_subset.npz", "large": "atrium"}
ONE_STEP = """
import sys, torch
from torch import nn
model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
)
inputs, labels = torch.randn(32, 1, 32, 32), torch.arange(32) % 2
if sys.argv[1] == "fit":
    import coarsefine
    coarsefine.fit(model, (inputs, labels), steps=1)
else:
    optimizer = torch.optim.AdamW(model.parameters())
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)


def run(setup: Setup, args: Namespace) -> dict:
    torch.set_num_threads(1)
    found = {}
    if "start" in args.parts:
        ways = {way: partial(_python, "-c", ONE_STEP, way) for way in ("bare", "fit")}
        found["start"] = _in_turns(ways, setup.size(5, tiny=1))
    with tempfile.TemporaryDirectory() as scratch:
        folder, budget = Path(scratch), setup.size("--seconds=60", tiny="--steps=2")
        for size in setup.size(INPUTS, tiny=["large"]):
            data, out = setup.dataset(INPUTS[size]), folder / size
            train = "train", data, budget, f"--out={out}", "--threads=1"
            if "commands" in args.parts:
                found[size] = _commands(setup, train, data, out)
            elif size == "large" and "predicting" in args.parts:
                internals.command(list(map(str, train)))
        if "predicting" in args.parts:
            found["predicting"] = _predicting(setup, folder / "large", setup.dataset("atrium"))
    return found


def _commands(setup: Setup, train: tuple, data: Path, out: Path) -> dict[str, float]:
    """Return each command's and function's seconds, with an empty cache at first."""
    inputs = [data / "val" / "images"] if data.is_dir() else [data, "--input-key=x_test"]
    predictions = out.with_suffix("" if data.is_dir() else ".csv").with_stem("predictions")
    commands = [
        ("--help",),
        ("inspect", data),
        ("plan", data, train[2], "--threads=1"),
        train,
        ("evaluate", out, data),
        ("predict", out, *inputs, f"--out={predictions}"),
        ("export", out, f"--out={out.with_suffix('.pt2')}"),
        ("cache", data),
    ]
    cache = {"COARSEFINE_CACHE": str(out.with_name("cache"))}
    found = {
        words[0]: _seconds(partial(_python, "-m", "coarsefine", *words, **cache))
        for words in setup.size(commands, tiny=[train])
    }
    summary = json.loads((out / "summary.json").read_text())
    found["evaluation's share of train"] = summary["off_the_clock"]["evaluation"] / found["train"]
    found["cf.load"] = _seconds(partial(cf.load, out))
    found["cf.evaluate"] = _seconds(partial(cf.evaluate, cf.load(out), data))
    return {name: round(value, 3) for name, value in found.items()}


def _predicting(setup: Setup, run_folder: Path, data: Path) -> dict:
    """Predict one volume, and one of many mirrored copies of it, which is too large for a pass."""
    image, mask = (
        np.asarray(nibabel.load(min(side.iterdir())).dataobj)
        for side in sorted((data / "val").iterdir())
    )
    volume, predictor = torch.from_numpy(image.astype(np.float32))[None, None], cf.load(run_folder)
    with torch.no_grad():
        ways = {"one pass": partial(predictor.model, volume), "ours": partial(predictor, volume)}
        found = {"in memory": _in_turns(ways, setup.size(7, tiny=1))}
    copies, large = setup.size(3, tiny=2), {}
    for way in "ours", "monai", "monai, large windows":
        parts = way, run_folder, image, mask, copies
        if setup.tiny:
            large[way] = _large_volume(*parts)
            continue
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # For its own peak memory.
            large[way] = process.submit(_large_volume, *parts).result()
    return found | {"too large": large}


def _large_volume(way: str, run_folder: Path, image, mask, copies: int) -> dict[str, float]:
    torch.set_num_threads(1)
    padding = [(0, (copies - 1) * edge) for edge in image.shape]
    image, mask = (torch.from_numpy(np.pad(x, padding, "symmetric")) for x in (image, mask))
    volume, predictor = image.float()[None, None], cf.load(run_folder)
    window = predictor.trained.data.input_shape[1:]
    if way == "monai, large windows":  # About as many cells as ours have.
        window = [round(2 * edge) for edge in window]
    start = time.perf_counter()
    if way == "ours":
        labels = predictor(volume)[0]
    else:
        with torch.no_grad():
            inputs = internals.as_model_inputs(predictor, volume)
            scores = sliding_window_inference(inputs, window, 1, predictor.model, mode="gaussian")
        labels = scores[0].max(0).indices
    seconds = time.perf_counter() - start
    peak_gb = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6
    predicted, true = labels > 0, mask > 0
    dice = 2 * (predicted & true).sum() / (predicted.sum() + true.sum())
    return {"seconds": round(seconds, 2), "dice": round(float(dice), 4), "peak_gb": peak_gb}


def _python(*arguments: object, **variables: str) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _in_turns(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return the median seconds of two ways, and of the second's over the first's."""
    times = [[_seconds(way) for way in ways.values()] for _ in range(rounds)]
    medians = (round(median(column), 3) for column in zip(*times, strict=True))
    ratio = median(second / first for first, second in times)
    return dict(zip(ways, medians, strict=True)) | {"ratio": round(ratio, 2)}
