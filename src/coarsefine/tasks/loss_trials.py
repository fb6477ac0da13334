"""Tries a user's loss, to see how it takes deep supervision and which parameters it has."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.outputs import deep_supervision_outputs


def fitted_to_loss(
    objective: Objective, recipe: Recipe, model: nn.Module, output: Any, batch: Batch
) -> Objective:
    """Return the objective as the loss needs it. `output` is the model's in eval mode."""
    if objective.task.spatial or not isinstance(output, Tensor):
        with suppress(Exception):  # The probe reports what fails, here and below.
            objective = _with_supervision(objective, recipe, model, output, batch)

    def loss() -> Tensor:
        with suppress(Exception):
            return objective.loss(output, batch, training=False)
        return torch.zeros(())

    objective.find_parameters(model, loss)
    return objective


def _with_supervision(
    objective: Objective, recipe: Recipe, model: nn.Module, output: Any, batch: Batch
) -> Objective:
    spec = objective.spec
    with state_preserved(model), torch.no_grad():
        in_training = batch.map_inputs(Tensor.contiguous).call(model)
    heads = len(deep_supervision_outputs(in_training, spec.output_ndim, spec.single_output))
    if heads < 2 and isinstance(in_training, Tensor):
        return objective
    # With as many samples as heads, a stack of outputs would broadcast against the targets.
    rows = [0, 1, 0] if heads == 2 else [0, 1]
    in_training, output = map_leaves(Tensor, lambda x: x[rows], (in_training, output))
    for way in "all", "stack" if isinstance(in_training, Tensor) else "list", "each":
        tried = Objective(recipe, replace(spec, supervision=way), batch.inputs.device)
        with suppress(Exception), tried.state_preserved(), warnings.catch_warnings(action="error"):
            tried.loss(in_training, batch[rows])
            tried.loss(output, batch[rows], training=False)
            return tried
    return objective
