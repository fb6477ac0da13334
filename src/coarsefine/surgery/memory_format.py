"""The memory format of kernels and activations: channels first or channels last."""

import torch
from torch import Tensor, nn

from coarsefine.runtime.torch_compat import Conv
from coarsefine.surgery.state import set_data

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_memory_format(x: Tensor, channels_last: bool) -> Tensor:
    """Return an input or a kernel with its channels first or last. Only 2D and 3D have a choice.

    A tensor of one channel is contiguous in both formats, yet its strides decide the format of a
    convolution's output. Only `to` gives it new ones.
    """
    has_choice = channels_last and x.ndim in CHANNELS_LAST
    memory_format = CHANNELS_LAST[x.ndim] if has_choice else torch.contiguous_format
    return x.to(memory_format=memory_format).contiguous(memory_format=memory_format)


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
