"""Reading class folders of many small pictures, against a bare pool of processes that decode them.

The bare pool lists the files, decodes each with Pillow and stacks the results. coarsefine also
finds the layout, checks the files, hashes each sample, draws a split, and fills an empty cache.
"""

import os
import resource
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.internals import ReadOptions, Store, load_data
from benchmarks.run_setup import Setup

EDGE, CLASSES, WORKERS = 32, 10, 2


def add_arguments(parser) -> None:
    parser.add_argument("--files", type=int, default=100_000, help="of each format")


def run(setup: Setup, args) -> dict:
    count, figures = setup.size(args.files, tiny=40), {}
    for suffix in ("png", "jpg"):
        with tempfile.TemporaryDirectory() as scratch:
            write_pictures(data := Path(scratch, "data"), count, suffix)
            rounds = [race(data, Path(scratch, f"cache{seed}")) for seed in setup.seeds]
        figures[suffix] = {name: median(one[name] for one in rounds) for name in rounds[0]}
    return {"files": count, **figures}


def write_pictures(folder: Path, count: int, suffix: str) -> None:
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / f"class{label}").mkdir(parents=True)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((EDGE, EDGE)).save(folder / f"class{number % CLASSES}" / f"{number}.{suffix}")


def race(data: Path, cache: Path) -> dict:
    def read():
        return load_data(data, ReadOptions(), Store(folder=str(cache), disk_gb=10))

    bare, first, again = timed(lambda: bare_pool(data)), timed(read), timed(read)
    return {
        "bare_seconds": bare[0],
        "bare_cpu_seconds": bare[1],
        "ratio": first[0] / bare[0],
        "cpu_ratio": first[1] / bare[1],
        "cached_ratio": again[0] / bare[0],
    }


def timed(work) -> tuple[float, float]:
    """Return the seconds on the clock, and those of the CPU with all child processes."""

    def now() -> np.ndarray:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = time.process_time() + children.ru_utime + children.ru_stime
        return np.array([time.perf_counter(), cpu])

    start = now()
    work()
    return tuple((now() - start).tolist())


def bare_pool(data: Path) -> np.ndarray:
    files = sorted(file.path for folder in os.scandir(data) for file in os.scandir(folder))
    with get_context("fork").Pool(WORKERS) as pool:
        decoded = pool.map(decode, files, 256)
        pool.close()
        pool.join()
    return np.stack(decoded)


def decode(path: str) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image)
