"""The option `class_weights`."""

import torch

from coarsefine.config.training import Recipe
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError
from coarsefine.tasks.base import Task


def class_weights(recipe: Recipe, task: Task, train: Samples) -> tuple[float, ...] | None:
    """Return each class's weight in the loss. Balanced ones are inverse to the classes' counts."""
    if (given := recipe.class_weights) is None:
        return None
    if not task.labelled or task.classes is None or recipe.user_loss or recipe.loss == "dice":
        raise CoarsefineError(
            "class_weights is for classes and label maps under cross-entropy, dice-ce or focal. "
            "Leave it out, or weight the classes in a loss of your own."
        )
    if not isinstance(given, str):
        if len(given) != task.classes:
            raise CoarsefineError(
                f"class_weights has {len(given)} entries, and there are {task.classes} classes. "
                "Give one for each."
            )
        return tuple(given)
    counts = torch.zeros(task.classes, dtype=torch.float64, device="cpu")
    for chunk in train.all_targets():
        labels = task.hard_labels(chunk).flatten().long().cpu()
        counts += labels[labels != task.ignore_index].bincount(minlength=task.classes)
    return tuple((counts.sum() / (counts > 0).sum() / counts.clamp(min=1)).tolist())
