"""Chooses how a step is computed: the layout of its activations, and its precision on the CPU."""

import math

import torch
from torch import nn

from coarsefine.engine.executor import SingleDevice
from coarsefine.engine.probe import Probe
from coarsefine.errors import CoarsefineError, by, describe
from coarsefine.grids.level import Level
from coarsefine.surgery.state import crashes_channels_last

LEAST_GAIN = 1.15
"""How much faster a step in bfloat16 has to be, for its coarser rounding."""


def choose_manner(executor: SingleDevice, probe: Probe, level: Level) -> None:
    _choose_layout(executor, probe, level)
    if executor.device.type == "cpu":
        _choose_precision(executor, probe, level)


def _choose_precision(executor: SingleDevice, probe: Probe, level: Level) -> None:
    asked, loss = executor.recipe.tuning.mixed_precision, executor.recipe.loss
    # Three digits do for logits, but not for every regression, nor for probabilities near one.
    on_logits = executor.objective.task.labelled and isinstance(loss, nn.CrossEntropyLoss | None)
    if not (asked or (asked is None and on_logits and not probe.is_short(level))):
        return
    executor.set_bfloat16(True)
    if executor.half is None:
        if asked:
            probe.reasons.append(
                "Full precision: bfloat16 needs a CPU that has it, float32 weights, and an "
                "optimizer other than LBFGS."
            )
        return
    executor.set_bfloat16(False)
    first = math.inf if asked else probe.timer.step_seconds(level)
    executor.set_bfloat16(True)
    try:
        if LEAST_GAIN * (mixed := probe.timer.time(level)) < first:
            if not asked:
                probe.reasons.append(f"bfloat16: a step is {first / mixed:.2f}× as fast.")
            return
    except Exception as error:
        if asked:
            raise CoarsefineError(
                f"The model fails in bfloat16 at {by(level.shape)}: {describe(error)}. Turn "
                "mixed_precision off."
            ) from error
    executor.set_bfloat16(False)
    probe.timer.seconds[level] = first


def _choose_layout(executor: SingleDevice, probe: Probe, level: Level) -> None:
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
