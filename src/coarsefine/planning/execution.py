"""Chooses how steps are computed: the memory format, the precision, and what to compile."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

import torch

from coarsefine.errors import format_shape
from coarsefine.executors.fast_path import FastPath, Outcome
from coarsefine.executors.replica import ExecutionSettings, Replica
from coarsefine.grids.level import Grid, Level
from coarsefine.optim.updater import needs_closure
from coarsefine.planning.kernel_checks import faulty_convolutions
from coarsefine.planning.probe import Probe
from coarsefine.plans import Plan, Stage
from coarsefine.runtime.devices import is_out_of_memory
from coarsefine.surgery.convolutions import Convolution
from coarsefine.surgery.memory_format import crashes_channels_last
from coarsefine.surgery.norms import tracking_norms
from coarsefine.training.rounding import is_watched, refine_if_needed, rounding_share

MAX_INPUT_ROUNDING = 0.02
"""Rounding may cost an input channel this share of its spread. Standardised data loses a tenth as
much in bfloat16."""
COMPILE_SECONDS, LAYER_SECONDS = 20.0, 0.5
"""About what a first compilation takes, and what each layer with weights adds."""
REPAID = 12
"""A stage must last this many compilations, since a compiled step may save only a tenth."""


class ChannelsLast(FastPath):
    """The usual reason for it to fail is `view` after a convolution."""

    name = "The channels-last memory format"
    remedy = "Leave the layout on 'auto'."

    def __init__(self, replica: Replica, level: Level) -> None:
        super().__init__(replica, level)
        if replica.device.type == "cuda":
            # A step that is mostly launches hides a gain of up to threefold in larger steps.
            self.min_speedup = 0.8

    def switch(self, on: bool) -> None:
        self.replica.set_channels_last(on)


class BFloat16(FastPath):
    """Autocast on a CPU, which has to be clearly faster to be worth its coarser rounding."""

    name = "Autocast to bfloat16"
    min_speedup = 1.15
    remedy = "Turn mixed_precision off."

    def switch(self, on: bool) -> None:
        self.replica.precision.use_bfloat16(on)


def choose_settings(replica: Replica, probe: Probe, level: Level) -> None:
    """Give the replica the memory format and the precision that are fastest at `level`."""
    _choose_memory_format(replica, probe, level)
    _choose_precision(replica, probe, level)


def check_settings(replica: Replica, probe: Probe, plan: Plan) -> None:
    """Give up autocast on the grids where a kernel is wrong, and then channels-last likewise."""
    grids = [
        level.shape
        for stage in plan
        if not stage.refines
        for level in (stage.level, *stage.coarser)
    ]
    convolutions = {grid: replica.head.convolutions_at(grid) for grid in grids}
    in_float32 = _check_autocast(replica, probe, convolutions)
    if replica.channels_last:
        left = set().union(*(convolutions[grid] for grid in in_float32))
        if wrong := faulty_convolutions(left, replica.device, torch.float32, True):
            probe.reasons.append(_refusal("channels-last memory format", wrong[0]))
            replica.set_channels_last(False)
            _check_autocast(replica, probe, convolutions)


def _check_autocast(
    replica: Replica, probe: Probe, convolutions: Mapping[Grid, Set[Convolution]]
) -> list[Grid]:
    """Turn autocast off where a kernel is wrong, and return the grids that train in float32."""
    precision, asked = replica.precision, replica.tuning.mixed_precision is True
    # A resumed run takes up autocast only after this, if it is asked for.
    dtype = precision.dtype or (torch.bfloat16 if asked and precision.can_use_bfloat16 else None)
    if dtype is None:
        return list(convolutions)
    everywhere = set().union(*convolutions.values())
    wrong = faulty_convolutions(everywhere, replica.device, dtype, replica.channels_last)
    if not wrong:
        return []
    hit = [grid for grid, used in convolutions.items() if not used.isdisjoint(wrong)]
    setting = "mixed precision"
    # The stages of a pipeline agree once on the type of their messages.
    if replica.is_pipelined or len(hit) == len(convolutions):
        hit = list(convolutions)
        precision.disable_autocast()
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


def check_stored_layout(replica: Replica, probe: Probe, level: Level) -> None:
    """Give up the channels-last format of a checkpoint if a pass fails in it.

    Release 0.1.0 could store it for a model on which it had no effect, and which calls `view`.
    """
    if replica.channels_last:
        try:
            with replica.trial_step(level, no_grad=True):
                replica.forward(probe.trial_at(level), level)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            replica.set_channels_last(False)


def choose_compiled_stages(replica: Replica, probe: Probe, plan: Plan) -> Plan:
    """Return the plan with those stages marked as compiled that are long enough to repay it."""
    asked = replica.tuning.compile
    layers = [m for m in replica.model.modules() if list(m.parameters(recurse=False))]
    least = REPAID * (COMPILE_SECONDS + LAYER_SECONDS * len(layers))

    def repays(stage: Stage) -> bool:
        if stage.coarser or stage.pipeline or stage.refines:
            return False
        if asked is not None:
            return asked
        if any(entry.is_ragged for entry in probe.problem.train.entries):
            return False  # Every batch has other shapes.
        if probe.budget.timed:
            return stage.share * probe.budget.amount >= least
        if probe.is_short(stage.level):
            return False
        steps = probe.budget.steps(probe.epoch_size, stage.batch_size) or 0
        passes = 1 if stage.level.window else probe.accumulate
        return stage.share * steps * probe.timer.step_seconds(stage.level) * passes >= least

    plan = Plan(replace(stage, compiled=repays(stage)) for stage in plan)
    chosen = dict.fromkeys(format_shape(one.level.shape) for one in plan.intended if one.compiled)
    if asked is None and chosen:
        probe.reasons.append(
            f"Compiling at {', '.join(chosen)}: a stage of over {least:.0f} s should repay that."
        )
    return plan


def _choose_memory_format(replica: Replica, probe: Probe, level: Level) -> None:
    layout = replica.tuning.layout
    if len(probe.full.grid) not in (2, 3) or layout == "channels-first":
        return
    asked = layout == "channels-last"
    if crashes_channels_last(replica.model):
        (probe.warnings if asked else probe.reasons).append(
            "Channels first: torch can crash on a strided 1×1 convolution of under 8 channels "
            "in the other memory format."
        )
    elif asked:  # One pass shows that it works, and there is no choice to explain.
        passes = 3 if probe.budget.timed else 1
        _attempt(ChannelsLast(replica, level), probe, math.inf, required=True, passes=passes)
    elif not (probe.is_short(level) or needs_closure(replica.optimizer)):
        outcome = _attempt(ChannelsLast(replica, level), probe, probe.timer.time(level))
        probe.reasons.append(outcome.reason)


def _choose_precision(replica: Replica, probe: Probe, level: Level) -> None:
    precision, asked = replica.precision, replica.tuning.mixed_precision
    if asked and precision.dtype is None and not precision.can_use_bfloat16:
        probe.reasons.append(
            "Full precision: bfloat16 needs hardware that has it, float32 weights, and an "
            "optimizer other than LBFGS."
        )
    _check_inputs(replica, probe)
    if replica.device.type == "cpu" and precision.can_use_bfloat16:
        _choose_on_cpu(replica, probe, level)
    else:
        _check_rounding(replica, probe, level)
        if probe.budget.timed and not precision.is_full and tracking_norms(replica.model):
            probe.mixed_gain = probe.timer.float32_slowdown(level)


def _choose_on_cpu(replica: Replica, probe: Probe, level: Level) -> None:
    asked = replica.tuning.mixed_precision is True
    if not asked and (probe.is_short(level) or not _may_round(replica)):
        return
    if not asked and probe.traits.rounding_error(torch.bfloat16) > MAX_INPUT_ROUNDING:
        probe.reasons.append(_inputs_refusal("bfloat16"))
        return
    if level.window is None and replica.is_unsafe_to_autocast(level):
        level = probe.full  # A coarse level may be unsafe where the full grid is not.
    if not replica.is_unsafe_to_autocast(level):
        _try_bfloat16(replica, probe, level, asked)
        _check_rounding(replica, probe, level)
    elif asked:  # There is nothing to time. `check_settings` warns of the levels that go without.
        replica.precision.use_bfloat16(True)
    else:
        unsafe = replica.head.unsafe_convolutions_at(level.shape)[0]
        probe.reasons.append(f"Full precision: in bfloat16, {_fault(unsafe)}.")


def _try_bfloat16(replica: Replica, probe: Probe, level: Level, required: bool) -> None:
    # Without a budget of seconds, the level may have had only one pass, and a first pass is slow.
    baseline = probe.timer.step_seconds(level) if probe.budget.timed else probe.timer.time(level)
    outcome = _attempt(BFloat16(replica, level), probe, baseline, required)
    probe.reasons.append(outcome.reason)
    if outcome.is_accepted:
        probe.mixed_gain = baseline / probe.timer.seconds[level]


def _attempt(
    path: FastPath, probe: Probe, baseline: float, required: bool = False, passes: int = 3
) -> Outcome:
    """Try a fast path. Leave the replica, and the probe's time for the level, as was decided."""
    outcome = path.attempt(lambda: probe.timer.time(path.level, passes), required, baseline)
    if outcome.is_accepted:
        path.switch(True)
    else:
        probe.timer.seconds[path.level] = baseline
    return outcome


