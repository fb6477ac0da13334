"""Measures the variance and the cost of the gradient at each level, leaving the model as it is."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.estimators.allocation import Measurement
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.runtime.distributed import ProcessGroup

PASS_CELLS, DRAWING_SHARE = 4096, 0.03
"""Where costs are counted, a pass's overhead equals that many cells, and drawing a sample that
share of computing it. Both are about right for a small network on a CPU."""


def measure_levels(
    replica: Replica,
    levels: Sequence[Level],
    batches: Sequence[Batch],
    drawing: float | None,
    group: ProcessGroup,
) -> Measurement | None:
    """Measure on equal batches at the first level. Return None if their gradients do not differ.

    `drawing` is the seconds that a sample takes to draw. Without it costs are counted and not
    timed, so that a run under a budget of steps is the same every time.
    """
    count, size = len(batches), len(batches[0])
    sums: list[Tensor] = []
    squares = torch.zeros(2 * len(levels) - 1, dtype=torch.float64, device="cpu")
    seconds = [math.inf] * len(levels)
    with replica.trial_step():
        for batch in batches:
            seed = int(torch.randint(2**31, (), device="cpu"))
            gradients = []
            for index, level in enumerate(levels):
                batch = batch.at(level)
                term = Term(batch.map_inputs(Tensor.clone), level, seed=seed)
                seconds[index] = min(seconds[index], replica.time_gradient([term]))
                gradients.append(_flat_gradient(replica))
            squares += _squared_norms(gradients)
            sums = [a.add_(b) for a, b in zip(sums, gradients, strict=True)] if sums else gradients
    squares_of_mean = _squared_norms(sums) / count**2
    variances = ((squares - count * squares_of_mean) / (count - 1)).clamp(min=0)
    local = [float(squares_of_mean[0] - variances[0] / count), drawing or 0.0, *seconds]
    numbers = torch.cat([squares.new_tensor(local), size * variances])
    signal, draw_cost, *rest = (group.all_reduce(numbers) / group.size).tolist()
    seconds = rest[: len(levels)]
    finest, *others = rest[len(levels) :]  # The levels' variances, and then their differences'.
    if not (0 < finest < math.inf and math.isfinite(signal + sum(others))):
        return None

    cells = [math.prod(level.shape) for level in levels]
    if drawing is None:
        seconds = [PASS_CELLS + size * n for n in cells]
        draw_cost = DRAWING_SHARE * cells[0]
    costs, overhead = _without_overhead(seconds, cells)
    sample = costs[0] / size
    return Measurement(
        signal=max(0.0, signal / finest),
        variances=[1.0, *(variance / finest for variance in others[: len(levels) - 1])],
        differences=[variance / finest for variance in others[len(levels) - 1 :]],
        costs=[cost / costs[0] for cost in costs],
        overhead=overhead / sample * group.size,  # Ranks share a batch, but each has every pass.
        drawing=draw_cost / sample,
    )


def _without_overhead(seconds: list[float], cells: list[int]) -> tuple[list[float], float]:
    """Return each pass's time without the overhead, and the overhead: the time at no cells."""
    slope = (seconds[0] - seconds[-1]) / (cells[0] - cells[-1])
    slope = min(max(slope, 0.01 * seconds[0] / cells[0]), seconds[0] / cells[0])
    overhead = seconds[0] - slope * cells[0]
    return [max(t - overhead, slope * n) for t, n in zip(seconds, cells, strict=True)], overhead


def _squared_norms(gradients: list[Tensor]) -> Tensor:
    """Return the squared length of each, and then of each one's difference from the next."""
    vectors = [*gradients, *(fine - coarse for fine, coarse in pairwise(gradients))]
    return torch.stack([torch.linalg.vector_norm(v) for v in vectors]).cpu().double().square()


def _flat_gradient(replica: Replica) -> Tensor:
    trained = (p for group in replica.optimizer.param_groups for p in group["params"])
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in trained)
    flat = torch.cat([grad.flatten() for grad in grads])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))
