"""Finding the predictions in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.tasks.task import Task, hard_labels, is_soft


def main_output(output: Any) -> Tensor:
    """Return the prediction in a model's output: `logits`, `out`, or else the first tensor."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and output:
        key = next((key for key in ("logits", "out") if key in output), next(iter(output)))
        return main_output(output[key])
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    raise CoarsefineError(f"The model returned a {type(output).__name__}. It must return a tensor.")


def align(task: Task, output: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return predictions and targets in their usual shapes, or None if they do not correspond.

    Labels come with scores for at least two classes: a single logit is scored against zero.
    """
    scores = main_output(output)
    if is_soft(task, targets):
        return (scores, targets) if scores.shape == targets.shape else None
    if not task.labelled:
        same = [n for n in scores.shape if n > 1] == [n for n in targets.shape if n > 1]
        if same and task.multi_label and targets.ndim < max(2, scores.ndim):
            targets = targets[:, None]  # The axis of its one class.
        return (scores.reshape(targets.shape), targets) if same else None
    if targets.ndim > 1 and targets.shape[1] == 1 and targets.ndim >= scores.ndim:
        targets = targets[:, 0]
    if scores.shape == targets.shape:
        scores = scores[:, None]
    if task.kind == "classify" and scores.ndim > 2:
        scores = scores.squeeze(tuple(range(2, scores.ndim)))
    if scores.ndim < 2 or (len(scores), *scores.shape[2:]) != targets.shape:
        return None
    return two_or_more_classes(task, scores), targets.long()


def deep_supervision_outputs(output: Any, axes: int, alone: bool) -> Sequence[Tensor]:
    """Return a deeply supervised network's predictions, or none for any other output.

    They come as a list, or stacked after the samples' axis.

    In eval mode a prediction has `axes`, and may come `alone`. If it does not, outputs on one grid
    are different things, such as a mean and its variance.
    """
    if isinstance(output, Tensor):
        return output.unbind(1) if output.ndim == axes + 1 else ()
    if not isinstance(output, tuple | list) or not all(isinstance(x, Tensor) for x in output):
        return ()
    alike = all(x.ndim == axes and x.shape[:2] == output[0].shape[:2] for x in output)
    return output if alike and (alone or len({x.shape for x in output}) == len(output)) else ()


def two_or_more_classes(task: Task, scores: Tensor) -> Tensor:
    """Return class scores, with a single one turned into those of two classes."""
    if scores.shape[1] > 1:
        return scores
    return torch.cat([1 - scores if task.probabilities else torch.zeros_like(scores), scores], 1)


def probabilities(task: Task, scores: Tensor) -> Tensor:
    """Return each class's probability, from scores that have the classes on axis 1."""
    if task.multi_label:
        return scores if task.probabilities else scores.sigmoid()
    scores = two_or_more_classes(task, scores)
    return scores if task.probabilities else scores.softmax(1)


def decided(task: Task, scores: Tensor) -> Tensor:
    """Return the likeliest class, or for a multi-label task whether each class is there."""
    if task.multi_label:
        return scores > (0.5 if task.probabilities else 0)
    return two_or_more_classes(task, scores).max(1).indices


def decisions(task: Task, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return what is `decided` from aligned scores, and the truth in the same form."""
    return decided(task, scores), targets > 0.5 if task.multi_label else hard_labels(task, targets)
