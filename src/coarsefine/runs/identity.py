"""What makes a run the same run, so that resuming with anything else is refused.

The keys are stored in checkpoints and comparisons, and shown in errors. Never change one.
"""

import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine import methods
from coarsefine.config.options import identity_of
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.augment import Augment
from coarsefine.data.cases import Case
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import excerpts
from coarsefine.data.rows import CHUNK_VALUES, LazyArray, Rows, spaced_rows, take
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.executors.replica import Replica
from coarsefine.runtime.files import to_json
from coarsefine.surgery.state import model_identity
from coarsefine.surgery.state_dicts import state_of
from coarsefine.tasks.problem import Problem

HELD_VALUES, READ_VALUES = 2**28, 2**25
"""How many values a checksum covers, of an array in memory and of one in files."""
FEWEST_SAMPLES = 8


def recipe_identity(replica: Replica, problem: Problem, thorough: bool = True) -> dict[str, Any]:
    """Return what all arms of a comparison have in common.

    Unless `thorough`, the data's checksum covers only a few samples.
    """
    config, preprocessor, defaults = (
        problem.config,
        problem.preprocessor,
        replica.optimizer.defaults,
    )
    corruption, augment = preprocessor.corruption, config.augment
    return {
        "model": model_identity(replica.model),
        "training data": _data_identity(problem.train, thorough),
        "validation data": _data_identity(problem.val, thorough),
        "task": problem.task.kind,
        "corruption": to_json(asdict(corruption)) if corruption else "none",
        **{name: getattr(config, name) for name in identity_of(Recipe)},
        "built-in loss": problem.objective.spec.loss,
        "label_smoothing": config.label_smoothing or 0.0,
        "average": config.average or None,
        "optimizer": type(replica.optimizer).__name__,
        **{
            f"optimizer's {name}": to_json(defaults[name])
            for name in ("momentum", "betas", "weight_decay")
            if isinstance(defaults.get(name), int | float | tuple)
        },
        "scheduler": "the default" if config.scheduler is None else "given",
        "Augment": to_json(asdict(augment)) if isinstance(augment, Augment) else "not used",
        "standardising": preprocessor.standardiser is not None,
    }


def run_identity(
    replica: Replica, problem: Problem, batch_size: int, thorough: bool
) -> dict[str, Any]:
    """Return a run's identity.

    The user's own loss and augmentation are left out, as they may be repaired between attempts.
    """
    config, method = problem.config, methods.settings(problem.config.method)
    identity = recipe_identity(replica, problem, thorough)
    return {
        **identity,
        "model": model_identity(replica.model, state_of(replica.model)),  # Wrappers may change.
        "method": method.pop("name"),
        **{f"method's {name}": to_json(value) for name, value in method.items()},
        "budget": f"{config.budget.amount:.12g} {config.budget.unit}",
        **{
            name: getattr(config, name) for name in identity_of(TrainConfig) if name not in identity
        },
        "batch_size": batch_size,
        "lr": replica.updater.peak_lr,
    }


def check_same_run(stored: dict[str, Any], identity: dict[str, Any], folder: Path) -> None:
    for name, then in (stored | _added_since(stored)).items():
        if (now := identity.get(name)) != then:
            longer = (
                " To train a finished run for longer, name it as init_from (--init-from) there."
            )
            raise CoarsefineError(
                f"Cannot resume {folder}: its {name} was {then}, and is now {now}. Resume with "
                f"what it was, or train into another folder.{longer if name == 'budget' else ''}"
            )


def stored_loss(identity: dict[str, Any]) -> str | None:
    """Return a stored run's built-in loss. Before there was a choice, label maps had this one."""
    return identity.get(
        "built-in loss", "cross-entropy" if identity.get("task") == "segment" else None
    )


def _added_since(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in identity_of(TrainConfig).items() if name not in stored}


def _data_identity(samples: Samples | None, thorough: bool) -> str:
    if samples is None:
        return "absent"
    text = f"{samples.count} samples of {format_shape(samples.peek(1).inputs.shape[1:])}"
    if isinstance(samples, ArraySamples):
        text += f" (content {'-'.join(_checksum(array, thorough) for array in samples.arrays)})"
    if isinstance(samples, PatchSamples) and isinstance(samples.cases, list):
        text += f" (content {_checksum_of_cases(samples.cases, thorough)})"
    return text


def _checksum_of_cases(cases: list[Case], thorough: bool) -> str:
    """Return a checksum of every shape, and of values spread over the cases."""
    total = zlib.crc32(np.array([case.grid for case in cases], "<i8").data)
    most = READ_VALUES if thorough else CHUNK_VALUES
    for samples in ([case.inputs for case in cases], [case.targets for case in cases]):
        for _, part in excerpts(samples, len(cases[0].grid), most):
            total = zlib.crc32(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data, total)
    return f"{total:08x}"


def _checksum(array: Rows, thorough: bool) -> str:
    """Return a checksum of all samples where that takes seconds, else of some spread over them."""
    size, count = max(1, array.size // len(array)), FEWEST_SAMPLES
    if thorough:
        count = max(count, (READ_VALUES if isinstance(array, LazyArray) else HELD_VALUES) // size)
    rows, total = spaced_rows(len(array), count), 0
    for some in np.array_split(rows, min(len(rows), 1 + len(rows) * size // CHUNK_VALUES)):
        part = take(array, some)
        total = zlib.crc32(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data, total)
    return f"{total:08x}"
