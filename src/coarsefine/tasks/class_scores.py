"""Precision, recall and F1 of each class, and which classes are taken for which."""

from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.task import Task

MOST_CONFUSED = 64
"""With more classes there is no confusion matrix."""


class ClassScores:
    def __init__(self, task: Task, classes: int, device: torch.device) -> None:
        self._task, self._classes = task, classes
        self._counts = torch.zeros(3, classes, dtype=torch.long, device=device)
        """Each class's hits, its labels and its predictions."""
        size = classes if task.labelled and classes <= MOST_CONFUSED else 0
        self._confusion = torch.zeros(size, size, dtype=torch.long, device=device)

    def add(self, predicted: Tensor, truth: Tensor) -> None:
        """Count class numbers, or for a multi-label task a yes or no on axis 1 for each class."""
        if self._task.multi_label:
            parts = (
                x.transpose(0, 1).flatten(1).sum(1) for x in (predicted & truth, truth, predicted)
            )
            self._counts += torch.stack(list(parts))
            return
        predicted, truth = predicted.flatten(), truth.flatten()
        counts = (truth != self._task.ignore_index).long()
        truth = truth * counts
        if self._confusion.numel():
            self._confusion.view(-1).scatter_add_(0, truth * self._classes + predicted, counts)
            return
        self._counts[0].scatter_add_(0, truth, counts * (predicted == truth))
        self._counts[1].scatter_add_(0, truth, counts)
        self._counts[2].scatter_add_(0, predicted, counts)

    def result(self, group: ProcessGroup) -> dict[str, Any]:
        """Return lists by class, NaN where undefined. All ranks call it together."""
        counts, confusion = self._counts.cpu().double(), self._confusion.cpu().double()
        if confusion.numel():
            confusion = group.all_reduce(confusion)
            counts = torch.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])
        else:
            counts = group.all_reduce(counts)
        hits, labelled, predicted = counts
        return {
            "count": labelled.long().tolist(),
            "precision": (hits / predicted).tolist(),
            "recall": (hits / labelled).tolist(),
            "f1": (2 * hits / (labelled + predicted)).tolist(),
            "confusion": confusion.long().tolist(),
        }


def overall_scores(task: Task, by_class: dict[str, Any]) -> dict[str, float]:
    """Return the accuracy, and the mean IoU of label maps or the balanced accuracy of classes.

    torchmetrics would make a confusion matrix for them, which grows with the square of the classes.
    """
    if not task.labelled:
        return {}
    count, recall, f1 = (
        torch.tensor(by_class[name], dtype=torch.float64, device="cpu")
        for name in ("count", "recall", "f1")
    )
    accuracy = float((count * recall).nansum() / count.sum().clamp(min=1))
    if not task.spatial:
        return {"accuracy": accuracy, "balanced_accuracy": float(recall.nanmean())}
    iou = (f1 / (2 - f1))[torch.arange(len(f1), device="cpu") != task.ignore_index]
    return {"mean_iou": float(iou.nanmean()), "accuracy": accuracy}
