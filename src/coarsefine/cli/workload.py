"""From the options that `train`, `plan` and `compare` share to a model, its data and its recipe."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from coarsefine import models
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.own_model import build_own
from coarsefine.comparison.trials import Workload
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import CommandDefaults, Recipe
from coarsefine.data.augment import Augment
from coarsefine.data.kept import Key
from coarsefine.data.rows import spread_subset
from coarsefine.data.store import Store, open_store
from coarsefine.io.description import Description
from coarsefine.io.loading import Loaded, load
from coarsefine.io.symmetry import Objections, objections
from coarsefine.runs.init_from import EarlierRun
from coarsefine.runs.stored import StoredSettings
from coarsefine.training.preparation import TrainingData

RESNETS = ("resnet", "cifar-resnet", "wide-resnet")


class Assembled(NamedTuple):
    workload: Workload
    description: Description
    design: dict[str, Any]
    """The model's name, and a built-in network's arguments."""
    patch: list[int] | None
    key: Key
    """For the cache between runs. The workload's data has none, so that timings start alike."""
    notes: list[str]
    """Why a default was not used."""


def assemble(
    path: Path,
    options: ModelOptions,
    recipe: Recipe,
    reading: ReadOptions,
    stored: StoredSettings | None = None,
    earlier: EarlierRun | None = None,
) -> Assembled:
    """Read the data and settle the command's defaults, or take what a resumed run has `stored`.

    A run that starts from an `earlier` one has its network and standardisation.
    """
    if stored is not None:
        reading = stored.complete_reading(reading)
    loaded = load(path, reading, store := open_store(recipe.tuning_or_default))
    data = loaded.description
    design = _design(options, data, stored)
    if earlier is not None and stored is None:
        design = _design_like(earlier.summary["model"], options, data) or design
        before = earlier.data
        if before.input_shape[0] == data.input_shape[0] and before.own_scale == data.own_scale:
            data = replace(data, input_mean=before.input_mean, input_std=before.input_std)
    if takes_counts := design["name"] == "cosmoflow-mlperf":
        assert isinstance(loaded.train, tuple)
        models.cosmoflow.check_counts(*map(spread_subset, loaded.train))
    if takes_counts or not options.standardise:
        data = replace(data, input_mean=None, input_std=None)
    elif stored is not None and stored.data.input_mean is not None:
        data = replace(data, input_mean=stored.data.input_mean, input_std=stored.data.input_std)

    make_model = partial(models.build, **design)
    if "options" not in design:
        make_model = partial(build_own, design["name"], options.model_options, data)
    if recipe.lr is None and recipe.asks_for_adamw and design["name"] in RESNETS:
        recipe = replace(recipe, lr=CommandDefaults.RESNET_LR)
    if recipe.label_smoothing is None and data.task.kind == "classify" and recipe.loss != "focal":
        recipe = replace(recipe, label_smoothing=CommandDefaults.LABEL_SMOOTHING)
    augment, notes = _augment(options, loaded, stored, store)
    recipe = replace(recipe, augment=augment, task=data.task.name, ignore_index=data.task.ignored)
    recipe = replace(recipe, patch=data.input_shape[1:] if data.patches else None)
    training_data = TrainingData(
        loaded.train, loaded.val, data.corruption, data.standardiser(), data.names, data.spacing
    )
    training_data = replace(training_data, has_missing_cells=bool(data.missing))
    patch = loaded.catalogue.patch or reading.patch_edges
    workload = Workload(make_model, training_data, recipe)
    return Assembled(workload, data, design, patch, loaded.key, notes)


def _design(
    options: ModelOptions, data: Description, stored: StoredSettings | None
) -> dict[str, Any]:
    if options.model is not None and options.model not in models.MODELS:
        return {"name": options.model}
    if stored is None or "options" not in stored.model:
        return models.design(options.model, data, options.model_options)
    design = models.design(options.model or stored.model["name"], data, options.model_options)
    if design["name"] == stored.model["name"]:
        design["options"] = stored.model["options"] | options.model_options
    return design


def _design_like(
    before: dict[str, Any], options: ModelOptions, data: Description
) -> dict[str, Any] | None:
    """Return an earlier run's built-in network for this data, unless another model is named."""
    name = before["name"]
    if "options" not in before or options.model not in (None, name.removeprefix("restoration-")):
        return None
    design = models.design(name, data, options.model_options)
    of_data = {k: v for k, v in design["options"].items() if k in models.FROM_DATA}
    kept = {k: v for k, v in before["options"].items() if k not in models.FROM_DATA}
    return {"name": name, "options": kept | of_data | options.model_options}


def _augment(
    options: ModelOptions, loaded: Loaded, stored: StoredSettings | None, store: Store
) -> tuple[Augment | None, list[str]]:
    data, flip, shift, notes = loaded.description, False, 0.0, []
    if stored is not None:
        if stored.augment is not None:
            flip, shift = bool(stored.augment.flip), stored.augment.shift
    elif data.image_dtype is not None:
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
    return Augment((-1,) if flip else (), shift) if flip or shift else None, notes
