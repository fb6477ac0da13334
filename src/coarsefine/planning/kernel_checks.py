"""Checks that the convolutions of a plan give right gradients under autocast and in channels-last.

Torch has kernels that are wrong on some shapes, such as bfloat16 volumes two cells deep. Each
convolution is tried by itself on random values. In a whole network the rounding can grow so much
that it cannot be told from a fault.
"""

import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from coarsefine.surgery.convolutions import Convolution
from coarsefine.surgery.memory_format import to_memory_format

MAX_ERROR = 0.05
"""A result may differ by this share of its norm. Rounding to bfloat16 gives about 0.003."""
TINY_TRIES = 3
"""The known faults are on grids shorter than the kernel, and depend on what memory held before."""
MAX_CELLS, SHORT_EDGE = 2**10, 8
"""To save time, the long axes of a larger grid are shortened."""


def faulty_convolutions(
    convolutions: Collection[Convolution],
    device: torch.device,
    dtype: torch.dtype,
    channels_last: bool,
) -> list[Convolution]:
    """Return the convolutions whose results in `dtype` and this memory format are wrong.

    Those that are unsafe to run count as wrong, and are not tried.
    """
    is_cpu_bfloat16 = device.type == "cpu" and dtype == torch.bfloat16
    unsafe = {one for one in convolutions if is_cpu_bfloat16 and one.is_unsafe_in_cpu_bfloat16}
    to_try = {_shortened(one) for one in convolutions if one not in unsafe}
    distinct = sorted(to_try, key=lambda one: one[1:3])
    wrong = {one for one in distinct if _is_wrong(one, device, dtype, channels_last)}
    found = (one for one in convolutions if one in unsafe or _shortened(one) in wrong)
    return sorted(found, key=lambda one: one[1:3])


def _is_wrong(
    convolution: Convolution, device: torch.device, dtype: torch.dtype, channels_last: bool
) -> bool:
    try:
        expected = _results(convolution, device, torch.float32, False)
    except RuntimeError:  # The shortened grid is too small for its dilation.
        return False
    is_tiny = min(convolution.input_shape[2:]) < max(convolution.weight_shape[2:])
    for _ in range(TINY_TRIES if is_tiny else 1):
        found = _results(convolution, device, dtype, channels_last)
        for ours, theirs in zip(found, expected, strict=True):
            if not (ours - theirs).norm() <= MAX_ERROR * theirs.norm():
                return True
    return False


def _results(
    convolution: Convolution, device: torch.device, dtype: torch.dtype, channels_last: bool
) -> list[Tensor]:
    """Return the output and both gradients, for values that are the same in every call."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Iterable[int]) -> Tensor:
        values = torch.rand(*shape, generator=generator, device="cpu") - 0.5
        return to_memory_format(values.to(device, dtype), channels_last)

    inputs, kernel = random(convolution.input_shape), random(convolution.weight_shape)
    leaves = [x.requires_grad_() for x in (inputs, to_memory_format(kernel, channels_last))]
    output = convolution.function(*leaves, None, *convolution.positional, **dict(convolution.named))
    weights = random(output.shape)
    _spoil_free_memory(leaves[1])
    gradients = torch.autograd.grad(output, leaves, weights)
    return [tensor.detach().float() for tensor in (output, *gradients)]


def _spoil_free_memory(like: Tensor) -> None:
    """Leave NaN where the next tensors will lie, to show a kernel that leaves a part unset."""
    spoilt = [like.new_full((n * like.numel(),), math.nan) for n in (1, 2, 4) for _ in range(3)]
    spoilt.clear()


def _shortened(convolution: Convolution) -> Convolution:
    _, channels, *grid = convolution.input_shape
    shortest = max(SHORT_EDGE, 2 * max(convolution.weight_shape[2:]))
    while math.prod(grid) > MAX_CELLS and max(grid) > shortest:
        grid[grid.index(max(grid))] = max(shortest, max(grid) // 2)
    return convolution._replace(input_shape=(2, channels, *grid))
