"""Refuses samples that are too large to train on whole, before memory runs out."""

import math

import torch
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.patch_size import WHOLE_CELLS
from coarsefine.data.sources import too_large_error
from coarsefine.data.store import usable_memory
from coarsefine.surgery.modes import modes_preserved
from coarsefine.surgery.state import tensors


def check_memory(model: nn.Module, sample: Batch, device: torch.device, recipe: Recipe) -> None:
    """Raise if what the probe's pass on such samples keeps for its gradient would not fit.

    A process that runs out of main memory is killed. On a GPU the probe gets an error to report.
    """
    if math.prod(sample.grid) < WHOLE_CELLS or device.type != "cpu":
        return
    count = min(2, recipe.batch_size or 2)
    needed = _saved_bytes(
        model, sample.map(lambda x: torch.empty(count, *x.shape[1:], device="meta"))
    )
    if recipe.tuning_or_default.mixed_precision:
        needed //= 2
    if needed > (room := usable_memory()):
        raise too_large_error(sample.inputs.shape[1:], needed, room)


def _saved_bytes(model: nn.Module, batch: Batch) -> int:
    """Return the bytes that autograd saves, from a pass with no values, or 0 if that fails."""
    saved: dict[int, Tensor] = {}
    state = {
        name: torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)
        for name, tensor in tensors(model).items()
    }
    try:
        with (
            modes_preserved(model),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(
                lambda x: saved.setdefault(id(x), x), lambda x: x
            ),
        ):
            model.train()
            batch.call(
                lambda *args, **kwargs: torch.func.functional_call(model, state, args, kwargs)
            )
    except Exception:  # A model may look at its values.
        return 0
    return sum(tensor.nbytes for tensor in saved.values())
