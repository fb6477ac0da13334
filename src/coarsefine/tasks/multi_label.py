"""The tasks in which each sample or cell has any number of classes, as a 0 or 1 for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.data.samples import Samples
from coarsefine.tasks import losses
from coarsefine.tasks.base import Pair, Table, sample_sums
from coarsefine.tasks.categorical import CategoricalTask
from coarsefine.tasks.metrics import Metrics, error_metrics
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.values import Regression

MULTI_LABEL = "multi-label"


class MultiLabelTask(CategoricalTask):
    """Each class is decided by itself, from one logit."""

    loss_functions = losses.FOR_MULTI_LABEL
    error_text = "the share of wrong labels, among those that either has"

    @property
    def name(self) -> str:
        return MULTI_LABEL

    def align(self, output: Any, batch: Batch) -> Pair | None:
        if (pair := super().align(output, batch)) is None:
            return None
        ndim = max(main_output(output).ndim, batch.inputs.ndim) if self.spatial else 2
        if batch.targets.ndim < ndim:
            return pair[0][:, None], pair[1][:, None]  # This is the axis of the one class.
        return pair

    def loss(self, name: str, pair: Pair, options: losses.LossOptions) -> Tensor:
        return losses.FOR_MULTI_LABEL[name](*pair, options)

    def default_metrics(self, columns: Sequence[object], has_user_loss: bool) -> Metrics:
        # Under a user-supplied loss, targets of 0 and 1 may also be values.
        return error_metrics(columns) if has_user_loss else Metrics({})

    def class_probabilities(self, scores: Tensor) -> Tensor:
        return scores if self.probabilities else scores.sigmoid()

    def decide(self, scores: Tensor) -> Tensor:
        return scores > (0.5 if self.probabilities else 0)

    def decisions(self, pair: Pair) -> Pair:
        return self.decide(pair[0]), pair[1] > 0.5

    def indicators(self, decided: Pair, classes: int) -> Pair:
        return decided

    def class_counts(self, predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
        parts = predicted & truth, truth, predicted
        return torch.stack([x.reshape(len(x), classes, -1).sum(2) for x in parts], 1)

    def class_text(self, values: Sequence[float], names: Sequence[str]) -> str:
        return ", ".join(name for name, has in zip(names, values, strict=True) if has) or "none"

    def sample_errors(self, scores: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
        return sample_sums(predicted != truth) / sample_sums(predicted | truth).clamp(min=1)


@dataclass(frozen=True)
class MultiLabelClassification(MultiLabelTask, Regression):
    """Each sample has a vector with an entry for each class."""

    kind: str = "regress"
    multi_label: bool = True

    def table(self, rows: list[Array], names: Sequence[str] | None, in_full: bool) -> Table:
        return super().table(rows if in_full else [row.astype(int) for row in rows], names, in_full)


@dataclass(frozen=True)
class MultiLabelSegmentation(MultiLabelTask):
    """Each sample has a mask with a channel for each class, so classes may overlap."""

    kind: str = "field"
    multi_label: bool = True
    target_kind = "field"

    def default_loss(self, train: Samples) -> str:
        return "dice-ce"

    def shown_maps(self, truth: Tensor, predicted: Tensor) -> Pair:
        """Return label maps, which show the last class where several overlap."""
        numbers = torch.arange(1, len(truth) + 1).view(-1, *[1] * (truth.ndim - 1))
        return (truth * numbers).amax(0, keepdim=True), (predicted * numbers).amax(0, keepdim=True)