def _check_inputs(replica: Replica, probe: Probe) -> None:
    """Refine the precision until it can hold the inputs. One that was asked for is not changed."""
    precision = replica.precision
    if replica.tuning.mixed_precision:
        is_float16 = precision.dtype == torch.float16
        if is_float16 and probe.traits.rounding_error(torch.float16) > MAX_INPUT_ROUNDING:
            probe.warnings.append(
                "This GPU trains in float16, for which the inputs are too large or vary too "
                "little. Standardise them, or turn mixed_precision off."
            )
        return
    while not precision.is_full:
        dtype = precision.dtype or torch.float16  # TF32 has the same mantissa as float16.
        if probe.traits.rounding_error(dtype) <= MAX_INPUT_ROUNDING:
            return
        probe.reasons.append(_inputs_refusal(precision.title))
        precision.refine()
        probe.timer.seconds.clear()


def _inputs_refusal(precision: str) -> str:
    return (
        f"No {precision}: the inputs are too large for it, or vary too little beside their size. "
        "Standardise them to allow it."
    )


def _may_round(replica: Replica) -> bool:
    """Return whether rounding is allowed. A pipeline cannot refine it later, so needs logits."""
    return replica.objective.takes_logits or not replica.is_pipelined


def _check_rounding(replica: Replica, probe: Probe, level: Level) -> None:
    """Refine the precision until rounding causes little of the untrained model's error."""
    while is_watched(replica):
        share = math.inf
        if _may_round(replica):
            with replica.trial_step(level):
                share = rounding_share(replica, probe.trial_at(level), level)
        if (text := refine_if_needed(replica, share)) is None:
            return
        probe.timer.seconds.clear()
        probe.mixed_gain = 1.0
        if _may_round(replica):
            probe.reasons.append(text)


def adopt_settings(refiner: Replica, settings: ExecutionSettings) -> None:
    """Give a refiner the model's memory format and precision, as far as its kernels are right."""
    refiner.adopt(settings._replace(pass_cells=None, float32_grids=()))
    convolutions = refiner.head.convolutions_at(refiner.head.full)
    dtype = refiner.precision.dtype
    if dtype and faulty_convolutions(convolutions, refiner.device, dtype, refiner.channels_last):
        refiner.precision.disable_autocast()
