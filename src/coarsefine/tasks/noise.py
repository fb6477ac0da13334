"""Finds the fields of a batch that hold white noise, which averaging would weaken.

Such fields are decimated instead. That keeps the noise's variance, and any relation that holds cell
by cell, as between a noisy image, the clean one and the noise.
"""

import math
from collections.abc import Sequence
from itertools import permutations

from torch import Tensor

from coarsefine.data.batch import Batch, Entry
from coarsefine.grids.windows import box

FEWEST_CELLS, MEASURED_CELLS = 2**8, 2**14
CORRELATED, STANDARD_ERRORS = 0.05, 4
"""A correlation counts if it exceeds both."""
MOST_KURTOSIS = 8
"""Gaussian noise has 3. Sparse peaks are as uncorrelated, but decimating would lose them."""


def entries_with_noise(samples: Sequence[Batch], entries: Sequence[Entry]) -> set[int]:
    """Return the places of the fields that are noise or have it in them, or differ by it.

    The first input does not count by itself, since only a loss can ask for its noise.
    """
    places = [n for n, entry in enumerate(entries) if entry.kind in ("field", "noise")]
    dims, noisy = len(samples[0].grid), set()
    corner = box([0] * dims, [round(MEASURED_CELLS ** (1 / dims))] * dims)
    for sample in samples[:2] if len(places) > 1 else ():
        parts = {place: sample.tensors[place] for place in places}
        fields = {n: x[corner].cpu().float() for n, x in parts.items() if not x.is_complex()}
        for (place, field), (other, noise) in permutations(fields.items(), 2):
            is_noise = entries[other].kind == "noise" or (other > 0 and _is_white(noise, dims))
            noisy |= {other} if is_noise else set()
            if parts[place].shape != parts[other].shape:
                continue
            holds_it = is_noise and _are_correlated(field.diff(), noise.diff())
            if holds_it or (not is_noise and _is_white(field - noise, dims)):
                noisy |= {place, other}
    return noisy


def _is_white(x: Tensor, dims: int) -> bool:
    if math.prod(x.shape[-dims:]) < FEWEST_CELLS:
        return False
    x = x - x.mean(list(range(-dims, 0)), keepdim=True)
    if not x.pow(4).mean() < MOST_KURTOSIS * x.square().mean() ** 2:
        return False
    axes = (axis for axis in range(-dims, 0) if x.shape[axis] > 1)
    return not any(_are_correlated(x, x.roll(1, axis)) for axis in axes)


def _are_correlated(a: Tensor, b: Tensor) -> bool:
    least = max(CORRELATED, STANDARD_ERRORS / math.sqrt(max(1, a.numel())))
    return bool((a * b).sum().abs() > least * a.norm() * b.norm())
