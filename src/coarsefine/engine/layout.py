"""Chooses whether activations lie in memory with their channels first or last."""

import math

import torch

from coarsefine.engine.executor import SingleDevice
from coarsefine.engine.probe import Probe
from coarsefine.errors import CoarsefineError, by, describe
from coarsefine.grids.level import Level
from coarsefine.surgery.state import crashes_channels_last


def choose_layout(executor: SingleDevice, probe: Probe, level: Level) -> None:
    layout = executor.recipe.tuning.layout
    if len(probe.full.grid) not in (2, 3) or layout == "channels-first":
        return
    if crashes_channels_last(executor.model):
        (probe.reasons if layout == "auto" else probe.notes).append(
            "Channels first: torch can crash on a strided 1×1 convolution of under 8 channels "
            "in the other layout."
        )
        return
    fixed = probe.is_short(level) or isinstance(executor.optimizer, torch.optim.LBFGS)
    if layout == "auto" and fixed:
        return
    first = probe.timer.time(level) if layout == "auto" else math.inf
    executor.set_layout(True)
    try:
        passes = 3 if layout == "auto" or probe.budget.timed else 1
        if (last := probe.timer.time(level, passes)) < first:
            if layout == "auto":
                probe.reasons.append(f"Channels last: a step is {first / last:.2f}× as fast.")
            return
    except Exception as error:  # `view` after a convolution is the usual reason.
        if layout != "auto":
            raise CoarsefineError(
                f"The model fails in the channels-last layout at {by(level.shape)}: "
                f"{describe(error)}. Leave the layout on 'auto'."
            ) from error
    executor.set_layout(False)
    probe.timer.seconds[level] = first
