"""The memory format of kernels and activations: channels first or channels last."""

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv
from coarsefine.surgery.state import set_data


def to_memory_format(x: Tensor, channels_last: bool) -> Tensor:
    """Return `x` with its channels first or last in memory. Only 2D and 3D have a choice."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if channels_last and x.ndim in formats:
        return x.contiguous(memory_format=formats[x.ndim])
    return x.contiguous()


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
        set_data(kernel, to_memory_format(kernel.data, channels_last))
