"""What a run writes down about its set-up: the facts in its summary, and its config.yaml."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from coarsefine import methods
from coarsefine.config.options import flags_of, identity_of
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.io.description import Description
from coarsefine.planning.batch_size import given_batch_size
from coarsefine.runs.setup import Setup
from coarsefine.runtime.devices import device_name
from coarsefine.version import __version__


@dataclass(frozen=True)
class CommandRecord:
    """What the command knows of a run, and `fit` does not."""

    flags: dict[str, Any]
    description: Description
    model: dict[str, Any]
    patch: list[int] | None
    reading_seconds: float
    reading_warnings: list[str]
    split: SplitRecord


def facts_of(setup: Setup, command: CommandRecord | None) -> dict[str, Any]:
    """Return the fields that the start event and the summary share."""
    problem, model = setup.problem, setup.replica.model
    if command is None:
        first = problem.train.peek(1)
        shapes = list(first.inputs.shape[1:]), list(first.targets.shape[1:])
        corruption, patches = problem.preprocessor.corruption, problem.train.patch is not None
        data = Description(problem.task, *shapes, corruption=corruption, patches=patches)
        if scales := problem.objective.spec.scales:
            data = replace(data, target_std=list(scales))
        given = zip(first.entries[: first.input_count], problem.example().tensors, strict=False)
        inputs = [
            {"key": e.key, "kind": e.kind, "shape": [*x.shape[1:]], "dtype": str(x.dtype)}
            for e, x in given
        ]
        data = replace(data, inputs=inputs)
    else:
        data = command.description
    patch = problem.config.patch_edges if command is None else command.patch
    if data.patches:
        patch = data.input_shape[1:]
    return {
        "method": methods.settings(problem.config.method),
        "model": {"name": type(model).__name__} if command is None else command.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "data": asdict(data),
        "patch": patch,
        "loss": problem.objective.spec.loss,
        "samples": {"train": problem.train.count, "val": problem.val.count if problem.val else 0},
        "batch_size": setup.batch_sizes.step,
        "evaluation_batch_size": setup.batch_sizes.whole,
        "device": device_name(problem.device),
        "ranks": problem.ranks,
        "threads": torch.get_num_threads(),
        "versions": {"coarsefine": __version__, "torch": str(torch.__version__)},
        "budget": asdict(problem.config.budget),
    }


def config_file(setup: Setup, command: CommandRecord | None) -> dict[str, Any]:
    """Return the contents of config.yaml. Callables that were given to `fit` are left out."""
    problem, config, tuning = setup.problem, setup.problem.config, setup.replica.tuning
    weight_decay = config.weight_decay
    if config.optimizer_name is not None:
        weight_decay = setup.replica.optimizer.defaults["weight_decay"]
    corruption = problem.preprocessor.corruption
    given = config.patch if command is None else command.flags["patch"]
    settled = {
        "method": methods.settings(config.method),
        "loss": problem.objective.spec.loss,
        "patch": given if problem.train.patch is None else list(problem.grid),
        "optimizer": config.optimizer_name,
        "lr": setup.replica.updater.peak_lr,
        "weight_decay": weight_decay,
    }
    if command is not None:
        nodata = command.flags["nodata"]  # JSON, through which it goes, has no NaN.
        return (
            command.flags | settled | ({"nodata": "nan"} if nodata and math.isnan(nodata) else {})
        )
    return {
        **settled,
        config.budget.unit: config.budget.amount,
        "batch_size": given_batch_size(problem),
        "task": corruption.kind if corruption else problem.task.name,
        **{name: getattr(config, name) for name in identity_of(config) if name in flags_of(config)},
        **{name: getattr(tuning, name) for name in flags_of(tuning)},
        "data_parallel": tuning.data_parallel or problem.ranks > 1,
    }
