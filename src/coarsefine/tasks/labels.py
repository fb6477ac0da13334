"""The tasks in which each sample or cell has one class: classification and segmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.data.samples import Samples
from coarsefine.tasks import losses
from coarsefine.tasks.base import TORCH_IGNORE, Pair, Table, sample_sums
from coarsefine.tasks.categorical import CategoricalTask
from coarsefine.tasks.label_values import VOID
from coarsefine.tasks.metrics import Metrics
from coarsefine.tasks.outputs import main_output

MOSTLY = 0.9
"""If one class has this share of a label map's cells, cross-entropy is slow to find the others."""


class LabelTask(CategoricalTask):
    """The targets are class numbers. A single logit is scored against zero, as two classes."""

    labelled = True
    loss_functions = losses.FOR_LABELS

    @property
    def has_classes(self) -> bool:
        return self.classes is not None

    def cast(self, targets: Tensor, float_type: torch.dtype, for_user_loss: bool) -> Tensor:
        # A user-supplied loss may take float masks.
        stays_float = for_user_loss and targets.is_floating_point()
        return targets.to(float_type) if stays_float else targets.long()

    def align(self, output: Any, batch: Batch) -> Pair | None:
        scores, targets = main_output(output), batch.targets
        if targets.ndim > 1 and targets.shape[1] == 1 and targets.ndim >= scores.ndim:
            targets = targets[:, 0]
        if scores.shape == targets.shape:
            scores = scores[:, None]
        if not self.spatial and scores.ndim > 2:
            scores = scores.squeeze(tuple(range(2, scores.ndim)))
        if scores.ndim < 2 or (len(scores), *scores.shape[2:]) != targets.shape:
            return None
        return self._two_or_more(scores), targets.long()

    def loss(self, name: str, pair: Pair, options: losses.LossOptions) -> Tensor:
        if options.weights is not None:
            options = options._replace(weights=options.weights.to(pair[0].dtype))
        return self.loss_functions[name](*pair, options)

    def loss_weight(self, targets: Tensor, options: losses.LossOptions) -> Tensor:
        return options.total_weight(targets.long())

    def default_metrics(self, columns: Sequence[object], has_user_loss: bool) -> Metrics:
        return Metrics({})

    def class_probabilities(self, scores: Tensor) -> Tensor:
        scores = self._two_or_more(scores)
        return scores if self.probabilities else scores.softmax(1)

    def decide(self, scores: Tensor) -> Tensor:
        return self._two_or_more(scores).max(1).indices

    def decisions(self, pair: Pair) -> Pair:
        return self.decide(pair[0]), self.hard_labels(pair[1])

    def indicators(self, decided: Pair, classes: int) -> Pair:
        counts = (decided[1] != self.ignore_index)[:, None]
        predicted, truth = (F.one_hot(x.clamp(0, classes - 1), classes) for x in decided)
        return predicted.movedim(-1, 1) * counts, truth.movedim(-1, 1) * counts

    def class_counts(self, predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
        predicted, truth = predicted.reshape(len(truth), -1), truth.reshape(len(truth), -1)
        known = truth != self.ignore_index

        def count(labels: Tensor, counts: Tensor) -> Tensor:
            totals = truth.new_zeros(len(truth), classes)
            return totals.scatter_add_(1, labels * counts, counts.long())

        hits = count(truth, known & (predicted == truth))
        return torch.stack([hits, count(truth, known), count(predicted, known)], 1)

    def class_text(self, values: Sequence[float], names: Sequence[str]) -> str:
        return names[int(values[0])]

    def _two_or_more(self, scores: Tensor) -> Tensor:
        """Return class scores, with a single one turned into those of two classes."""
        if scores.shape[1] > 1:
            return scores
        other = 1 - scores if self.probabilities else torch.zeros_like(scores)
        return torch.cat([other, scores], 1)


@dataclass(frozen=True)
class Classification(LabelTask):
    """Each sample has a class, or a soft label: a row with each class's share."""

    kind: str = "classify"
    error_text = "the probability that went to other classes"
    writes_probabilities = True

    def cast(self, targets: Tensor, float_type: torch.dtype, for_user_loss: bool) -> Tensor:
        if _are_soft(targets):
            return targets.to(float_type)
        return super().cast(targets, float_type, for_user_loss)

    def hard_labels(self, targets: Tensor) -> Tensor:
        return targets.argmax(1) if _are_soft(targets) else targets

    def align(self, output: Any, batch: Batch) -> Pair | None:
        if not _are_soft(batch.targets):
            return super().align(output, batch)
        scores = main_output(output)
        return (scores, batch.targets) if scores.shape == batch.targets.shape else None

    def loss_weight(self, targets: Tensor, options: losses.LossOptions) -> Tensor:
        return options.total_weight(targets if _are_soft(targets) else targets.long())

    def overall_scores(self, by_class: dict[str, Any]) -> dict[str, float]:
        balanced = float(_column(by_class, "recall").nanmean())
        return {"accuracy": _accuracy(by_class), "balanced_accuracy": balanced}

    def sample_errors(self, scores: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
        known = truth != self.ignore_index
        right = self.class_probabilities(scores).gather(1, (truth * known)[:, None])[:, 0]
        return (1 - right) * known

    def with_class_axis(self, output: Tensor, batch: Batch) -> Tensor:
        return output.reshape(len(batch), -1)

    def table(self, rows: list[Array], names: Sequence[str] | None, in_full: bool) -> Table:
        """Return the likeliest class and its probability, and `in_full` those of all classes."""
        names = names or []
        classes = [str(name) for name in (*names, *range(len(names), rows[0].size))]
        cells = []
        for row in rows:
            best = int(row.argmax())
            shown = [row[best], *row] if in_full else [row[best]]
            cells.append([classes[best], *(f"{x:.4f}" for x in shown)])
        return ["class", "probability", *(classes if in_full else [])], cells


@dataclass(frozen=True)
class Segmentation(LabelTask):
    """Each cell of a grid has a class."""

    kind: str = "segment"
    target_kind = "label map"
    error_text = "the share of wrong cells, among those that either has as other than background"

    def default_ignore_index(self, labels: set[int]) -> int:
        """Return 255 if it marks the gaps in the maps. In a mask of 0 and 255 it is a class."""
        others = labels - {VOID}
        limit = max(others, default=0) + 1 if self.classes is None else self.classes
        return VOID if VOID in labels and len(others) > 1 and limit < VOID else TORCH_IGNORE

    def default_loss(self, train: Samples) -> str:
        if train.oversamples_rare_classes:
            return "dice-ce"
        labels = train.peek(max(2, min(32, 2**22 // train.peek(1).targets.numel()))).targets
        counts = labels[labels != self.ignore_index].unique(return_counts=True)[1]
        is_uneven = len(counts) and counts.max() >= MOSTLY * counts.sum()
        return "dice-ce" if is_uneven else "cross-entropy"

    def foreground(self, classes: int) -> list[int]:
        return [n for n in range(classes) if n not in (self.background, self.ignore_index)]

    def overall_scores(self, by_class: dict[str, Any]) -> dict[str, float]:
        f1 = _column(by_class, "f1")
        iou = (f1 / (2 - f1))[torch.arange(len(f1), device="cpu") != self.ignore_index]
        return {"mean_iou": float(iou.nanmean()), "accuracy": _accuracy(by_class)}

    def sample_errors(self, scores: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
        known = truth != self.ignore_index
        background = -1 if self.background is None else self.background
        either = ((predicted != background) | (truth != background)) & known
        return sample_sums((predicted != truth) & known) / sample_sums(either).clamp(min=1)

    def shown_maps(self, truth: Tensor, predicted: Tensor) -> Pair:
        unlabelled = truth == self.ignore_index
        return truth.masked_fill(unlabelled, 0), predicted.masked_fill(unlabelled, 0)

    def with_class_axis(self, output: Tensor, batch: Batch) -> Tensor:
        return output[:, None] if output.ndim < batch.inputs.ndim else output


def _are_soft(targets: Tensor) -> bool:
    return targets.ndim == 2 and targets.shape[1] > 1


def _column(by_class: dict[str, Any], name: str) -> Tensor:
    return torch.tensor(by_class[name], dtype=torch.float64, device="cpu")


def _accuracy(by_class: dict[str, Any]) -> float:
    count = _column(by_class, "count")
    return float((count * _column(by_class, "recall")).nansum() / count.sum().clamp(min=1))
