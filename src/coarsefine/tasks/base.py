"""The interface of a task: everything that depends on what the targets mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Kind
from coarsefine.data.rows import Array
from coarsefine.data.samples import Samples
from coarsefine.tasks import losses
from coarsefine.tasks.metrics import Metrics, error_metrics
from coarsefine.tasks.outputs import main_output

TORCH_IGNORE = -100
Pair = tuple[Tensor, Tensor]
Table = tuple[list[str], list[list[Any]]]


class KnownTargets(NamedTuple):
    """What the files or a stored run say about the targets."""

    names: Sequence[str] | None = None
    """The names of the classes, or of a vector's entries."""
    background: int | None = 0
    scales: Sequence[float] | None = None
    """Each channel's standard deviation."""


@dataclass(frozen=True)
class Task:
    """How targets are cast, compared with the model's outputs, scored, predicted and shown.

    The methods here treat targets as real numbers, and a subclass overrides what differs. The
    fields are stored in summaries and checkpoints, so a subclass adds none.
    """

    kind: str
    classes: int | None = None
    """None where the targets are not labels, or the model's output does not tell."""
    ignore_index: int = TORCH_IGNORE
    multi_label: bool = False
    """Whether a vector's entries, or a field's channels, are each a 0 or 1 for one class."""
    probabilities: bool = False
    """Whether the model outputs probabilities instead of logits."""
    background: int | None = 0
    """The class of a label map that Dice leaves out."""

    target_kind: ClassVar[Kind] = "other"
    """How the targets follow a level."""
    categorical: ClassVar[bool] = False
    """Whether the targets say which classes are present."""
    labelled: ClassVar[bool] = False
    """Whether each sample or cell has one class, which is given by its number."""
    allows_gaps: ClassVar[bool] = False
    """Whether NaN in the targets may mark missing cells."""
    tied_to_cells: ClassVar[bool] = False
    """Whether what the model learns has a fixed width in cells, and so changes with the grid."""
    loss_functions: ClassVar[Mapping[str, Callable[..., Tensor]]] = losses.FOR_VALUES
    error_text: ClassVar[str] = "the root mean square error"
    """What `sample_errors` measures, in the report's words."""
    mismatch_remedy: ClassVar[str] = "Change the model's last layer, or set the task or the loss."
    shows_examples: ClassVar[bool] = False
    """Whether the report shows `examples` instead of the worst samples."""
    writes_probabilities: ClassVar[bool] = False
    """Whether a file of predictions always holds probabilities."""

    @property
    def name(self) -> str:
        """The value of the option `task` that selects this kind of targets."""
        return self.kind

    @property
    def spatial(self) -> bool:
        """Whether the targets lie on a grid."""
        return self.target_kind != "other"

    @property
    def is_dense(self) -> bool:
        """Whether a sample has many targets, so that few samples make a batch."""
        return self.spatial

    @property
    def has_label_maps(self) -> bool:
        return self.target_kind == "label map"

    @property
    def has_fields(self) -> bool:
        """Whether the targets are real numbers on a grid."""
        return self.spatial and not self.categorical

    @property
    def has_classes(self) -> bool:
        """Whether the model's outputs are known to be scores of classes."""
        return self.categorical

    @property
    def ignored(self) -> int | None:
        """The label that means "unlabelled", or None if there is none."""
        return None if self.ignore_index == TORCH_IGNORE else self.ignore_index

    # Preparing a batch

    def coarse_batch(self, batch: Batch) -> Batch:
        """Return the batch to train on, given one that has been restricted to a coarse grid."""
        return batch

    def corrupted(self, batch: Batch, training: bool) -> Batch:
        """Return a batch with its inputs corrupted, after casting and before standardising."""
        return batch

    def cast(self, targets: Tensor, float_type: torch.dtype, for_user_loss: bool) -> Tensor:
        """Return stored targets in the dtype that the loss takes."""
        return targets.to(float_type)

    def hard_labels(self, targets: Tensor) -> Tensor:
        """Return the targets with the likeliest class in place of any soft labels."""
        return targets

    def default_ignore_index(self, labels: set[int]) -> int:
        """Return the label that by custom means "unlabelled", given those that occur."""
        return TORCH_IGNORE

    # The loss

    def align(self, output: Any, batch: Batch) -> Pair | None:
        """Return predictions and targets in matching shapes, or None if they do not correspond."""
        scores, targets = main_output(output), batch.targets
        same = [n for n in scores.shape if n > 1] == [n for n in targets.shape if n > 1]
        return (scores.reshape(targets.shape), targets) if same else None

    def default_loss(self, train: Samples) -> str:
        """Return the name of the loss in `loss_functions` that suits the training targets."""
        return next(iter(self.loss_functions))

    def loss(self, name: str, pair: Pair, options: losses.LossOptions) -> Tensor:
        """Return the mean of a built-in loss over aligned predictions and targets."""
        if options.scales is not None:
            scales = options.scales.view(-1, *[1] * (pair[1].ndim - 2))
            pair = pair[0] / scales, pair[1] / scales
        if options.has_gaps:
            return losses.without_gaps(self.loss_functions[name], *pair)
        return self.loss_functions[name](*pair)

    def loss_weight(self, targets: Tensor, options: losses.LossOptions) -> Tensor | int:
        """Return how much a batch's mean loss counts among those of other batches."""
        return (~targets.isnan()).sum() if options.has_gaps else len(targets)

    # Evaluation

    def default_metrics(self, columns: Sequence[object], has_user_loss: bool) -> Metrics:
        """Return the usual metrics. `columns` name a vector's entries or a field's channels."""
        return error_metrics(columns)

    def decisions(self, pair: Pair) -> Pair:
        """Return what the model predicts and what is true, in one form, from an aligned pair."""
        return pair

    def sample_errors(self, scores: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
        """Return how wrong each sample is, given its aligned scores and their `decisions`."""
        squares = sample_sums((predicted - truth).nan_to_num(0) ** 2)
        return (squares / sample_sums(~truth.isnan())).sqrt()

    def shown_maps(self, truth: Tensor, predicted: Tensor) -> Pair:
        """Return what pictures show of one sample's `decisions`, each (channels, *grid)."""
        return truth, predicted

    def examples(self, inputs: Tensor, pair: Pair) -> list[dict[str, Any]]:
        """Return pictures of each sample, from inputs in the data's units and an aligned pair."""
        return []

    # Prediction

    def with_class_axis(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the model's output in the shape that `decode` takes."""
        return output

    def decode(self, scores: Tensor, input_dtype: np.dtype | None = None) -> Array:
        """Return the predictions that a user gets for a batch of outputs."""
        return scores.cpu().numpy()

    def table(self, rows: list[Array], names: Sequence[str] | None, in_full: bool) -> Table:
        """Return the header and the cells of a table with a row for each sample's prediction."""
        header = names or [f"output_{i}" for i in range(rows[0].size)]
        return list(header), [list(row.flatten()) for row in rows]

    def default_tiling(self, dims: int) -> tuple[int, int] | None:
        """Return the edge and overlap of sliding windows, if predictions always use them."""
        return None

    def expected_scale(self) -> tuple[float, float] | None:
        """Return the mean and deviation that raw inputs should roughly have, if the task tells."""
        return None


def sample_sums(x: Tensor) -> Tensor:
    """Return the sum of each sample's values."""
    return x.reshape(len(x), -1).float().sum(1)
