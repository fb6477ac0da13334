"""Writes the simulated data sets, and tiny stand-ins that have the layout of the public ones."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks.flows import flows
from benchmarks.internals import command

SPLITS = {"train": 16, "val": 4}


def _simulate(path: Path, *words: str) -> None:
    if status := command(["simulate", *words, f"--out={path}"]):
        raise SystemExit(status)


def boxes(path: Path, tiny: bool, count: int, edge: int) -> None:
    count, edge = (20, 16) if tiny else (count, edge)
    _simulate(path, "cosmology", f"--samples={count}", f"--edge={edge}")


def traces(path: Path, tiny: bool, count: int) -> None:
    if not tiny:
        _simulate(path, "neuron", f"--samples={count}", "--sampling-rate=8000")
        return
    # Simulating even one cell takes seconds, so these are noise in the simulator's layout.
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for split, size in SPLITS.items():
            file[f"{split}_frames"] = rng.normal(size=(size, 400, 3)).astype(np.float32)
            file[f"{split}_unitStar_par"] = rng.uniform(-1, 1, (size, 4)).astype(np.float32)


def darcy(path: Path, tiny: bool, edge: int) -> None:
    (x_train, y_train), (x_val, y_val) = flows(32 if tiny else edge, tiny)
    np.savez(path, x_train=x_train, y_train=y_train, x_val=x_val, y_val=y_val)


SIMULATIONS = {
    "boxes.h5": partial(boxes, count=2000, edge=32),
    "boxes64.h5": partial(boxes, count=1000, edge=64),
    "traces.h5": partial(traces, count=10_000),
    "traces100k.h5": partial(traces, count=100_000),
    "darcy.npz": partial(darcy, edge=128),
    "darcy256.npz": partial(darcy, edge=256),
}


def _save_image(cells: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(cells.astype(np.uint8)).save(path)


def _save_volume(cells: np.ndarray, path: Path) -> None:
    import nibabel

    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(cells.astype(np.uint8), np.eye(4)), path)


def class_folders(path: Path, shape: tuple[int, ...]) -> None:
    """Write dark and bright images, in a folder for each class."""
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for number in range(count):
            label = number % 2
            cells = rng.integers(128, size=shape) + 100 * label
            _save_image(cells, path / split / f"class{label}" / f"{number}.png")


def photos(path: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for number in range(count // 2):
            blocks = rng.integers(256, size=(16, 16, 3)).repeat(8, 0).repeat(8, 1)
            _save_image(blocks, path / split / f"{number}.png")


def mask_folders(path: Path, shape: tuple[int, ...], growth: int = 0) -> None:
    """Write images or volumes with three bands, and their masks. Every other one is longer."""
    rng = np.random.default_rng(0)
    save, suffix = (_save_image, "png") if len(shape) == 2 else (_save_volume, "nii")
    for split, count in SPLITS.items():
        for number in range(count // 2):
            length = shape[0] + growth * (number % 2)
            mask = np.indices((length, *shape[1:]))[0] * 3 // length
            image = 60 * mask + rng.integers(100, size=mask.shape)
            save(image, path / split / "images" / f"{number}.{suffix}")
            save(mask, path / split / "masks" / f"{number}.{suffix}")


def arrays(path: Path, shape: tuple[int, ...]) -> None:
    """Write low and high samples with their classes."""
    rng, found = np.random.default_rng(0), {}
    for split, count in {"train": 64, "val": 32}.items():
        found[f"y_{split}"] = labels = np.arange(count) % 2
        samples = [rng.integers(128, size=shape) + 100 * label for label in labels]
        found[f"x_{split}"] = np.stack(samples).astype(np.uint8)
    np.savez(path, **found)


def voc_boxes(path: Path) -> None:
    """Write images with one bright square each, in PASCAL VOC's layout."""
    sides = {"xmin": 8, "ymin": 8, "xmax": 40, "ymax": 40}
    box = "".join(f"<{name}>{value}</{name}>" for name, value in sides.items())
    for folder in "Annotations", "ImageSets/Main":
        (path / folder).mkdir(parents=True)
    for number in range(8):
        cells = np.random.default_rng(number).integers(100, size=(320, 320, 3))
        cells[8:40, 8:40] += 150
        _save_image(cells, path / "JPEGImages" / f"{number}.jpg")
        annotation = f"<a><object><name>RBC</name><bndbox>{box}</bndbox></object></a>"
        (path / "Annotations" / f"{number}.xml").write_text(annotation)
    (path / "ImageSets/Main/trainval.txt").write_text("0 1 2 3 4 5")
    (path / "ImageSets/Main/test.txt").write_text("6 7")


STAND_INS = {
    "blood": voc_boxes,
    "imagenette128": partial(class_folders, shape=(64, 64, 3)),
    "solar": partial(class_folders, shape=(64, 64)),
    "flowers": partial(class_folders, shape=(64, 64, 3)),
    "atrium": partial(mask_folders, shape=(32, 32, 16), growth=8),
    "photos": photos,
    "camvid": partial(mask_folders, shape=(32, 32)),
    "vessels": partial(mask_folders, shape=(48, 48)),
    "weeds": partial(mask_folders, shape=(48, 48)),
    "imagenette224": partial(class_folders, shape=(64, 64, 3)),
    "nuclei": partial(mask_folders, shape=(32, 32), growth=8),
    "heart": partial(mask_folders, shape=(32, 32, 8), growth=8),
    "hippocampus": partial(mask_folders, shape=(8, 8, 8), growth=4),
    "ecg.npz": partial(arrays, shape=(1, 512)),
    "cifar10_subset.npz": partial(arrays, shape=(16, 16, 3)),
    "mnist_subset.npz": partial(arrays, shape=(16, 16)),
}
