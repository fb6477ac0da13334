"""Trying things on a model and leaving no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def set_data(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or buffer new storage, of any shape, and keep its identity."""
    if tensor.requires_grad and tensor.shape != values.shape:
        # A graph that the user still holds remembers the old shape. A change of dtype is the one
        # thing that makes autograd forget it.
        other = torch.float64 if tensor.dtype == torch.float32 else torch.float32
        tensor.data = values.new_empty(0, dtype=other)
    tensor.data = values
    tensor.grad = None


@contextmanager
def modes_preserved(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        # Through `train`, which some layers override, and parents before their children.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextmanager
def state_preserved(model: nn.Module) -> Iterator[None]:
    """Put back the buffers and the train or eval modes, and drop the gradients."""
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    with modes_preserved(model):
        try:
            yield
        finally:
            for module, name, buffer, values in buffers:
                set_data(buffer, values)
                setattr(module, name, buffer)
            model.zero_grad()


def with_layout(x: Tensor, channels_last: bool) -> Tensor:
    """`x` with its channels first or last in memory. Only 2D and 3D have a choice."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(
        memory_format=formats[x.ndim]
        if channels_last and x.ndim in formats
        else torch.contiguous_format
    )


def _kernels(model: nn.Module) -> list[nn.Parameter]:
    convolutions = [m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd)]
    return [p for module in convolutions for p in module.parameters() if p.ndim > 3]


def has_channels_last(model: nn.Module) -> bool:
    return not all(kernel.is_contiguous() for kernel in _kernels(model))


def crashes_channels_last(model: nn.Module) -> bool:
    """On the CPU, torch 2.13 corrupts memory in the backward pass of a narrow strided 1×1 layer."""
    return any(
        set(layer.kernel_size) == {1} and max(layer.stride) > 1 and 1 < layer.weight.shape[1] < 8
        for layer in model.modules()
        if isinstance(layer, nn.modules.conv._ConvNd) and layer.weight.is_cpu
    )


def set_layout(model: nn.Module, channels_last: bool) -> None:
    for kernel in _kernels(model):
        set_data(kernel, with_layout(kernel.data, channels_last))


@contextmanager
def saved_for_backward(weights: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """Afterwards, the bytes of each storage that autograd has saved, apart from `weights`."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield kept
    for weight in weights:
        kept.pop(weight.untyped_storage().data_ptr(), None)
