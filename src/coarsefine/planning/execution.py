"""Chooses how a step is computed: the layout of its activations, and its precision."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Level
from coarsefine.planning.probe import Probe
from coarsefine.surgery.state import crashes_channels_last

LEAST_GAIN = 1.15
"""How much faster a step in bfloat16 has to be, for its coarser rounding."""
MOST_ROUNDING = 0.02
"""Of an input channel's spread. Standardised data loses a tenth as much."""


def choose_manner(executor: SingleDevice, probe: Probe, level: Level) -> None:
    _choose_layout(executor, probe, level)
    _choose_precision(executor, probe, level)


def _choose_precision(executor: SingleDevice, probe: Probe, level: Level) -> None:
    asked, on_cpu = executor.recipe.tuning.mixed_precision, executor.device.type == "cpu"
    if not executor.takes_bfloat16:
        if asked and executor.half is None:
            probe.reasons.append(
                "Full precision: bfloat16 needs hardware that has it, float32 weights, and an "
                "optimizer other than LBFGS."
            )
        if executor.half == torch.float16 and probe.traits.lost_in(executor.half) > MOST_ROUNDING:
            probe.notes.append(
                "This card trains in float16, for which the inputs are too large or vary too "
                "little. Standardise them, or turn mixed_precision off."
            )
        return
    if on_cpu and not asked and (probe.is_short(level) or not _scores_labels(executor)):
        return
    if not asked and probe.traits.lost_in(torch.bfloat16) > MOST_ROUNDING:
        if not on_cpu:  # A card has been in bfloat16 so far.
            executor.set_bfloat16(False)
            probe.timer.seconds.clear()
        probe.reasons.append(
            "Full precision: the inputs vary too little beside their size for bfloat16. "
            "Standardise them to allow it."
        )
    elif on_cpu:
        _try_bfloat16(executor, probe, level, keep=bool(asked))


def _scores_labels(executor: SingleDevice) -> bool:
    """Three digits do for logits, but not for every regression, nor for probabilities near one."""
    loss = executor.recipe.loss
    on_logits = loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss | None)
    return executor.objective.task.labelled and on_logits


def _try_bfloat16(executor: SingleDevice, probe: Probe, level: Level, keep: bool) -> None:
    first = probe.timer.step_seconds(level)
    executor.set_bfloat16(True)
    try:
        gain = first / probe.timer.time(level)
    except Exception as error:
        failure = f"The model fails in bfloat16 at {format_shape(level.shape)}: {describe(error)}."
        if keep:
            raise CoarsefineError(f"{failure} Turn mixed_precision off.") from error
        probe.reasons.append(f"{failure} It trains in full precision.")
    else:
        if keep or gain > LEAST_GAIN:
            probe.mixed_gain = gain
            probe.reasons.append(f"bfloat16: a step is {gain:.2f}× as fast.")
            return
        probe.reasons.append(f"Full precision: a step in bfloat16 is only {gain:.2f}× as fast.")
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
                f"The model fails in the channels-last layout at {format_shape(level.shape)}: "
                f"{describe(error)}. Leave the layout on 'auto'."
            ) from error
    executor.set_layout(False)
    probe.timer.seconds[level] = first
