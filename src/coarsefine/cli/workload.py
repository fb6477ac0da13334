"""From the options that `train` and `compare` share to a model, data and a recipe."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from coarsefine import models
from coarsefine.cli.options import RecipeOptions
from coarsefine.cli.own_model import build_own
from coarsefine.comparison.trials import Workload
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, open_store
from coarsefine.config.tuning import Tuning
from coarsefine.data.augment import Augment
from coarsefine.data.rows import sample_of
from coarsefine.errors import CoarsefineError
from coarsefine.io.description import Description
from coarsefine.io.loading import load

BUILT_IN_LRS = {"resnet": 3e-3, "cifar-resnet": 3e-3, "wide-resnet": 3e-3}
IMAGE_SHIFT = 0.0625
CLASS_SMOOTHING = 0.1


def assemble(
    path: Path, options: RecipeOptions, reading: ReadOptions, tuning: Tuning
) -> tuple[Workload, Description, dict[str, Any]]:
    """The workload, the description of its data, and the record of its model."""
    loaded = load(path, reading, open_store(tuning))
    data = loaded.description
    if counts := options.model == "cosmoflow-mlperf":
        models.cosmoflow.check_counts(*map(sample_of, loaded.train))
    if counts or not options.standardise:
        data = replace(data, input_mean=None, input_std=None)
    built_in = options.model is None or options.model in models.MODELS
    if built_in:
        design = models.design(options.model, data, options.model_options)
        make_model = partial(models.build, **design)
    else:
        design = {"name": options.model}
        make_model = partial(build_own, str(options.model), options.model_options, data)

    images, task = data.image_dtype is not None, data.task
    # Mirroring a measurement also mirrors its blur or its sensor's pattern.
    measured = data.corruption is not None and data.corruption.paired
    flip = images and not measured if options.flip is None else options.flip
    shift = (
        IMAGE_SHIFT * (images and not data.corruption) if options.shift is None else options.shift
    )
    smoothing = options.label_smoothing
    if smoothing and not task.labelled:
        raise CoarsefineError(f"--label-smoothing is for labels, and the task is {task.kind!r}.")
    recipe = Recipe(
        batch_size=options.batch_size,
        accumulate=options.accumulate,
        lr=BUILT_IN_LRS.get(design["name"]) if options.lr is None else options.lr,
        augment=Augment((-1,) if flip else (), shift) if flip or shift else None,
        task=task.kind,
        ignore_index=task.ignored,
        device=options.device,
        tuning=tuning,
        corruption=data.corruption,
        standardiser=data.standardiser(),
        label_smoothing=CLASS_SMOOTHING * (task.kind == "classify")
        if smoothing is None
        else smoothing,
        weight_decay=options.weight_decay,
        target_names=data.target_names,
    )
    return Workload(make_model, loaded.train, loaded.val, recipe), data, design
