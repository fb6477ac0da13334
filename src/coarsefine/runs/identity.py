"""What makes a run the same run, so that resuming with anything else is refused."""

import hashlib
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from coarsefine.data.augment import Augment
from coarsefine.data.rows import CHUNK_VALUES, LazyArray, Rows, spaced_rows, take
from coarsefine.data.samples import ArraySamples, Samples
from coarsefine.errors import format_shape
from coarsefine.planning.planner import Training
from coarsefine.runtime.files import to_json
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.state import state_preserved

HELD_VALUES, READ_VALUES = 2**28, 2**25


def model_identity(model: nn.Module) -> str:
    shapes = [(name, getattr(value, "shape", None)) for name, value in model.state_dict().items()]
    digest = _digest(to_json(shapes).encode())
    return f"{sum(p.numel() for p in model.parameters()):,} parameters (shapes {digest})"


def data_identity(samples: Samples | None, thorough: bool) -> str:
    if samples is None:
        return "absent"
    inputs, _ = samples.peek(1)
    text = f"{samples.count} samples of {format_shape(inputs.shape[1:])}"
    if isinstance(samples, ArraySamples):
        sums = (_checksum(part.full, thorough) for part in (samples.inputs, samples.targets))
        text += f" (content {'-'.join(sums)})"
    return text


def _checksum(array: Rows, thorough: bool) -> str:
    """Of all samples where that takes a few seconds, and else of some spread over them."""
    most = (READ_VALUES if isinstance(array, LazyArray) else HELD_VALUES) * thorough
    size = max(1, array.size // len(array))
    rows, total = spaced_rows(len(array), max(8, most // size)), 0
    for some in np.array_split(rows, min(len(rows), 1 + len(rows) * size // CHUNK_VALUES)):
        part = take(array, some)
        total = zlib.crc32(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data, total)
    return f"{total:08x}"


def shared_identity(training: Training, thorough: bool = True) -> dict[str, Any]:
    """What all arms of a comparison have in common."""
    problem, optimizer = training.problem, training.executor.optimizer
    recipe, augment = problem.feed.recipe, problem.feed.recipe.augment
    options = {
        f"optimizer's {name}": to_json(optimizer.defaults[name])
        for name in ("momentum", "betas", "weight_decay")
        if isinstance(optimizer.defaults.get(name), int | float | tuple)
    }
    return {
        "model": model_identity(training.executor.model),
        "training data": data_identity(problem.train, thorough),
        "validation data": data_identity(problem.val, thorough),
        "task": problem.task.kind,
        "corruption": to_json(asdict(recipe.corruption)) if recipe.corruption else "none",
        "ignore_index": recipe.ignore_index,
        "accumulate": recipe.accumulate,
        "optimizer": type(optimizer).__name__,
        **options,
        "scheduler": "the default" if recipe.scheduler is None else "given",
        "Augment": to_json(asdict(augment)) if isinstance(augment, Augment) else "not used",
        "standardising": recipe.standardiser is not None,
        "label_smoothing": recipe.label_smoothing,
    }


def run_identity(training: Training, method: dict[str, Any], thorough: bool) -> dict[str, Any]:
    """The user's own loss and augmentation may be repaired between attempts, and are left out."""
    return {
        **shared_identity(training, thorough),
        "method": method["name"],
        **{f"method's {name}": to_json(value) for name, value in method.items() if name != "name"},
        "budget": f"{training.budget.amount:.12g} {training.budget.unit}",
        "stop_at": str(training.problem.feed.recipe.stop_at),
        "batch_size": training.batch_size,
        "lr": training.peak_lr,
        "seed": training.problem.feed.recipe.seed,
    }


def behaviour(training: Training) -> str:
    """The seeded model's loss on one seeded batch: it moves with the model, loss and augment."""
    problem, executor = training.problem, training.executor
    reseed(0, "behaviour")
    inputs, targets = problem.feed.batch(problem.train.peek(4), problem.task, augment=True)
    with state_preserved(executor.model), torch.no_grad():
        return f"{problem.objective.loss(executor.forward(inputs), targets).item():.5g}"


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=4).hexdigest()
