"""From the options that `train`, `plan` and `compare` share to a model, its data and its recipe."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from coarsefine import methods, models
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.own_model import build_own
from coarsefine.comparison.trials import Workload
from coarsefine.config.options import flag_values
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import CommandDefaults, Recipe
from coarsefine.data.augment import Augment
from coarsefine.data.disk_cache import Key
from coarsefine.data.rows import spread_subset
from coarsefine.data.store import Store, open_store
from coarsefine.io.catalogue import stacked_pair
from coarsefine.io.description import Description
from coarsefine.io.loading import Loaded, load
from coarsefine.io.symmetry import Objections, objections
from coarsefine.plans import Method
from coarsefine.runs.description import RunDescription
from coarsefine.runs.init_from import EarlierRun
from coarsefine.runs.record import CommandRecord
from coarsefine.runs.split import StoredSplit
from coarsefine.training.preparation import TrainingData

RESNETS = ("resnet", "cifar-resnet", "wide-resnet")
UNIT_RANGE = 10
"""A network soon learns an output's scale or offset if it is within this factor of one."""


class Assembled(NamedTuple):
    workload: Workload
    record: CommandRecord
    key: Key
    """For the cache between runs. The workload's data has none, so that timings start alike."""
    notes: list[str]
    """What was done to the files, and why a default was not used."""


def assemble(
    path: Path,
    options: ModelOptions,
    recipe: Recipe,
    reading: ReadOptions,
    stored: RunDescription | None = None,
    earlier: EarlierRun | None = None,
    split: StoredSplit | None = None,
    method: Method | None = None,
) -> Assembled:
    """Read the data and settle the command's defaults.

    A run that is `stored`, or that starts from an `earlier` one, has that run's network and
    standardisation. `split` is that of either run. A comparison has no one `method`.
    """
    loaded = load(path, reading, store := open_store(recipe.tuning_or_default), split)
    data, flags = (
        loaded.description,
        flag_values(recipe, options, reading, recipe.tuning_or_default),
    )
    stays_full = method and methods.resolution_for(method, recipe.resolution, True) == "full"
    design = _design(options, data, stored or earlier, may_stay_coarse=not stays_full)
    if earlier is not None:
        before = earlier.data
        if before.input_shape[0] == data.input_shape[0] and before.own_scale == data.own_scale:
            data = replace(data, input_mean=before.input_mean, input_std=before.input_std)
    if takes_counts := design["name"] == "cosmoflow-mlperf":
        models.cosmoflow.check_counts(*map(spread_subset, stacked_pair(loaded.train)))
    if takes_counts or not options.standardise:
        data = replace(data, input_mean=None, input_std=None)
    elif stored is not None and stored.data.input_mean is not None:
        data = replace(data, input_mean=stored.data.input_mean, input_std=stored.data.input_std)
    if stored is not None:
        data = replace(data, spacing=stored.data.spacing)

    make_model = partial(models.build, **design)
    if "options" not in design:
        build = partial(build_own, design["name"], options.model_options, data)
        if other_run := stored or earlier:
            scales = other_run.data.scales_outputs and data.target_std is not None
        else:
            scales = options.standardise and _needs_target_units(build, data)
        data = replace(data, scales_outputs=scales)
        make_model = partial(_user_supplied_model, build, data)
    if recipe.loss is None and data.target_std and data.corruption is None:
        recipe = replace(recipe, loss=CommandDefaults.VALUE_LOSS)
    if recipe.lr is None and recipe.asks_for_adamw and design["name"] in RESNETS:
        recipe = replace(recipe, lr=CommandDefaults.RESNET_LR)
    if recipe.label_smoothing is None and data.task.kind == "classify" and recipe.loss != "focal":
        recipe = replace(recipe, label_smoothing=CommandDefaults.LABEL_SMOOTHING)
    flip, shift, notes = _augmentation(options, loaded, store)
    augment = Augment((-1,) if flip else (), shift) if flip or shift else None
    recipe = replace(recipe, augment=augment, task=data.task.name, ignore_index=data.task.ignored)
    recipe = replace(recipe, patch=data.input_shape[1:] if data.patches else None)
    training_data = TrainingData(
        loaded.train,
        loaded.val,
        data.corruption,
        data.standardiser(),
        data.known_targets,
        data.spacing,
        has_missing_cells=data.missing,
        val_names=loaded.scored_files,
    )
    choices = loaded.options | {"flip": flip, "shift": shift}
    choices["patch"] = choices["patch"] or reading.patch_edges
    record = CommandRecord(flags, choices, data, design, loaded.record)
    workload = Workload(make_model, training_data, recipe)
    if method is None and (deeper := _design(options, data, None, False)) != design:
        workload = replace(workload, make_deeper_model=partial(models.build, **deeper))
    return Assembled(workload, record, loaded.key, [*loaded.catalogue.notes, *notes])


