"""Precision, recall, F1 and Dice of each class, and which classes are taken for which.

torchmetrics would make a confusion matrix for them, which grows with the square of the classes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.categorical import CategoricalTask

MOST_CLASSES = 64
"""With more classes there is no confusion matrix, and no metric for each class."""


class ClassScores:
    """Counts each class over one pass. Maps are also counted case by case, for their Dice."""

    def __init__(
        self, task: CategoricalTask, names: Sequence[object], device: torch.device
    ) -> None:
        self.task, self._names = task, names
        self._counts = torch.zeros(3, len(names), dtype=torch.long, device=device)
        """Each class's hits, its labels and its predictions."""
        self._cases: list[Tensor] = []
        size = len(names) if task.labelled and len(names) <= MOST_CLASSES else 0
        self._confusion = torch.zeros(size, size, dtype=torch.long, device=device)

    def add(self, predicted: Tensor, truth: Tensor, continues: bool = False) -> None:
        """Count a batch's `decisions`, or a further piece of the case that it `continues`."""
        counts = self.task.class_counts(predicted, truth, len(self._names))
        self._counts += counts.sum(0)
        if continues:
            self._cases[-1] += counts
        elif self.task.spatial:
            self._cases.append(counts)
        if size := len(self._confusion):
            known = (truth != self.task.ignore_index).long()
            places = truth * known * size + predicted
            self._confusion.view(-1).scatter_add_(0, places.flatten(), known.flatten())

    def by_class(self, group: ProcessGroup) -> dict[str, Any]:
        """Return lists by class, with NaN where undefined. All ranks call it together."""
        hits, labelled, predicted = group.all_reduce(self._counts.cpu().double())
        confusion = self._confusion.cpu().double()
        if len(confusion):
            confusion = group.all_reduce(confusion)
        f1 = 2 * hits / (labelled + predicted)
        if self.task.labelled and str(self._names[0]) == "0" and not labelled[0]:
            f1[0] = torch.nan  # The labels start above 0, so that output stands for no class.
        return {
            "count": labelled.long().tolist(),
            "precision": (hits / predicted).tolist(),
            "recall": (hits / labelled).tolist(),
            "f1": f1.tolist(),
            "confusion": confusion.long().tolist(),
        }

    def metrics(
        self, by_class: dict[str, Any], group: ProcessGroup
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the overall metrics, and each class's F1 or Dice. All ranks call it together."""
        mean, part, names = "macro_f1", "f1", self._names
        scores = torch.tensor(by_class["f1"], dtype=torch.float64)
        if self.task.spatial:
            mean, part, (names, dice) = "dice", "dice", self.dice_of_cases()
            total, cases = group.all_reduce(torch.stack([dice.nansum(0), (~dice.isnan()).sum(0)]))
            has_no_f1 = scores[self.task.foreground(len(self._names))].isnan()
            scores = (total / cases).masked_fill(has_no_f1, torch.nan)
        overall = self.task.overall_scores(by_class) | {mean: float(scores.nanmean())}
        if len(names) > MOST_CLASSES:
            return overall, {}
        return overall, {f"{part}[{n}]": x for n, x in zip(names, scores.tolist(), strict=True)}

    def dice_of_cases(self) -> tuple[list[str], Tensor]:
        """Return the foreground classes' names, and this rank's Dice scores as (cases, classes).

        A score is NaN if neither the case's labels nor its prediction have the class.
        """
        foreground = self.task.foreground(len(self._names))
        hits, labelled, predicted = torch.cat(self._cases).cpu().double()[..., foreground].unbind(1)
        return [str(self._names[label]) for label in foreground], 2 * hits / (labelled + predicted)
