"""Finds which label means "unlabelled", and makes sure that the user's loss leaves it out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError
from coarsefine.runtime.torch_compat import map_leaves, tensors_in
from coarsefine.tasks.base import TORCH_IGNORE, Task
from coarsefine.tasks.user_loss import UserLoss


def find_ignored_label(
    task: Task, labels: set[int], recipe: Recipe, output: Any, batch: Batch
) -> tuple[Task, int]:
    """Return the task with its ignored label, and the label to show the loss in its place."""
    loss, ignored = recipe.user_loss, recipe.ignore_index
    usual = task.default_ignore_index(labels)
    if loss is None:
        task = replace(task, ignore_index=usual if ignored is None else ignored)
        return task, task.ignore_index

    def response(label: int) -> str:
        return _response(
            UserLoss(loss).on_cpu(batch), output, torch.full_like(batch.targets, label)
        )

    declared = getattr(loss, "ignore_index", getattr(loss, "keywords", {}).get("ignore_index"))
    if ignored is None and isinstance(declared, int) and declared != TORCH_IGNORE:
        return replace(task, ignore_index=declared), declared
    if ignored is None:
        outside = sorted(v for v in labels if task.classes and not 0 <= v < task.classes)
        if any(response(label) == "uses" for label in outside[-2:]):
            # Counts or identities, say: whole numbers, but not the model's classes.
            return replace(task, classes=None), TORCH_IGNORE
        ignored = next((label for label in outside[-2:] if response(label) == "ignores"), usual)
    task = replace(task, ignore_index=ignored)
    if ignored not in labels:
        return task, ignored
    for label in (ignored, TORCH_IGNORE):
        if response(label) == "ignores":
            return task, label
    raise CoarsefineError(
        f"The label {ignored} means unlabelled, but loss does not leave it out. Use a loss that "
        f"does, such as CrossEntropyLoss(ignore_index={ignored}), or the default one."
    )


def _response(loss: Callable[..., Tensor], output: Any, targets: Tensor) -> str:
    """Return whether the loss "fails" on these targets, "ignores" them or "uses" them."""
    output = map_leaves(
        Tensor, lambda x: x.detach().cpu().requires_grad_(x.is_floating_point()), output
    )
    leaves = [x for x in tensors_in(output) if x.requires_grad]
    try:
        gradients = torch.autograd.grad(loss(output, targets.cpu()), leaves, allow_unused=True)
    except Exception:
        return "fails"
    return "uses" if any(g is not None and g.nan_to_num().any() for g in gradients) else "ignores"
