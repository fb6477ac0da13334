"""The Dice score of label maps, for each case and class."""

import torch
from torch import Tensor

from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.tasks.task import Task


class DiceScores:
    """The background of a label map is left out.

    A case has no score for a class that neither its labels nor its prediction have.
    """

    def __init__(self, task: Task, classes: int) -> None:
        self._task, self._classes = task, classes
        left_out = () if task.multi_label else (task.background, task.ignore_index)
        self.foreground = [label for label in range(classes) if label not in left_out]
        self._counts: list[Tensor] = []
        """Of shape (cases, 2, classes): the cells that both have, and those of the two together."""

    def add(self, predicted: Tensor, labels: Tensor, continues: bool = False) -> None:
        """Count a batch of cases, or a further piece of the case that it `continues`."""
        if self._task.multi_label:
            predicted, labels = predicted.flatten(2), labels.flatten(2)
            counts = torch.stack([(predicted & labels).sum(2), predicted.sum(2) + labels.sum(2)], 1)
        else:
            counts = self._counts_of_labels(predicted.flatten(1), labels.flatten(1))
        if continues:
            self._counts[-1] += counts
        else:
            self._counts.append(counts)

    def _counts_of_labels(self, predicted: Tensor, labels: Tensor) -> Tensor:
        unlabelled = labels == self._task.ignore_index

        def count(values: Tensor, left_out: Tensor) -> Tensor:
            totals = labels.new_zeros(len(labels), self._classes)
            return totals.scatter_add_(1, values.masked_fill(left_out, 0), (~left_out).long())

        shared = count(labels, unlabelled | (predicted != labels))
        return torch.stack([shared, count(labels, unlabelled) + count(predicted, unlabelled)], 1)

    def of_each_case(self) -> Tensor:
        """Return this rank's scores, of shape (cases, foreground classes)."""
        shared, together = torch.cat(self._counts).cpu().double()[..., self.foreground].unbind(1)
        return 2 * shared / together

    def of_each_class(self, group: ProcessGroup) -> Tensor:
        """Return each foreground class's mean over the cases. All ranks call it together."""
        scores = self.of_each_case()
        total, cases = group.all_reduce(torch.stack([scores.nansum(0), (~scores.isnan()).sum(0)]))
        return total / cases
