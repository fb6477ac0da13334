"""A moving average of the weights.

It is kept in the optimizer's state, so it goes wherever that goes: into checkpoints, to the ranks
of a pipeline, and through a fusion.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from coarsefine.runtime.torch_compat import foreach_lerp_

POWER = 7
"""Step t counts about as t to this power, so the average covers the last tenth or so of the steps,
however many there are (Karras et al., 2024)."""


@torch.no_grad()
def update_average(optimizer: Optimizer) -> None:
    """Add the weights that have just been updated. That is one launch, outside any CUDA graph."""
    updated = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    states = [optimizer.state[parameter] for parameter in updated]
    for parameter, state in zip(updated, states, strict=True):
        if "average" not in state:
            state["average"], state["averaged_steps"] = parameter.clone(), 0
        state["averaged_steps"] += 1
    if updated:
        weights = [(1 + POWER) / (state["averaged_steps"] + POWER) for state in states]
        foreach_lerp_([state["average"] for state in states], updated, weights)


def restart_average(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        state.pop("average", None)
        state.pop("averaged_steps", None)


@torch.no_grad()
def adopt_average(optimizer: Optimizer) -> None:
    """Replace each weight with its average, if it has one."""
    for parameter, state in optimizer.state.items():
        if "average" in state:
            parameter.copy_(state["average"])


@contextmanager
def using_average(optimizer: Optimizer) -> Iterator[None]:
    """Replace each weight with its average for a while, leaving its own storage untouched."""
    weights = {p: p.data for p, state in optimizer.state.items() if "average" in state}
    try:
        for parameter in weights:
            parameter.data = optimizer.state[parameter]["average"]
        yield
    finally:
        for parameter, values in weights.items():
            parameter.data = values
