"""Decides, once for a run, whether a model under its user's loss gives logits or probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.surgery.modes import modes_preserved
from coarsefine.tasks.outputs import main_output

SQUASHING = ("Sigmoid", "Softmax", "Hardsigmoid")
"""The beginnings of the names of autograd's nodes."""
RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute")
AVERAGING = ("Mean", "Upsample", "AdaptiveAvgPool", "Clone", "Clamp", "Transpose", "ToCopy")


def gives_probabilities(
    model: nn.Module, batch: Batch, loss: Callable[[Any, Tensor], Tensor]
) -> bool:
    """Return whether the model ends in a sigmoid or softmax, or the loss wants outputs up to one.

    The values cannot tell, since small logits lie between 0 and 1 too. `loss` takes the model's
    output and the first target, on the CPU.
    """
    with modes_preserved(model), torch.enable_grad():
        model.eval()
        output = batch.map_inputs(Tensor.contiguous).call(model)
    node = main_output(output).grad_fn
    while node is not None and node.name().startswith((*RESHAPING, *AVERAGING)):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(SQUASHING):
        return True
    if main_output(output).numel() != batch.targets.numel():
        return False  # There is a score for each class.

    def loss_at(value: float) -> float:
        outputs = map_leaves(Tensor, lambda x: torch.full_like(x, value, device="cpu"), output)
        return float(loss(outputs, torch.ones_like(batch.targets, device="cpu")))

    try:
        at_one = loss_at(1)
    except Exception:
        return False
    try:
        return not loss_at(5) <= at_one
    except Exception:  # As `binary_cross_entropy` does.
        return True
