"""Fits the cost of a step to two that are measured: one with many cells, and one with few."""

import math

from coarsefine.grids.level import Level
from coarsefine.planning.batch_size import BatchSizes, given_batch_size
from coarsefine.planning.pace import Pace
from coarsefine.planning.step_timer import StepTimer
from coarsefine.runtime.devices import is_out_of_memory
from coarsefine.tasks.problem import Problem

IDLE, LARGEST_TIMED = 1.5, 512
"""If a step takes under this many times as long as one with far fewer cells, larger ones are timed,
of up to about so many samples."""


def measure_pace(
    timer: StepTimer, problem: Problem, sizes: BatchSizes, usual: Level, small: Level, timed: bool
) -> Pace:
    """Return the pace from two tried levels. Unless `timed`, it counts their work."""
    passes, is_given = problem.config.accumulate, given_batch_size(problem) is not None
    may_change = not (is_given or problem.train.reloads_samples or timer.loading_seconds)
    samples = sizes.step if usual.window else sizes.whole * passes
    many, few = (samples * math.prod(level.shape) for level in (usual, small))
    if not timed:
        slow, fast = (samples * timer.work[level] for level in (usual, small))
    else:
        slow, fast = _step_seconds(timer, usual, small, 1 if usual.window else passes)
        # A device that these steps leave idle shows its speed only on larger ones.
        while may_change and few < many and slow < IDLE * fast and samples < LARGEST_TIMED:
            if (larger := _larger_step_seconds(timer, usual, 4 * samples)) is None:
                break
            samples, many, slow = 4 * samples, 4 * many, larger
    each = max(slow - fast, slow / 100) / (many - few) if few < many else slow / many
    for_cell, for_sample = _making(timer, usual, small, problem.group.size) if timed else (0, 0)
    return Pace(
        fixed=max(0.0, slow - each * many),
        each=max(each + for_cell, 1e-15),
        each_sample=for_sample,
        batch_size=sizes.step if is_given else sizes.whole * passes,
        may_change_batch=may_change,
        is_timed=timed,
        epoch_size=problem.train.epoch_size,
        budget=problem.config.budget,
    )


def _making(timer: StepTimer, usual: Level, small: Level, ranks: int) -> tuple[float, float]:
    """Return what making a step's batch takes for each cell and for each sample, on all ranks.

    A coarse sample may take the longer, if it is restricted anew. The small level's time is kept.
    """
    slow, fast = (timer.making_seconds(level) / ranks for level in (usual, small))
    many, few = (math.prod(level.shape) for level in (usual, small))
    for_cell = min(slow / many, max(0.0, slow - fast) / (many - few)) if few < many else 0.0
    return for_cell, max(0.0, fast - for_cell * few)


def _step_seconds(timer: StepTimer, usual: Level, small: Level, passes: int) -> list[float]:
    """Return the seconds of a whole step on each level, with the optimizer's."""
    if timer.step_seconds(usual) < IDLE * timer.step_seconds(small) and not timer.is_slow:
        for level in (small, usual):  # A busy moment must not cost the run its levels.
            timer.seconds[level] = min(timer.step_seconds(level), timer.time(level, 1))
    return [passes * timer.pass_seconds(level) + timer.update_seconds for level in (usual, small)]


def _larger_step_seconds(timer: StepTimer, level: Level, samples: int) -> float | None:
    """Return the seconds of a step on so many samples, or None if memory is too small."""
    try:
        return timer.with_waiting(timer.repeated_seconds(level, samples)) + timer.update_seconds
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None
