"""Traced code can differ silently from Python's, so the two are compared before any cut."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.replica import Replica
from coarsefine.runtime.seeds import reseed
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.surgery.cuts import Chain
from coarsefine.tasks.outputs import main_output

TOLERANCE = 1e-2
"""Of the largest norm. Some kernels do not round alike from one call to the next."""


def checked_chain(replica: Replica, batch: Batch) -> Chain:
    """Return the model's operations, if they give the model's own output and gradients."""
    model, few = replica.model, batch[[0, -1]]
    try:
        chain = Chain(model, few)
        [whole] = chain.pieces([])
        theirs = _outcome(replica, lambda given: given.call(model), few)
        ours = _outcome(replica, lambda given: whole(given.inputs, *given.further_inputs), few)
        for name, part in (("output", slice(1)), ("gradient", slice(1, None))):
            gap = max((a - b).norm() for a, b in zip(ours[part], theirs[part], strict=True))
            if gap > TOLERANCE * max(tensor.norm() for tensor in theirs[part]):
                raise ValueError(f"the traced code gives another {name}")
    except CoarsefineError:
        raise
    except Exception as error:
        raise CoarsefineError(
            f"The model cannot be traced at {format_shape(batch.grid)}: {describe(error)}. "
            "Change what its forward decides in Python, or use another method."
        ) from error
    _, *direct = _outcome(replica, lambda x: map_leaves(Tensor, Tensor.detach, x.call(model)), few)
    if any(gradient.any() for gradient in direct):
        raise CoarsefineError(
            "The loss reads the model's weights or something that it keeps, and the last stage "
            "has only its own. Use the optimizer's weight decay, or another method."
        )
    return chain


def _outcome(replica: Replica, run: Callable[[Batch], Any], batch: Batch) -> list[Tensor]:
    """Return the output, and then the gradient of each weight."""
    with replica.trial_step():
        reseed(0)
        output = run(batch.map_inputs(Tensor.clone))
        if (loss := replica.objective.loss(output, batch)).requires_grad:
            loss.backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in replica.trained]
    return [main_output(output).detach(), *gradients]
