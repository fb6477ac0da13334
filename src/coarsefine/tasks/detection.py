"""Mean average precision of boxes in 2D, as the COCO benchmark's own library computes it."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from coarsefine.data.batch import Batch
from coarsefine.errors import warn
from coarsefine.runtime.distributed import world
from coarsefine.tasks.metrics import Metrics

FIELDS = "boxes", "scores", "labels"
"""What a detector returns for each image, as torchvision's do."""
LABEL_NAMES = "labels", "label", "classes", "class_labels"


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


def boxes_and_labels(sample: Batch) -> tuple[Tensor, Tensor | None]:
    """Return the boxes of a batch of one, a row for each, and their labels if it has any."""
    parts = list(zip(sample.entries, sample.tensors, strict=True))
    boxes = next(x for entry, x in parts if entry.kind == "boxes").flatten(0, -2)
    named = (x for entry, x in parts if entry.name in LABEL_NAMES and entry.kind == "other")
    return boxes, next((x.flatten() for x in named if x.numel() == len(boxes)), None)


class MeanAveragePrecision(Metric):
    """`map` is the mean over overlaps of 0.5 to 0.95, and `map_50` and `map_75` are at one each.

    With no labels beside the boxes, all are of one class.
    """

    higher_is_better = True
    found: list[Tensor]
    true: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        # A row has the number of its image, a box, a score and a label.
        self.add_state("found", [], "cat")
        self.add_state("true", [], "cat")
        self._images = 0

    def update(self, predictions: Sequence[Mapping[str, Tensor]], batch: Batch) -> None:
        rank, size = world().rank, world().size
        for predicted, sample in zip(predictions, batch.samples(), strict=True):
            boxes, labels = boxes_and_labels(sample)
            image, self._images = self._images * size + rank, self._images + 1
            found = [predicted[name] for name in FIELDS]
            if labels is None:
                labels, found[2] = boxes.new_zeros(len(boxes)), torch.zeros_like(found[2])
            self.found.append(_rows(image, *found))
            self.true.append(_rows(image, boxes[:, :4], boxes.new_ones(len(boxes)), labels))

    def compute(self) -> dict[str, float]:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        found, true = (
            x if isinstance(x, Tensor) else torch.cat(x) for x in (self.found, self.true)
        )
        images, classes = (torch.cat([found, true])[:, n].long().unique().tolist() for n in (0, 6))
        scores = [0.0] * 3
        with redirect_stdout(io.StringIO()):
            sets = COCO(), COCO()
            for one, rows in zip(sets, (true, found), strict=True):
                one.dataset = {
                    "images": [{"id": image} for image in images],
                    "categories": [{"id": label} for label in classes],
                    "annotations": [_annotation(n, row) for n, row in enumerate(rows.tolist(), 1)],
                }
                one.createIndex()
            if len(found) and len(true):
                evaluation = COCOeval(*sets, "bbox")
                # Only the figures over all sizes are reported.
                evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e12]], ["all"]
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
                scores = evaluation.stats[:3].tolist()
        return dict(zip(("map", "map_50", "map_75"), scores, strict=True))


def _rows(image: int, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    columns = torch.full_like(scores.float(), image), *boxes.reshape(-1, 4).T, scores, labels
    return torch.stack([column.float() for column in columns], 1)


def _annotation(number: int, row: list[float]) -> dict[str, Any]:
    image, left, top, right, bottom, score, label = row
    return {
        "id": number,
        "image_id": int(image),
        "category_id": int(label),
        "bbox": [left, top, right - left, bottom - top],
        "area": (right - left) * (bottom - top),
        "score": score,
        "iscrowd": 0,
    }
