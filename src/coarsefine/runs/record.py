"""Describes a run that has been set up."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from coarsefine import methods
from coarsefine.config.options import flag_values, identity_of
from coarsefine.data.augment import Augment
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.data.samples import Samples
from coarsefine.errors import format_shape
from coarsefine.io.description import Description
from coarsefine.planning.batch_size import given_batch_size
from coarsefine.runs.description import RunDescription
from coarsefine.runs.setup import Setup
from coarsefine.runtime.devices import device_name
from coarsefine.runtime.files import to_json
from coarsefine.surgery.state import model_identity
from coarsefine.surgery.state_dicts import state_of
from coarsefine.tasks.problem import Problem
from coarsefine.version import __version__


@dataclass(frozen=True)
class CommandRecord:
    """What the command knows of a run, and `fit` does not."""

    flags: dict[str, Any]
    choices: dict[str, Any]
    """The values that the command has chosen for the options of reading and augmenting."""
    description: Description
    model: dict[str, Any]
    """The model's name, and a built-in network's arguments."""
    split: SplitRecord
    reading_seconds: float = 0.0
    reading_warnings: Sequence[str] = ()


def describe_run(
    setup: Setup, command: CommandRecord | None = None, thorough: bool = True
) -> RunDescription:
    """Return a run's description. Unless `thorough`, its checksums cover only a few samples."""
    problem, model = setup.problem, setup.replica.model
    data = _data_in_python(problem) if command is None else command.description
    chosen = _chosen_options(problem, data)
    if command is None:
        given = flag_values(problem.config, problem.config.tuning_or_default)
        given |= {"task": data.task_name, "batch_size": given_batch_size(problem)}
        given["data_parallel"] = given["data_parallel"] or problem.ranks > 1
        del given["device"], given["tensorboard"]  # In Python, each rank may have its own.
    else:
        given, chosen = command.flags, chosen | command.choices
    given = given | _pinned_options(setup)
    left_open = [name for name in chosen if name in given and given[name] is None]
    options = given | {name: value for name, value in chosen.items() if given.get(name) is None}
    facts = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "outside_parameters": sum(x.numel() for x in problem.objective.parameters),
        "patch": data.input_shape[1:] if data.patches else chosen["patch"],
        "samples": {"train": problem.train.count, "val": problem.val.count if problem.val else 0},
        "batch_size": setup.batch_sizes.step,
        "evaluation_batch_size": setup.batch_sizes.whole,
        "device": device_name(problem.device),
        "ranks": problem.ranks,
        "threads": torch.get_num_threads(),
        "versions": {"coarsefine": __version__, "torch": str(torch.__version__)},
    }
    design = {"name": type(model).__name__} if command is None else command.model
    return RunDescription(_observed(setup, thorough), options, left_open, data, design, facts)


def _pinned_options(setup: Setup) -> dict[str, Any]:
    """Return the options that config.yaml spells out, so that later defaults do not change them."""
    problem, config = setup.problem, setup.problem.config
    pinned: dict[str, Any] = {
        "method": methods.settings(config.method),
        "loss": problem.objective.spec.loss,
        "optimizer": config.optimizer_name,
        "lr": setup.replica.updater.peak_lr,
    }
    if config.optimizer_name is not None:
        pinned["weight_decay"] = setup.replica.optimizer.defaults["weight_decay"]
    if problem.train.patch is not None:
        pinned["patch"] = list(problem.grid)
    return pinned


def _chosen_options(problem: Problem, data: Description) -> dict[str, Any]:
    """Return the values with which the run trains, for options that may have been left out."""
    config = problem.config
    return {
        **{name: getattr(config, name) for name in (*identity_of(config), "pretrained")},
        **data.task_options(),
        "patch": config.patch_edges,
        "label_smoothing": config.label_smoothing or 0.0,
        "average": bool(config.average),
        "augment": asdict(config.augment) if type(config.augment) is Augment else None,
    }


def _data_in_python(problem: Problem) -> Description:
    first, preprocessor = problem.train.peek(1), problem.preprocessor
    given = zip(first.entries[: first.input_count], problem.example().tensors, strict=False)
    data = Description(
        problem.task,
        list(first.inputs.shape[1:]),
        list(first.targets.shape[1:]) if first.form is None else [],
        corruption=problem.corruption,
        patches=problem.train.patch is not None,
        inputs=[
            {"key": entry.key, "kind": entry.kind, "shape": [*x.shape[1:]], "dtype": str(x.dtype)}
            for entry, x in given
            if first.form is None
        ],
    )
    if scales := problem.objective.spec.scales:
        data = replace(data, target_std=list(scales))
    if scale := preprocessor.standardiser:
        data = replace(data, input_mean=list(scale.mean), input_std=list(scale.std))
    return data


def _observed(setup: Setup, thorough: bool) -> dict[str, Any]:
    """Return `RunDescription.observed`. Its keys are stored and shown in errors: never change one.

    A user-supplied loss or augmentation is left out, as it may be repaired between attempts.
    """
    problem, model, optimizer = setup.problem, setup.replica.model, setup.replica.optimizer
    corruption, augment = problem.corruption, problem.config.augment
    return {
        "model": model_identity(model, state_of(model)),  # Its wrappers may change.
        "training data": _checksum(problem.train, thorough),
        "validation data": _checksum(problem.val, thorough),
        "task": problem.task.kind,
        "corruption": to_json(asdict(corruption)) if corruption else "none",
        "optimizer": type(optimizer).__name__,
        **{
            f"optimizer's {name}": to_json(optimizer.defaults[name])
            for name in ("momentum", "betas", "weight_decay")
            if isinstance(optimizer.defaults.get(name), int | float | tuple)
        },
        "scheduler": "the default" if problem.config.scheduler is None else "given",
        "Augment": to_json(asdict(augment)) if isinstance(augment, Augment) else "not used",
        "standardising": problem.preprocessor.standardiser is not None,
    }


def _checksum(samples: Samples | None, thorough: bool) -> str:
    if samples is None:
        return "absent"
    text = f"{samples.count} samples of {format_shape(samples.peek(1).inputs.shape[1:])}"
    checksum = samples.checksum(thorough)
    return text if checksum is None else f"{text} (content {checksum})"
