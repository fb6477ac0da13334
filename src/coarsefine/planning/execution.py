"""Chooses how steps are computed: the memory layout, the precision, and what to compile."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

import torch

from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Grid, Level
from coarsefine.optim.updater import needs_closure
from coarsefine.plan import Plan, Stage
from coarsefine.planning.kernel_checks import wrong_ones
from coarsefine.planning.probe import Probe
from coarsefine.surgery.convolutions import Convolution
from coarsefine.surgery.layout import crashes_channels_last
from coarsefine.training.rounding import is_watched, refine_if_needed, rounding_share

LEAST_GAIN = 1.15
"""How much faster a step in bfloat16 has to be, for its coarser rounding."""
MOST_ROUNDING = 0.02
"""Of an input channel's spread. Standardised data loses a tenth as much."""
COMPILE_SECONDS, LAYER_SECONDS = 20.0, 0.5
"""About what a first compilation takes, and what each layer with weights adds."""
REPAID = 12
"""A stage must last this many compilations, since a compiled step may save only a tenth."""


def choose_settings(replica: Replica, probe: Probe, level: Level) -> None:
    """Give the replica the layout and the precision that are fastest at `level`."""
    _choose_layout(replica, probe, level)
    _choose_precision(replica, probe, level)


def check_settings(replica: Replica, probe: Probe, plan: Plan) -> None:
    """Give up 16 bits on the grids where they are wrong, and then channels-last if that is."""
    grids = [level.shape for stage in plan for level in (stage.level, *stage.coarser)]
    convolutions = {grid: replica.head.convolutions_at(grid) for grid in grids}
    in_float32 = _check_16_bits(replica, probe, convolutions)
    if replica.channels_last:
        left = set().union(*(convolutions[grid] for grid in in_float32))
        if wrong := wrong_ones(left, replica.device, torch.float32, True):
            probe.reasons.append(_refusal("channels-last layout", wrong[0]))
            replica.set_layout(False)
            _check_16_bits(replica, probe, convolutions)


def _check_16_bits(
    replica: Replica, probe: Probe, convolutions: Mapping[Grid, Set[Convolution]]
) -> list[Grid]:
    """Return the grids that train in float32."""
    precision, asked = replica.precision, replica.tuning.mixed_precision is True
    # A resumed run takes up 16 bits only after this, if they are asked for.
    half = precision.half or (torch.bfloat16 if asked and precision.can_use_bfloat16 else None)
    if half is None:
        return list(convolutions)
    everywhere = set().union(*convolutions.values())
    wrong = wrong_ones(everywhere, replica.device, half, replica.channels_last)
    if not wrong:
        return []
    hit = [grid for grid, own in convolutions.items() if not own.isdisjoint(wrong)]
    setting = "mixed precision"
    # The stages of a pipeline agree once on the type of their messages.
    if replica.is_pipelined or len(hit) == len(convolutions):
        hit = list(convolutions)
        precision.give_up()
        probe.timer.seconds = {
            level: probe.mixed_gain * s for level, s in probe.timer.seconds.items()
        }
        probe.mixed_gain = 1.0
    else:
        replica.float32_grids.update(hit)
        setting += f" at {', '.join(map(format_shape, hit))}"
    (probe.warnings if asked else probe.reasons).append(_refusal(setting, wrong[0]))
    return hit


def _refusal(setting: str, wrong: Convolution) -> str:
    return f"No {setting} after all: with it, {_fault(wrong)}."


def _fault(wrong: Convolution) -> str:
    kernel, grid = format_shape(wrong.weight_shape), format_shape(wrong.input_shape[2:])
    return f"torch can give wrong results for a kernel of {kernel} on a grid of {grid}"


def choose_compiled_stages(replica: Replica, probe: Probe, plan: Plan) -> Plan:
    """Return the plan with those stages marked as compiled that are long enough to repay it."""
    asked = replica.tuning.compile
    layers = [m for m in replica.model.modules() if list(m.parameters(recurse=False))]
    least = REPAID * (COMPILE_SECONDS + LAYER_SECONDS * len(layers))

    def repays(stage: Stage) -> bool:
        if stage.coarser or stage.pipeline:
            return False
        if asked is not None:
            return asked
        if probe.budget.timed:
            return stage.share * probe.budget.amount >= least
        if probe.is_short(stage.level):
            return False
        steps = probe.budget.steps(probe.epoch_size, stage.batch_size) or 0
        passes = 1 if stage.level.window else probe.accumulate
        return stage.share * steps * probe.timer.step_seconds(stage.level) * passes >= least

    plan = Plan(replace(stage, compiled=repays(stage)) for stage in plan)
    chosen = [format_shape(stage.level.shape) for stage in plan if stage.compiled]
    if asked is None and chosen:
        probe.reasons.append(
            f"Compiling at {', '.join(chosen)}: a stage of over {least:.0f} s should repay that."
        )
    return plan


