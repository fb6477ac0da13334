"""The memory format of kernels and activations: channels first or channels last."""

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv
from coarsefine.surgery.state import set_data

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _format(x: Tensor, channels_last: bool) -> torch.memory_format:
    has_choice = channels_last and x.ndim in CHANNELS_LAST
    return CHANNELS_LAST[x.ndim] if has_choice else torch.contiguous_format


def to_memory_format(x: Tensor, channels_last: bool) -> Tensor:
    """Return `x` with its channels first or last in memory. Only 2D and 3D have a choice."""
    return x.contiguous(memory_format=_format(x, channels_last))


def kernel_in_memory_format(kernel: Tensor, channels_last: bool) -> Tensor:
    """Return a kernel in that memory format, which its convolution's output then has too.

    With one input channel a kernel is contiguous in both formats, and only `to` gives it new ones.
    """
    moved = kernel.to(memory_format=_format(kernel, channels_last))
    return to_memory_format(moved, channels_last)


def _kernels(model: nn.Module) -> list[nn.Parameter]:
    convolutions = [m for m in model.modules() if isinstance(m, Conv)]
    return [p for module in convolutions for p in module.parameters() if p.ndim > 3]


def crashes_channels_last(model: nn.Module) -> bool:
    """Return whether the model has a narrow strided 1×1 convolution on the CPU.

    With channels last, torch 2.13 corrupts memory in the backward pass of such a layer.
    """
    return any(
        set(layer.kernel_size) == {1} and max(layer.stride) > 1 and 1 < layer.weight.shape[1] < 8
        for layer in model.modules()
        if isinstance(layer, Conv) and layer.weight.is_cpu
    )


def set_memory_format(model: nn.Module, channels_last: bool) -> None:
    """Convert the convolutions' kernels in place. Each parameter stays the same object."""
    for kernel in _kernels(model):
        set_data(kernel, kernel_in_memory_format(kernel.data, channels_last))
