"""Refuses samples that are too large to train on whole, before memory runs out."""

import math

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.data.sources import too_large_error
from coarsefine.data.store import usable_memory
from coarsefine.surgery.state import modes_preserved, tensors

LARGE_SAMPLE = 2**21


def check_memory(model: nn.Module, sample: Batch, device: torch.device) -> None:
    """Raise if what a pass on two such samples keeps for its gradient would not fit."""
    if math.prod(sample.grid) < LARGE_SAMPLE or device.type not in ("cpu", "cuda"):
        return
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else usable_memory()
    if (needed := _saved_bytes(model, (2, *sample.inputs.shape[1:]))) > room:
        raise too_large_error(sample.inputs.shape[1:], needed, room)


def _saved_bytes(model: nn.Module, shape: tuple[int, ...]) -> int:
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
            torch.func.functional_call(model, state, torch.empty(shape, device="meta"))
    except Exception:  # A model may look at its values.
        return 0
    return sum(tensor.nbytes for tensor in saved.values())
