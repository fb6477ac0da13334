"""`plan`."""

import json
from dataclasses import replace
from typing import Any

from torch import nn

from coarsefine import methods
from coarsefine.api.signature import check_keywords
from coarsefine.config.options import names_of
from coarsefine.config.training import TrainConfig
from coarsefine.data.store import one_store
from coarsefine.runs.run import forecast_run
from coarsefine.runtime.files import to_json
from coarsefine.surgery.state import gradients_preserved
from coarsefine.training.preparation import TrainingData


def plan(model: nn.Module, train: Any, val: Any = None, **options: Any) -> dict[str, Any]:
    """Return what `fit` would do with the same arguments, and why. The model is left as it was.

    The result is what `coarsefine plan --json` prints: `stages`, each with its level, steps,
    seconds and memory, `reasons`, `warnings`, and under the method auto `grids` and `fingerprint`.
    """
    check_keywords("plan", options, names_of(TrainConfig))
    config = TrainConfig(**options)
    config = replace(config, method=methods.resolve(config.method))
    config.check_budget()
    with one_store(), gradients_preserved(model):
        found = forecast_run(model, TrainingData.of(train, val, config), config)
    return json.loads(to_json(found or {}))
