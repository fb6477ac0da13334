"""The detection workload, with the network and the step of the example."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image

import coarsefine as cf
from benchmarks import internals
from examples import detector

CELLS = "RBC", "WBC", "Platelets"


def blood(path: Path) -> internals.Loaded:
    """Detection on BCCD, in the layout of PASCAL VOC. Its split `test` validates."""
    splits = (path / "ImageSets/Main" / f"{split}.txt" for split in ("trainval", "test"))
    train, val = ([_with_boxes(path, name) for name in f.read_text().split()] for f in splits)
    options = {"step": detector.step, "augment": cf.Augment(flip=(0, 1))}
    return internals.python_workload(partial(detector.Detector, len(CELLS)), train, val, **options)


def _with_boxes(path: Path, name: str) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    rows = [
        [int(one.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")]
        + [CELLS.index(one.findtext("name"))]
        for one in ElementTree.parse(path / "Annotations" / f"{name}.xml").iter("object")
    ]
    table = torch.tensor([row for row in rows if row[0] < row[2]])  # Two boxes are points.
    image = torch.from_numpy(np.array(Image.open(path / "JPEGImages" / f"{name}.jpg")))
    return image.movedim(-1, 0), {"boxes": table[:, :4].float(), "labels": table[:, 4]}
