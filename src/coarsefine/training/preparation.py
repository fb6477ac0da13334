"""From the user's model and data to a checked `Problem`, with the model on its device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from coarsefine.config.restoration import as_restoration
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.sources import open_samples
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import open_cache
from coarsefine.executors.compiling import eager
from coarsefine.runtime.devices import choose_device, device_and_dtype
from coarsefine.runtime.distributed import process_group
from coarsefine.runtime.process import process_tuned
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.surgery.state import model_identity, training_on
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import Problem, check_problem
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.pairs import make_pairs


@dataclass(frozen=True)
class TrainingData:
    """Inputs and targets in any form that `fit` takes, and what is done to them on the way."""

    train: Any
    val: Any = None
    corruption: Corruption | None = None
    standardiser: Standardiser | None = None
    target_names: Sequence[str] | None = None

    @classmethod
    def of(cls, train: Any, val: Any, recipe: Recipe) -> "TrainingData":
        """Return the data that was given in Python. A restoration's clean samples become pairs."""
        if (restoration := as_restoration(recipe.task)) is None:
            return cls(train, val)
        return cls(*make_pairs(restoration, train, val, open_cache(recipe.tuning_or_default)))


@contextmanager
def placed(model: nn.Module, recipe: Recipe) -> Iterator[torch.device]:
    """Put the model on its training device and tune the process. Undo both afterwards."""
    device = choose_device(recipe.device, device_and_dtype(model)[0])
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        generators_preserved(),
        eager(),
        process_tuned(recipe.tuning_or_default, cuda=device.type == "cuda"),
        training_on(model, device),
    ):
        yield device


@contextmanager
def prepared(model: nn.Module, data: TrainingData, config: TrainConfig) -> Iterator[Problem]:
    """Place the model, open the data, and check them against each other and across ranks."""
    tuning = config.tuning_or_default
    group = process_group(tuning)
    group.check_same(
        {"val": "absent" if data.val is None else "given", "setting cache": tuning.cache}
    )
    with placed(model, config) as device:
        reseed(config.seed, "reading")
        store = open_cache(tuning)
        train = open_samples(data.train, "train", store)
        val = None if data.val is None else open_samples(data.val, "val", store)
        dtype = device_and_dtype(model)[1]
        preprocessor = Preprocessor(config, device, dtype, data.corruption, data.standardiser)
        problem = check_problem(model, train, val, preprocessor, data.target_names)
        metrics = list(problem.metrics.by_name)
        group.check_same({"model": model_identity(model), "task": problem.task, "metrics": metrics})
        yield replace(problem, group=group)
