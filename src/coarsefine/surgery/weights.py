"""What a model's layers and weights say about how to train it."""

import math
from statistics import median

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv, NormWithStatistics

TRAINED_BATCHES = 100
"""Fewer passes than this were a check of the shapes, and no training."""
LEARNED = 1.3
"""Training takes a matrix's largest singular value to more than this times a random matrix's."""
RANDOM = 1.15
"""A random matrix stays below this."""
FEWEST_MATRICES = 3
"""One or two matrices may owe their structure to their initialisation."""
SMALLEST_SIDE, ROWS, COLUMNS, MATRICES = 16, 64, 4096, 9
"""Only a corner of a few matrices is examined, so that it takes milliseconds."""


def is_pretrained(model: nn.Module) -> bool:
    """Return whether a model's running statistics or its weights show that it has been trained."""
    if has_trained_statistics(model):
        return True
    matrices = [p.flatten(1) for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    matrices = [m[:ROWS, :COLUMNS] for m in matrices if min(m.shape) >= SMALLEST_SIDE]
    some = matrices[:: max(1, len(matrices) // MATRICES)]
    return len(some) >= FEWEST_MATRICES and median(map(_largest_singular_value, some)) > LEARNED


def looks_random(weight: Tensor) -> bool:
    """Return whether a layer's weight shows no sign of training."""
    return _largest_singular_value(weight.flatten(1)[:ROWS, :COLUMNS]) < RANDOM


def has_trained_statistics(model: nn.Module) -> bool:
    """Return whether batch norm has seen data."""
    return any(_has_seen_data(module) for module in model.modules())


def _has_seen_data(module: nn.Module) -> bool:
    variance = getattr(module, "running_var", None)
    if not isinstance(variance, Tensor) or bool((variance == 1).all()):
        return False
    batches = int(getattr(module, "num_batches_tracked", None) or 0)
    return batches == 0 or batches >= TRAINED_BATCHES  # Old weights have no count of batches.


def normalised_share(model: nn.Module) -> float:
    """Return the number of normalisation layers over that of convolutions and linear layers."""
    kinds = NormWithStatistics, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm
    norms = sum(isinstance(module, kinds) for module in model.modules())
    return norms / max(1, sum(isinstance(module, Conv | nn.Linear) for module in model.modules()))


def ordinary_share(model: nn.Module) -> float:
    """Return the share of the trained weights that are in convolutions and linear layers."""
    layers = (m for m in model.modules() if isinstance(m, Conv | nn.Linear))
    ordinary = {id(parameter) for layer in layers for parameter in layer.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = sum(parameter.numel() for parameter in trained)
    return sum(p.numel() for p in trained if id(p) in ordinary) / max(1, total)


def _largest_singular_value(matrix: Tensor) -> float:
    """Return it as a multiple of that of a random matrix with the same shape and deviation."""
    values = matrix.detach().to("cpu", torch.float32).nan_to_num(0, 0, 0)
    values = values - values.mean()
    random = float(values.std()) * sum(map(math.sqrt, values.shape))
    return float(torch.linalg.matrix_norm(values, 2)) / random if random > 0 else 0.0
