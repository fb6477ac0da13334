"""`evaluate`."""

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coarsefine.api.load import Predictor
from coarsefine.api.signature import check_keywords
from coarsefine.config.training import TrainConfig
from coarsefine.errors import CoarsefineError
from coarsefine.inference import evaluating
from coarsefine.planning.batch_size import choose_batch_sizes
from coarsefine.runtime.devices import without_tf32
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.coarse_model import CoarseModel
from coarsefine.surgery.state import gradients_preserved
from coarsefine.training.evaluation import score
from coarsefine.training.preparation import TrainingData, is_structured, prepared

OPTIONS = {
    *("task", "loss", "step", "metrics", "keys", "kinds", "ignore_index", "class_weights"),
    *("label_smoothing", "patch", "periodic", "keep_axes", "batch_size", "device", "seed"),
    "tuning",
}


def evaluate(model: nn.Module | Predictor, data: Any, **options: Any) -> dict[str, float]:
    """Return the metrics of a model on all of `data`, as `fit` computes them. No weight changes.

    Args:
        model: A module, such as `run.model`, or what `load` returns, with its preprocessing.
        data: In any form that `fit` takes. For the result of `load` it may also be a path.
        **options: Those of `fit` that say how to score: task, loss, step, metrics, keys, kinds,
            ignore_index, class_weights, label_smoothing, patch, periodic, keep_axes, batch_size,
            device, seed and tuning. A detector needs no step, and then gets no loss.
    """
    check_keywords("evaluate", options, OPTIONS)
    trained = model.trained if isinstance(model, Predictor) else None
    if isinstance(data, str | PathLike):
        if trained is None or options:
            raise CoarsefineError(
                "Files are scored as a run's own were. Pass coarsefine.load(run) as the model, "
                "and no options."
            )
        return evaluating.evaluate(trained, Path(data).expanduser(), trained.reading, None)[
            "metrics"
        ]
    if trained is not None:
        options = evaluating.scoring_options(trained, options) | options
    network = model.model if isinstance(model, Predictor) else model
    config = TrainConfig(**options)
    given = TrainingData.of(data, None, config)
    has_no_loss = (config.step or config.loss) is None and is_structured(given.train, config)
    if has_no_loss:  # A detector's metrics need none.
        config = replace(config, step=lambda *_: torch.zeros((), requires_grad=True), keys=None)
    if trained is not None:
        stored = trained.data
        given = replace(given, standardiser=stored.standardiser(), targets=stored.known_targets)
    growth = None if trained is None else trained.growth
    tile = network.resolution.tile if isinstance(network, CoarseModel) else None
    with (
        gradients_preserved(network),
        prepared(network, replace(given, name="data"), config) as problem,
    ):
        size = choose_batch_sizes(problem, counts_windows=False).whole
        forward = partial(problem.objective.forward, network)
        reseed(config.seed, "evaluation")
        with without_tf32(problem.device):
            sums = score(
                network,
                forward,
                problem,
                problem.train,
                size,
                None,
                problem.group,
                None,
                tile,
                growth,
            )
        return {k: x for k, x in sums.result().items() if not (has_no_loss and k == "loss")}
