"""What a model's layers and weights say about how to train it."""

import math

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv, NormWithStatistics

TRAINED_BATCHES = 100
"""Fewer passes than this were a check of the shapes, and no training."""
GAINS = ("gamma", "gain", "layer_scale")
"""The usual names of a parameter that scales each channel and starts as a constant."""
RANDOM = 1.15
"""A random matrix's largest singular value stays below this many times the expected one."""
FEWEST_MATRICES = 3
"""One or two matrices may owe their structure to their initialisation."""
SMALLEST_SIDE, ROWS, COLUMNS, MATRICES = 16, 64, 4096, 32
"""Only a corner of some matrices is examined, so that it takes milliseconds."""


def sign_of_training(model: nn.Module) -> str | None:
    """Return what shows that some part of a model has been trained, or None if nothing does."""
    for name, module in model.named_modules():
        if source := _hugging_face_source(module):
            return f"{name or 'it'} was loaded from {source}"
        if _has_seen_data(module):
            return f"the batch norm {name} has seen data"
        if _has_learned_gains(module):
            return f"the gains of {name or 'its layer'} have left their constant start"
    matrices = [p.flatten(1) for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    matrices = [matrix for matrix in matrices if min(matrix.shape) >= SMALLEST_SIDE]
    some = matrices[:: max(1, len(matrices) // MATRICES)]
    if (learned := sum(not looks_random(matrix) for matrix in some)) >= FEWEST_MATRICES:
        return f"{learned} of {len(some)} weight matrices have more structure than random ones"
    return None


def _hugging_face_source(module: nn.Module) -> str | None:
    """Return the name from which `from_pretrained` loaded a module's weights, if it did.

    The name alone is no sign, since a random model that is made from the same config has it too.
    Nor is timm's `pretrained_cfg`, which is the same with and without the weights.
    """
    name = vars(module).get("name_or_path")
    if name and any(getattr(p, "_is_hf_initialized", False) for p in module.parameters()):
        return str(name)
    return None


def _has_learned_gains(module: nn.Module) -> bool:
    """Return whether a layer's gains for its channels, and their biases, are no longer constant.

    Some initialisations draw gains at random. They leave the biases at zero, or else a batch norm's
    statistics show that it has never run.
    """
    variance = getattr(module, "running_var", None)
    if isinstance(variance, Tensor) and _is_constant(variance):
        return False
    own = dict(module.named_parameters(recurse=False))
    # Many libraries have normalisation layers of their own, with no base class in common.
    is_norm = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
    names = ("weight", *GAINS) if is_norm else GAINS
    gains = [own[name] for name in names if name in own and own[name].squeeze().ndim == 1]
    return bool(gains) and not any(map(_is_constant, (gains[0], own.get("bias", gains[0]))))


def _is_constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[:1]).all())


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


def first_kernel(model: nn.Module) -> tuple[int, ...]:
    """Return the input channels and the edges of the first convolution with the most axes.

    It is empty if all are pointwise, since those may act on flattened cells.
    """
    wide = (m for m in model.modules() if isinstance(m, Conv) and max(m.kernel_size) > 1)
    return max(((m.in_channels, *m.kernel_size) for m in wide), key=len, default=())


def has_learned(module: nn.Module) -> bool:
    """Return whether one layer's own weights or statistics show training."""
    matrices = (p for p in module.parameters(recurse=False) if p.ndim > 1 and p.is_floating_point())
    large = (p for p in matrices if min(p.flatten(1).shape) >= SMALLEST_SIDE)
    return _has_seen_data(module) or _has_learned_gains(module) or not all(map(looks_random, large))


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
