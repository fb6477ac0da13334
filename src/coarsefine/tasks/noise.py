"""Finds the fields of a batch that hold white noise, which averaging would weaken.

Such fields are decimated instead. That keeps the noise's variance, and any relation that holds cell
by cell, as between a noisy image, the clean one and the noise.
"""

import math
from collections.abc import Sequence
from itertools import permutations

from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.grids.windows import box

FEWEST_VALUES, MEASURED_CELLS, MEASURED_SAMPLES = 128, 2**14, 4
CORRELATED, STANDARD_ERRORS = 0.05, 4
"""A correlation counts if it exceeds both."""
MOST_KURTOSIS = 6
"""Gaussian noise has 3. Sparse peaks and sharp edges have more, and decimating would lose them."""
PARTLY, MOSTLY = 0.3, 0.75
"""The share of its variance that is white: in a noisy target, and in what two fields differ by."""


def entries_with_noise(samples: Sequence[Batch], entries: Sequence[Entry]) -> set[int]:
    """Return the places of the fields that are noisy, share such noise, or differ by it.

    The first input does not count by itself, since only a loss can ask for its noise.
    """
    places = [n for n, entry in enumerate(entries) if entry.kind in ("field", "noise")]
    dims, noisy = len(samples[0].grid), set()
    corner = box([0] * dims, [round(MEASURED_CELLS ** (1 / dims))] * dims)
    for sample in samples[:MEASURED_SAMPLES] if len(places) > 1 else ():
        parts = {place: sample.tensors[place] for place in places}
        fields = {n: _centred(x[corner], dims) for n, x in parts.items() if not x.is_complex()}
        for (place, field), (other, noise) in permutations(fields.items(), 2):
            is_noise = entries[other].kind == "noise"
            is_noise |= other > 0 and _white_share(noise, dims) > PARTLY
            noisy |= {other} if is_noise else set()
            if parts[place].shape != parts[other].shape:
                continue
            if is_noise and _are_correlated(field.diff(), noise.diff()):
                noisy |= {place}
            elif other > 0 and not is_noise and _is_noisy_copy(field, noise, dims):
                noisy |= {place, other}
    return noisy


def _centred(x: Tensor, dims: int) -> Tensor:
    x = x.cpu().float()
    return x - x.mean(list(range(-dims, 0)), keepdim=True)


def _is_noisy_copy(field: Tensor, clean: Tensor, dims: int) -> bool:
    """Return whether `field` is a multiple of `clean`, plus white noise."""
    rest = field - clean * (field * clean).sum() / clean.square().sum()
    is_real = rest.norm() > 1e-3 * field.norm()  # Rounding errors are white too.
    return bool(is_real) and _are_correlated(field, clean) and _white_share(rest, dims) > MOSTLY


def _white_share(x: Tensor, dims: int) -> float:
    """Return about how much of the variance is white noise, along the axis with the least.

    A second difference leaves little of a smooth field, and six times the variance of such noise.
    """
    bends = [x.diff(2, axis) for axis in range(-dims, 0) if x.shape[axis] > 2]
    if x.numel() < FEWEST_VALUES or not bends:
        return 0.0
    if not all(one.pow(4).mean() < MOST_KURTOSIS * one.square().mean() ** 2 for one in bends):
        return 0.0
    return float(min(one.square().mean() for one in bends) / 6 / x.square().mean())


def _are_correlated(a: Tensor, b: Tensor) -> bool:
    least = max(CORRELATED, STANDARD_ERRORS / math.sqrt(max(1, a.numel())))
    return bool((a * b).sum().abs() > least * a.norm() * b.norm())
