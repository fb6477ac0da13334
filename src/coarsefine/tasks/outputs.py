"""Finding the predictions in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.tasks.task import Task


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
    if not task.labelled:
        same = [n for n in scores.shape if n > 1] == [n for n in targets.shape if n > 1]
        return (scores.reshape(targets.shape), targets) if same else None
    if targets.ndim > 1 and targets.shape[1] == 1 and targets.ndim >= scores.ndim:
        targets = targets[:, 0]
    if scores.shape == targets.shape:
        scores = scores[:, None]
    if task.kind == "classify" and scores.ndim > 2:
        scores = scores.squeeze(tuple(range(2, scores.ndim)))
    if scores.ndim < 2 or (len(scores), *scores.shape[2:]) != targets.shape:
        return None
    return two_or_more_classes(scores), targets.long()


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


def two_or_more_classes(scores: Tensor) -> Tensor:
    """Return class scores, with a single logit turned into two classes: zero and itself."""
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
