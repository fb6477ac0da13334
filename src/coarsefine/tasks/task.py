"""What the targets mean: classes, vectors, label maps or fields."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coarsefine.config.restoration import RESTORATIONS
from coarsefine.data.batch import Kind
from coarsefine.data.patches import PATCH_PADDING
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, check_choice, format_shape, warn
from coarsefine.grids.resample import is_integer

KINDS = ("classify", "regress", "segment", "field")
MULTI_LABEL = "multi-label"
TORCH_IGNORE = -100
VOID = 255
"""What segmentation data sets customarily paint on unlabelled cells."""
WIDE_HEAD = 1.5
"""A small set may lack its last few classes, but not so many that the head is this much wider."""


@dataclass(frozen=True)
class Task:
    """The kind of the targets, one of `KINDS`, and for labels how they are numbered."""

    kind: str
    classes: int | None = None
    """None where the targets are not labels, or the model's output does not tell."""
    ignore_index: int = TORCH_IGNORE
    multi_label: bool = False
    """Whether a vector's entries, or a field's channels, are each a 0 or 1 for one class."""
    probabilities: bool = False
    """Whether the model gives those, and not logits."""
    background: int | None = 0
    """The class of a label map that Dice leaves out."""

    @property
    def name(self) -> str:
        """As the option `task` has it."""
        return MULTI_LABEL if self.multi_label else self.kind

    @property
    def has_classes(self) -> bool:
        return self.multi_label or (self.labelled and self.classes is not None)

    @property
    def ignored(self) -> int | None:
        """The label that means "unlabelled", or None if there is none."""
        return None if self.ignore_index == TORCH_IGNORE else self.ignore_index

    @property
    def labelled(self) -> bool:
        """Whether the targets are class labels."""
        return self.kind in ("classify", "segment")

    @property
    def spatial(self) -> bool:
        """Whether the targets lie on a grid."""
        return self.kind in ("segment", "field")

    @property
    def target_kind(self) -> Kind:
        """How the targets follow a level."""
        if not self.spatial:
            return "other"
        return "label map" if self.labelled else "field"


class KnownTargets(NamedTuple):
    """What the files or a stored run say about the targets."""

    names: Sequence[str] | None = None
    """Of the classes, or of a vector's entries."""
    background: int | None = 0
    scales: Sequence[float] | None = None
    """Each channel's deviation."""


def infer_kind(
    samples: Samples, asked: Any = None, output_shape: tuple[int, ...] | None = None
) -> str:
    """Return the task's kind, from the targets' dtype and shape and one sample's output shape.

    A kind that was `asked` for is checked against the targets instead.
    """
    first = samples.peek(1)
    inputs, targets = first.inputs, first.targets
    dims = inputs.ndim - 2
    shape = tuple(targets.shape[1:])
    single = shape in ((), (1,))
    gridded = len(shape) in (dims, dims + 1) and not single
    if asked == MULTI_LABEL:
        is_map = gridded and (dims > 1 or len(shape) == 2 or shape == tuple(inputs.shape[2:]))
        return "field" if is_map else "regress"
    if asked == "classify" and are_soft_labels(targets):
        return asked
    if asked is not None:
        check_choice("task", asked, [*KINDS, MULTI_LABEL, *RESTORATIONS])
        one_map = gridded and (len(shape) == dims or shape[0] == 1)
        if not {"classify": single, "regress": True, "segment": one_map, "field": gridded}[asked]:
            raise CoarsefineError(
                f"A target is {format_shape(shape)}, which does not suit the task {asked!r} on "
                f"inputs of {format_shape(inputs.shape[1:])}. Check that the targets are of that "
                "kind."
            )
        return asked
    integers = is_integer(targets)
    if single:
        return "classify" if integers else "regress"
    if dims == 1 and len(shape) == 1:
        # (samples, k) is a vector, unless it runs along the signal.
        gridded = len(output_shape) == 2 if output_shape else shape == tuple(inputs.shape[2:])
    if not gridded or (output_shape is not None and len(output_shape) < dims):
        return "regress"
    if len(shape) > dims and shape[0] > 1:
        return "field"
    if not integers:
        # With a score for each of several classes, whole numbers are labels in any type.
        has_scores = output_shape is not None and len(output_shape) > dims and output_shape[0] > 1
        some = samples.peek(4).targets.real.nan_to_num()
        return "segment" if has_scores and some.any() and not (some % 1).any() else "field"
    one_output = output_shape is not None and (len(output_shape) == dims or output_shape[0] == 1)
    if one_output:
        values = label_values([samples.peek(16).targets], check=False)
        return "field" if len(values - {VOID, PATCH_PADDING}) > 3 else "segment"
    return "segment"


