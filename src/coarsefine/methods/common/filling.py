"""Larger batches where much of a step is a fixed cost: kernel launches on a GPU, or the update.

Such a step takes little longer with more samples, so that is how it gains.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from coarsefine.errors import format_shape
from coarsefine.grids.level import Level
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe

IDLE = 0.4
"""A device counts as idle if this share of a full step's time does not fall with the cells."""
NEARLY_FREE = 1.35
"""A batch is doubled as long as a step then takes less than so many times as long."""
LARGEST, FEWEST_BATCHES, FEWEST_STEPS = 512, 8, 400
"""It stays below the size at which more samples teach no more, and leaves a run enough steps."""
MOST_LR_FACTOR = 2.0
MANY_WEIGHTS, COSTLY_UPDATE, FEWEST_UPDATES = 10**6, 0.25, 200
"""A model of so many weights gets a larger batch while the optimizer takes this share of a step,
as long as the budget still buys so many steps."""


class Filled(NamedTuple):
    batch_size: int
    seconds: float

    @property
    def per_sample(self) -> float:
        return self.seconds / self.batch_size


def may_fill(probe: Probe, coarse: Level) -> bool:
    """Return whether batches may grow, and a step at `coarse` shows that the device is idle."""
    if probe.batch_is_given or probe.accumulate > 1 or not probe.times_costs:
        return False
    part = probe.work(coarse) / probe.work(probe.full)
    if probe.budget.unit == "steps" or probe.loading_seconds or part > 1 / 4:
        return False
    return not probe.is_cheaper(coarse, probe.full, part + IDLE * (1 - part))


def filled(probe: Probe, level: Level, start: int) -> Filled:
    """Return the batch, from `start` on, that fills the device at `level`, with its step's time."""
    most = min(LARGEST, probe.epoch_size / FEWEST_BATCHES)
    if not probe.budget.timed:
        most = min(most, probe.budget.amount * probe.epoch_size / FEWEST_STEPS)
    found = Filled(start, probe.batch_seconds(level, start))
    while 2 * found.batch_size <= most:
        seconds = probe.batch_seconds(level, 2 * found.batch_size)
        if not seconds < NEARLY_FREE * found.seconds:
            break
        found = Filled(2 * found.batch_size, seconds)
    return found


def filled_plan(probe: Probe, proposed: Sequence[tuple[Level, float]], worthwhile: float) -> Plan:
    """Return a plan of those levels, given from the finest, that take more samples a second."""
    stages: list[Stage] = []
    last = Filled(probe.batch_size, math.inf)
    for level, share in proposed:
        here = filled(probe, level, last.batch_size)
        if stages and here.per_sample > worthwhile * last.per_sample:
            stages[-1] = replace(stages[-1], share=stages[-1].share + share)
            continue
        factor = min(MOST_LR_FACTOR, math.sqrt(here.batch_size / probe.batch_size))
        stages.append(Stage(level, share, here.batch_size, lr_factor=factor))
        probe.note_filled(level, here.per_sample)
        last = here
    sizes = ", ".join(f"{s.batch_size} at {format_shape(s.level.grid)}" for s in reversed(stages))
    if last.batch_size > probe.batch_size:
        probe.reasons.append(
            f"Batches of {sizes}: a step has a fixed cost that smaller ones would not repay. The "
            "learning rate rises with the root of the batch, at most to double."
        )
    total = sum(stage.share for stage in stages)
    return Plan(replace(stage, share=stage.share / total) for stage in reversed(stages))


def with_batch_for_update(probe: Probe, stage: Stage) -> Stage:
    """Return `stage` with up to four times its batch, if the optimizer takes much of a step."""
    if probe.batch_is_given or probe.lr_is_given or probe.accumulate > 1 or probe.has_filled:
        return stage
    if not (probe.budget.timed and probe.on_cpu) or probe.trained_weights < MANY_WEIGHTS:
        return stage
    size, longest_step = stage.batch_size, probe.budget.amount / FEWEST_UPDATES
    seconds = probe.batch_seconds(stage.level, size)
    if probe.loading_seconds or 2 * seconds > longest_step:
        return stage
    update = probe.update_seconds()
    most = min(MOST_LR_FACTOR**2 * size, probe.epoch_size / FEWEST_BATCHES)
    while 2 * size <= most and COSTLY_UPDATE * (update + seconds) < update < longest_step:
        seconds = probe.batch_seconds(stage.level, 2 * size)
        if update + seconds > longest_step:
            break
        size *= 2
    if size == stage.batch_size:
        return stage
    probe.reasons.append(
        f"Batches of {size} after all: the optimizer takes {1000 * update:,.0f} ms a step, which "
        "smaller ones would not repay. The learning rate rises with the root of the batch."
    )
    return replace(stage, batch_size=size, lr_factor=math.sqrt(size / stage.batch_size))
