"""From the user's model and data to a checked `Problem`, with the model on its device."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from coarsefine.config.checks import axes_of
from coarsefine.config.restoration import as_restoration
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.cases import open_cases
from coarsefine.data.disk_cache import Key
from coarsefine.data.mappings import with_keys
from coarsefine.data.opening import open_samples
from coarsefine.data.patch_size import patch_of
from coarsefine.data.patches import PatchSamples
from coarsefine.data.samples import Samples
from coarsefine.data.sources import file_names
from coarsefine.data.standardise import Standardiser
from coarsefine.data.store import Store, open_cache
from coarsefine.data.streams import as_loader
from coarsefine.data.structure import Columns
from coarsefine.data.structured import Structure, has_listed_targets
from coarsefine.data.tiles import cut_into_tiles
from coarsefine.errors import CoarsefineError, DifferingShapesError
from coarsefine.executors.compiling import eager
from coarsefine.runtime.devices import (
    as_current,
    choose_device,
    device_and_dtype,
    explaining_mixed_devices,
)
from coarsefine.runtime.distributed import process_group
from coarsefine.runtime.process import process_tuned
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.surgery.extra_state import extra_state_preserved
from coarsefine.surgery.messages import without_own_messages
from coarsefine.surgery.state import model_identity, moved_to, training_on
from coarsefine.surgery.weights import first_kernel
from coarsefine.tasks.base import KnownTargets
from coarsefine.tasks.label_values import check_head_width
from coarsefine.tasks.memory import check_memory
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import Problem, check_problem
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.pairs import as_pairs, make_pairs
from coarsefine.tasks.step_problem import check_step_problem


@dataclass(frozen=True)
class TrainingData:
    """Inputs and targets in any form that `fit` takes, and what is done to them on the way."""

    train: Any
    val: Any = None
    corruption: Corruption | None = None
    standardiser: Standardiser | None = None
    targets: KnownTargets = field(default_factory=KnownTargets)
    spacing: Sequence[float] | None = None
    key: Key | None = None
    """Under which the data and its levels are cached for later runs."""
    has_missing_cells: bool = False
    marks_padding: bool = True
    """Whether the loss leaves out the padding of patches. A user's loop would not know to."""
    name: str = "train"
    """What errors call `train`."""
    val_names: Sequence[str] | None = None

    @classmethod
    def of(cls, train: Any, val: Any, recipe: Recipe) -> "TrainingData":
        """Return the data that was given in Python. A restoration's clean samples become pairs."""
        name, group = recipe.tuning_or_default.cache_key, process_group(recipe.tuning_or_default)
        keys = recipe.keys if recipe.step is None else None  # A step gets whole samples.
        train, val = (
            as_loader(with_keys(given, keys, recipe.batch_size), split, recipe.batch_size, group)
            for split, given in (("train", train), ("val", val))
        )
        if (restoration := as_restoration(recipe.task)) is None:
            key = Key(str(name), "samples") if name else None
            return cls(train, val, key=key, val_names=file_names(train if val is None else val))
        store = open_cache(recipe.tuning_or_default)
        if (patch := recipe.patch_edges) is not None:
            train = cut_into_tiles(as_pairs(train), patch, "train", store)
            val = None if val is None else cut_into_tiles(as_pairs(val), patch, "val", store)
        train, val, corruption = make_pairs(restoration, train, val, store)
        key = Key(str(name), "samples", f"{corruption} {patch}") if name else None
        return cls(train, val, corruption, key=key)