def are_soft_labels(targets: Tensor) -> bool:
    """Return whether each row divides one among the classes, as mixup's do."""
    if targets.ndim != 2 or targets.shape[1] < 2 or not targets.is_floating_point():
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all())


def is_soft(task: Task, targets: Tensor) -> bool:
    """Return whether a batch of a classification has soft labels, going by its shape."""
    return task.kind == "classify" and targets.ndim == 2 and targets.shape[1] > 1


def hard_labels(task: Task, targets: Tensor) -> Tensor:
    """Return class numbers, with the largest share in place of a soft label."""
    return targets.argmax(1) if is_soft(task, targets) else targets


def are_zeros_and_ones(targets: Tensor) -> bool:
    """Return whether both occur and nothing else does, apart from NaN."""
    return not targets.is_complex() and set(targets.nan_to_num().unique()[:3].tolist()) == {0, 1}


def label_values(chunks: Iterable[Tensor], check: bool = True) -> set[int]:
    """Return the distinct labels in some targets. With `check`, they must be whole numbers."""
    found: set[int] = set()
    for chunk in chunks:
        if chunk.dtype == torch.uint8:
            values = chunk.flatten().bincount().nonzero().flatten()
        else:
            values = chunk.unique()
        if check and values.is_floating_point():
            fractions = values[values != values.round()]
            if len(fractions):
                raise CoarsefineError(
                    f"Labels must be whole numbers; found {fractions[0].item():g}. "
                    "For continuous targets choose the task 'regress' or 'field'."
                )
        found.update(int(value) for value in values.tolist())
    return found


def default_ignore_index(kind: str, labels: set[int], classes: int | None = None) -> int:
    """Return 255 if it marks the gaps in a label map. In a mask of 0 and 255 it is a class."""
    others = labels - {VOID}
    limit = max(others, default=0) + 1 if classes is None else classes
    gaps = kind == "segment" and VOID in labels and len(others) > 1 and limit < VOID
    return VOID if gaps else TORCH_IGNORE


def check_labels(task: Task, labels: set[int], name: str) -> None:
    """Raise if a label is not one of the task's classes, or if all are ignored."""
    if task.classes is None:
        return
    if outside := sorted(v for v in labels - {task.ignore_index} if not 0 <= v < task.classes):
        raise CoarsefineError(
            f"{name} has the label {outside[-1]}, but the model tells apart {task.classes} "
            f"classes, numbered 0 to {task.classes - 1}. Renumber the labels, give the model more "
            f"outputs, or set ignore_index to {outside[-1]} if it means unlabelled."
        )
    if labels == {task.ignore_index}:
        raise CoarsefineError(
            f"Every label of {name} is the ignored value {task.ignore_index}. Change ignore_index."
        )


def check_head_width(task: Task, labels: Set[int], names: Sequence[str] | None) -> None:
    """Point out a model that tells apart more classes than the data has."""
    if task.classes is None or not labels:
        return
    if names and task.classes != len(names):
        raise CoarsefineError(
            f"The model has {task.classes:,} outputs, but the data has {len(names):,} classes. "
            "Give its last layer one output for each class."
        )
    highest = max(labels - {task.ignore_index})
    if not names and task.classes > max(2, WIDE_HEAD * (highest + 1)):
        warn(
            f"The model has {task.classes:,} outputs, but the labels only run up to {highest:,}, "
            "so it may predict classes that do not exist. Give its last layer one for each class."
        )
