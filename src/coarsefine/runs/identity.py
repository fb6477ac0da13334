"""What makes a run the same run, so that resuming with anything else is refused.

The keys are stored in checkpoints and comparisons, and shown in errors. Never change one.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from coarsefine import methods
from coarsefine.config.options import identity_of
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.augment import Augment
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.executors.replica import Replica
from coarsefine.runtime.files import to_json
from coarsefine.surgery.state import model_identity
from coarsefine.surgery.state_dicts import state_of
from coarsefine.tasks.problem import Problem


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
    checksum = samples.checksum(thorough)
    return text if checksum is None else f"{text} (content {checksum})"
