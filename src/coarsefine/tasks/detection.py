"""Mean average precision of boxes in 2D, as the COCO benchmark's own library computes it."""

import io
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.errors import warn
from coarsefine.grids.coordinates import box_edges
from coarsefine.grids.resample import is_integer
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.metrics import Metrics, RunningMetric

FIELDS = "boxes", "scores", "labels"
"""What a detector returns for each image, as torchvision's do."""
NAMES = "map", "map_50", "map_75"
Object = dict[str, Any]
"""An annotation in COCO's format."""
LABEL_NAMES = re.compile("label|class|cls|categor")


def detection_metrics(predictions: Any, batch: Batch) -> Metrics:
    """Return the usual metrics, if the model's `predictions` for a batch allow them."""
    are_listed = isinstance(predictions, list | tuple) and len(predictions) == len(batch)
    first = predictions[0] if are_listed else None
    if not (isinstance(first, Mapping) and first.keys() >= {*FIELDS} and len(batch.grid) == 2):
        return Metrics({})
    if find_spec("pycocotools") is None:
        warn("Mean average precision is left out. For it, run 'pip install pycocotools'.")
        return Metrics({})
    return Metrics({"map": MeanAveragePrecision()})


class Objects(NamedTuple):
    boxes: Any
    labels: Tensor | None
    crowds: Tensor | None
    """COCO's mark on a box around many objects, in which a detection is neither right nor wrong."""


def objects_in(sample: Batch) -> Objects:
    """Return the boxes of a batch of one, and the whole numbers beside them that label them."""
    parts = list(zip(sample.entries, sample.tensors, strict=True))
    boxes = next(x for entry, x in parts if entry.kind == "boxes").flatten(0, -2)
    whole = {
        entry.name.lower(): x.flatten()
        for entry, x in parts
        if entry.kind == "other" and is_integer(x) and x.numel() == len(boxes)
        if entry.objects is not None or (not entry.is_ragged and x.ndim > 1)
    }
    crowds = whole.pop("iscrowd", None)
    named = [x for name, x in whole.items() if LABEL_NAMES.search(name)]
    labels = next(iter(named or [x for name, x in whole.items() if "id" not in name]), None)
    real = (box_edges(boxes, len(sample.grid)) > 0).all(1)  # The others are padding.
    return Objects(*(None if x is None else x[real] for x in (boxes, labels, crowds)))


class MeanAveragePrecision(RunningMetric):
    """`map` is the mean over overlaps of 0.5 to 0.95, and `map_50` and `map_75` are at one each.

    With no labels beside the boxes, all are of one class.
    """

    def __init__(self) -> None:
        self._images: list[tuple[list[Object], list[Object]]] = []
        """Each image's true and found objects."""

    def update(self, predictions: Sequence[Mapping[str, Tensor]], truth: Batch) -> None:
        for predicted, sample in zip(predictions, truth.samples(), strict=True):
            (boxes, labels, crowds), found = objects_in(sample), [predicted[x] for x in FIELDS]
            if labels is None:
                labels, found[2] = torch.zeros(len(boxes)), torch.zeros_like(found[2])
            true = _objects(boxes, torch.ones(len(boxes)), labels)
            for one, is_crowd in zip(true, [] if crowds is None else crowds.tolist(), strict=False):
                one["iscrowd"] = int(is_crowd)
            self._images.append((true, _objects(*found)))

    def compute(self, group: ProcessGroup) -> dict[str, float]:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        images = [image for of_rank in group.all_gather(self._images) for image in of_rank]
        true, found = (
            [one | {"image_id": number} for number, pair in enumerate(images) for one in pair[side]]
            for side in (0, 1)
        )
        if not (true and found):
            return dict.fromkeys(NAMES, 0.0)
        with redirect_stdout(io.StringIO()):
            sets = COCO(), COCO()
            for coco, objects in zip(sets, (true, found), strict=True):
                coco.dataset = {
                    "images": [{"id": number} for number in range(len(images))],
                    "categories": [{"id": n} for n in {one["category_id"] for one in true}],
                    "annotations": [one | {"id": n} for n, one in enumerate(objects, 1)],
                }
                coco.createIndex()
            evaluation = COCOeval(*sets, "bbox")
            # Only the figures over all sizes are reported.
            evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e12]], ["all"]
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return dict(zip(NAMES, evaluation.stats.tolist(), strict=False))


def _objects(boxes: Tensor, scores: Tensor, labels: Tensor) -> list[Object]:
    rows = zip(boxes[..., :4].tolist(), scores.tolist(), labels.tolist(), strict=True)
    return [
        {
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": score,
            "iscrowd": 0,
        }
        for (left, top, right, bottom), score, label in rows
    ]
