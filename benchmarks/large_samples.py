"""Memory and the time to the first step as samples and data sets grow.

The data are sparse files with a little written in each sample, so a terabyte takes no disk.
It needs Linux, whose /proc gives a process's memory, and nibabel.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from numpy.lib.format import open_memmap

from benchmarks.run_setup import MissingRequirementError, Setup

SMALL_UNET = '--model-options={"widths": [4, 8]}'
VOLUMES = {
    "8 of 256³": (8, 256),
    "ten times the samples": (80, 256),
    "ten times their size": (8, 552),
    "a terabyte": (200, 1000),
}
PARTS = ("training", "predicting")


def own_bytes(pid: int) -> int:
    """Return resident memory, less the pages of files, which the system can take back."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def measured(folder: Path, *arguments: object) -> dict[str, float]:
    """Run a command. Return its seconds, and its peak memory without and with pages of files."""
    command = [sys.executable, "-m", "coarsefine", *map(str, arguments)]
    start, own = time.perf_counter(), 0
    environment = os.environ | {"COARSEFINE_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, stdout=sys.stderr, env=environment) as run:
        while (ended := os.wait4(run.pid, os.WNOHANG))[0] == 0:
            own = max(own, own_bytes(run.pid))
            time.sleep(0.02)
    if ended[1]:
        sys.exit(f"{command} failed.")
    seconds = round(time.perf_counter() - start, 1)
    return {"seconds": seconds, "own_gb": own / 1e9, "resident_gb": ended[2].ru_maxrss / 1e6}


def volumes(folder: Path, count: int, edge: int) -> Path:
    """Write sparse volumes with a small cube each to train on, and a small one to validate on."""
    for split, samples, size in ("train", count, edge), ("val", 1, min(edge, 64)):
        for side, dtype in ("images", np.float32), ("masks", np.uint8):
            (folder / split / side).mkdir(parents=True)
            for number in range(samples):
                cells = open_memmap(
                    folder / split / side / f"{number}.npy", "w+", dtype, (size,) * 3
                )
                cells[(slice(size // 2, size // 2 + 16),) * 3] = 1
    return folder


def training(folder: Path, count: int, edge: int, steps: int) -> dict[str, float]:
    data = volumes(folder / "data", count, edge)
    options = "--patch=32", f"--steps={steps}", "--evaluations=1", SMALL_UNET, "--overwrite"
    found = {"data_gb": count * edge**3 * 5 / 1e9}
    for start in "cold", "warm":
        found |= measured(folder, "train", data, f"--out={folder / 'run'}", *options)
        summary = json.loads((folder / "run/summary.json").read_text())
        found[f"{start}_start"] = summary["off_the_clock"]["reading"] + summary["phases"]["probing"]
    return found | {"dice": summary["metrics"]["dice"]}


def predicting(folder: Path, volume_edge: int, image_edge: int) -> dict[str, dict[str, float]]:
    """Predict for a NIfTI volume of floats, and for a colour TIFF in tiles."""
    rng, found, block = np.random.default_rng(0), {}, min(volume_edge, 64)
    for dims, name, shape in (3, "a.nii", (block,) * 3), (2, "a.tif", (256, 256, 3)):
        x = rng.integers(255, size=(4, *shape), dtype=np.uint8)
        np.savez(folder / "data.npz", x=x, y=x[..., 0] // 128 if dims == 2 else x // 128)
        run = folder / f"run{dims}"
        measured(folder, "train", folder / "data.npz", f"--out={run}", "--steps=2", SMALL_UNET)
        if dims == 3:
            cells = np.tile(x[0].astype(np.float32), (volume_edge // block,) * 3)
            nibabel.save(nibabel.Nifti1Image(cells, np.eye(4)), folder / name)
        else:
            options = {"shape": (image_edge, image_edge, 3), "dtype": np.uint8, "tile": (256, 256)}
            tifffile.imwrite(
                folder / name, (x[0] for _ in range(math.ceil(image_edge / 256) ** 2)), **options
            )
        found[name] = measured(folder, "predict", run, folder / name, f"--out={folder / 'masks'}")
    return found


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)


def run(setup: Setup, args: Namespace) -> dict:
    if sys.platform != "linux":
        raise MissingRequirementError("Linux")
    found = {}
    if "training" in args.parts:
        for title, size in setup.size(VOLUMES, tiny={"2 of 40³": (2, 40)}).items():
            with tempfile.TemporaryDirectory() as scratch:
                found[title] = training(Path(scratch), *size, setup.size(50, tiny=2))
    if "predicting" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            found |= predicting(Path(scratch), *setup.size((512, 20_000), tiny=(16, 300)))
    return found
