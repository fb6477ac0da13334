"""What makes a run the same run, so that resuming with anything else is refused."""

import hashlib
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from coarsefine.data.augment import Augment
from coarsefine.data.samples import ArraySamples, Samples
from coarsefine.engine.recipe import Recipe
from coarsefine.engine.training import Training
from coarsefine.errors import by
from coarsefine.files import to_json


def model_identity(model: nn.Module) -> str:
    shapes = [(name, getattr(value, "shape", None)) for name, value in model.state_dict().items()]
    digest = hashlib.blake2b(to_json(shapes).encode(), digest_size=4).hexdigest()
    return f"{sum(p.numel() for p in model.parameters()):,} parameters (shapes {digest})"


def data_identity(samples: Samples | None) -> str:
    if samples is None:
        return "absent"
    inputs, targets = samples.peek(8)
    text = f"{samples.count} samples of {by(inputs.shape[1:])}"
    if isinstance(samples, ArraySamples):
        values = torch.cat([inputs.flatten().float(), targets.flatten().float()]).numpy()
        text += f" (content {hashlib.blake2b(values.tobytes(), digest_size=4).hexdigest()})"
    return text


def run_identity(training: Training, method: dict[str, Any]) -> dict[str, Any]:
    """The user's own loss and augmentation cannot be compared, and are not part of it."""
    problem, budget = training.problem, training.budget
    recipe = problem.feed.recipe
    return {
        "model": model_identity(training.executor.model),
        "training data": data_identity(problem.train),
        "method": method["name"],
        **{f"method's {name}": to_json(value) for name, value in method.items() if name != "name"},
        "budget": f"{budget.amount:.12g} {budget.unit}",
        "batch_size": training.batch_size,
        "optimizer": type(training.executor.optimizer).__name__,
        "lr": training.peak_lr,
        "seed": recipe.seed,
        **recipe_identity(recipe),
    }


def recipe_identity(recipe: Recipe) -> dict[str, Any]:
    augment = recipe.augment
    return {
        "task": recipe.task,
        "ignore_index": recipe.ignore_index,
        "Augment": to_json(asdict(augment)) if isinstance(augment, Augment) else "not used",
        "scheduler": "the default" if recipe.scheduler is None else "given",
        "standardising": recipe.standardiser is not None,
        "label_smoothing": recipe.label_smoothing,
        "weight_decay": recipe.weight_decay,
    }