def _choose_layout(replica: Replica, probe: Probe, level: Level) -> None:
    layout = replica.tuning.layout
    if len(probe.full.grid) not in (2, 3) or layout == "channels-first":
        return
    if crashes_channels_last(replica.model):
        (probe.reasons if layout == "auto" else probe.warnings).append(
            "Channels first: torch can crash on a strided 1×1 convolution of under 8 channels "
            "in the other layout."
        )
        return
    if layout == "auto" and (probe.is_short(level) or needs_closure(replica.optimizer)):
        return
    first = probe.timer.time(level) if layout == "auto" else math.inf
    replica.set_layout(True)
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
    replica.set_layout(False)
    probe.timer.seconds[level] = first


def _choose_precision(replica: Replica, probe: Probe, level: Level) -> None:
    precision, asked = replica.precision, replica.tuning.mixed_precision
    on_cpu = replica.device.type == "cpu"
    if not on_cpu:
        _check_rounding(replica, probe, level)
    if not precision.can_use_bfloat16:
        if asked and precision.half is None:
            probe.reasons.append(
                "Full precision: bfloat16 needs hardware that has it, float32 weights, and an "
                "optimizer other than LBFGS."
            )
        if (
            precision.half == torch.float16
            and probe.traits.rounding_error(torch.float16) > MOST_ROUNDING
        ):
            probe.warnings.append(
                "This GPU trains in float16, for which the inputs are too large or vary too "
                "little. Standardise them, or turn mixed_precision off."
            )
        return
    if on_cpu and not asked and (probe.is_short(level) or not _may_round(replica)):
        return
    if not asked and probe.traits.rounding_error(torch.bfloat16) > MOST_ROUNDING:
        if not on_cpu:  # A GPU has been in bfloat16 so far.
            precision.use_bfloat16(False)
            probe.timer.seconds.clear()
        probe.reasons.append(
            "Full precision: the inputs vary too little beside their size for bfloat16. "
            "Standardise them to allow it."
        )
    elif on_cpu:
        _choose_on_cpu(replica, probe, level)


def _choose_on_cpu(replica: Replica, probe: Probe, level: Level) -> None:
    asked = replica.tuning.mixed_precision is True
    if level.window is None and replica.is_unsafe_in_16_bits(level):
        level = probe.full  # A coarse level may be unsafe where the full grid is not.
    if not replica.is_unsafe_in_16_bits(level):
        _try_bfloat16(replica, probe, level, keep=asked)
        _check_rounding(replica, probe, level)
    elif asked:  # There is nothing to time. `check_settings` warns of the levels that go without.
        replica.precision.use_bfloat16(True)
    else:
        unsafe = replica.head.unsafe_convolutions_at(level.shape)[0]
        probe.reasons.append(f"Full precision: in bfloat16, {_fault(unsafe)}.")


def _may_round(replica: Replica) -> bool:
    """A pipeline cannot change its precision on the way, so it rounds only logits."""
    return replica.objective.takes_logits or not replica.is_pipelined


def _check_rounding(replica: Replica, probe: Probe, level: Level) -> None:
    while is_watched(replica):
        share = math.inf
        if _may_round(replica):
            with replica.head.resized_to(level.shape):
                share = rounding_share(replica, probe.trial_at(level), level)
        if (text := refine_if_needed(replica, share)) is None:
            return
        probe.timer.seconds.clear()
        probe.mixed_gain = 1.0
        if _may_round(replica):
            probe.reasons.append(text)


def _try_bfloat16(replica: Replica, probe: Probe, level: Level, keep: bool) -> None:
    # Without a budget of seconds, the level may have had only one pass, and a first pass is slow.
    first = probe.timer.step_seconds(level) if probe.budget.timed else probe.timer.time(level)
    replica.precision.use_bfloat16(True)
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
    replica.precision.use_bfloat16(False)
    probe.timer.seconds[level] = first