@contextmanager
def placed(model: nn.Module, recipe: Recipe) -> Iterator[torch.device]:
    """Put the model on its training device and tune the process. Undo both afterwards."""
    device = choose_device(recipe.device, *device_and_dtype(model))
    with (
        as_current(device),
        generators_preserved(),
        eager(),
        process_tuned(recipe.tuning_or_default, cuda=device.type != "cpu"),
        training_on(model, device),
        without_own_messages(model),
        moved_to(recipe.step or recipe.loss, device),
        explaining_mixed_devices(device),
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
        if is_structured(data.train, config):
            data = _in_own_structure(data, model, config)
        train, val = _open_splits(data, config, open_cache(tuning))
        dtype = device_and_dtype(model)[1]
        preprocessor = Preprocessor(
            config, device, dtype, data.standardiser, data.has_missing_cells
        )
        with extra_state_preserved(model):
            if train.entries[0].form is not None:
                problem = check_step_problem(model, train, val, preprocessor)
            else:
                check_memory(model, train.peek(1), device, config)
                known = data.targets, data.corruption, data.name
                problem = check_problem(model, train, val, preprocessor, *known)
        check_head_width(problem.task, problem.labels, data.targets.names)
        train.prepare_sampling()
        metrics = list(problem.metrics.by_name)
        group.check_same({"model": model_identity(model), "task": problem.task, "metrics": metrics})
        problem = replace(problem, spacing=data.spacing, val_names=data.val_names)
        with closing(train):
            yield replace(problem, group=group, kept_axes=_kept_axes(model, problem))


def is_structured(train: Any, recipe: Recipe) -> bool:
    """Return whether the data is more than pairs of tensors, so that a step has to take it."""
    if isinstance(train, Columns):
        return False
    return recipe.step is not None or has_listed_targets(train, recipe.kinds or {})


def _in_own_structure(data: TrainingData, model: nn.Module, recipe: Recipe) -> TrainingData:
    keys = None if recipe.step is None else recipe.keys
    structure = Structure(data.train, keys, recipe.kinds or {}, first_kernel(model))
    val = None if data.val is None else structure.read(data.val, "val")
    return replace(data, train=structure.read(data.train, data.name), val=val)


def _kept_axes(model: nn.Module, problem: Problem) -> tuple[int, ...]:
    """Return `keep_axes`, and any first axes that a step must take apart, such as a video's."""
    dims = len(problem.grid)
    leading = dims - (len(first_kernel(model)[1:]) or dims) if problem.objective.step else 0
    return tuple(sorted({*range(leading), *axes_of("keep_axes", problem.config.keep_axes, dims)}))


def _open_splits(
    data: TrainingData, config: TrainConfig, store: Store | None
) -> tuple[Samples, Samples | None]:
    """Open train and val: as patches if that is asked for, or if their samples differ in shape."""
    # A restoration's samples have been cut into tiles, and patches need a task's targets.
    may_cut = data.corruption is None and config.step is None

    def opened(given: Any, name: str, patch: Sequence[int] | None, must_cut: bool) -> Samples:
        key = data.key and data.key.part(name)
        if not must_cut:
            try:
                samples = open_samples(given, name, store, key)
                samples.check_one_shape()
                return samples
            except DifferingShapesError as error:
                if not (may_cut and _has_gridded_targets(given, name)):
                    raise error from None
        cases = open_cases(given, name, store)
        kept = axes_of("keep_axes", config.keep_axes, len(cases[0].grid))
        grid = patch_of(cases, patch, data.spacing, kept if name != "val" else ())
        patches = PatchSamples(
            cases, grid, data.has_missing_cells, store, key, config.kinds, data.marks_padding
        )
        patches.check_finite_inputs()
        if isinstance(given, DataLoader) and name == "train" and (given.batch_size or 1) > 1:
            patches.loader_batch_size = given.batch_size
        return patches

    train = opened(data.train, data.name, config.patch_edges, may_cut and config.patch is not None)
    if data.val is None:
        return train, None
    return train, opened(data.val, "val", train.peek(1).grid, train.patch is not None)


def _has_gridded_targets(data: Any, name: str) -> bool:
    try:
        first = open_cases(data, name, None)[0]
    except CoarsefineError:
        return False
    return len(first.grid) > 1 or first.target_grid == first.grid