def _user_supplied_model(build: Callable[[], nn.Module], data: Description) -> nn.Module:
    return models.in_target_units(build(), data)


def _needs_target_units(build: Callable[[], nn.Module], data: Description) -> bool:
    """Return whether the targets are far from unit scale, while the model's outputs are near it."""
    if data.corruption is not None or data.target_mean is None or data.target_std is None:
        return False
    moments = zip(data.target_mean, data.target_std, strict=True)
    if all(
        std > 1 / UNIT_RANGE and max(std, abs(mean) / std) < UNIT_RANGE for mean, std in moments
    ):
        return False
    model = build().eval()
    try:
        with torch.no_grad():
            output = model(torch.randn(2, *data.input_shape, generator=torch.Generator()))
        size = float(output.square().mean().sqrt())
    except Exception:  # It gives no single tensor, or the checks before training will say why.
        return False
    return output.ndim > 1 and output.shape[1] == data.outputs and 1e-3 < size < UNIT_RANGE


def _design(
    options: ModelOptions,
    data: Description,
    other_run: RunDescription | EarlierRun | None,
    may_stay_coarse: bool,
) -> dict[str, Any]:
    """Return the model's name and a built-in network's arguments, by default the other run's."""
    if options.model is not None and options.model not in models.MODELS:
        return {"name": options.model}
    before = other_run.model if other_run else {}
    name = before["name"] if "options" in before else None
    if name is None or options.model not in (None, name, name.removeprefix("restoration-")):
        return models.design(options.model, data, options.model_options, may_stay_coarse)
    for_this_data = models.design(name, data, options.model_options)["options"]
    arguments = before["options"]
    if isinstance(other_run, EarlierRun):
        arguments = {key: x for key, x in arguments.items() if key not in models.FROM_DATA}
        arguments |= {key: x for key, x in for_this_data.items() if key in models.FROM_DATA}
    return {"name": name, "options": arguments | options.model_options}


def _augmentation(
    options: ModelOptions, loaded: Loaded, store: Store
) -> tuple[bool, float, list[str]]:
    """Return the values of `flip` and `shift`, and why a default was not used."""
    data, flip, shift, notes = loaded.description, False, 0.0, []
    if data.image_dtype is not None:
        # Mirroring a measurement also mirrors its blur or its sensor's pattern.
        if data.corruption is None or not data.corruption.paired:
            flip = CommandDefaults.FLIP
        if data.corruption is None:
            shift = CommandDefaults.SHIFT
        if options.flip is None or options.shift is None:
            check = partial(objections, loaded.train, data, shift)
            found = Objections(*store.remembered(loaded.key.part("symmetry"), check))
            if found.flip and options.flip is None:
                flip = False
                notes.append(f"No mirroring, since {found.flip}. --flip turns it on.")
            if found.shift and options.shift is None:
                notes.append(f"No shifts, since {found.shift}. --shift {shift} turns them on.")
                shift = 0.0
    flip = flip if options.flip is None else options.flip
    shift = shift if options.shift is None else options.shift
    return flip, shift, notes
