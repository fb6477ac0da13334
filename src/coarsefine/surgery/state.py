"""Copy, replace and temporarily preserve a model's tensors and modes."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.runtime.devices import device_and_dtype
from coarsefine.runtime.files import to_json
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.surgery.extra_state import copy_extra_states, extra_state_preserved
from coarsefine.surgery.modes import enter_train_mode, modes_preserved

State = dict[str, Any]
Strides = tuple[int, ...]


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def cpu_copy(state: State) -> State:
    """Return a copy of a state dict in CPU memory, which later steps cannot change."""
    copied: State = map_leaves(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
    copy_extra_states(copied)
    return copied


def model_identity(model: nn.Module, state: State | None = None) -> str:
    """Return a short text that differs between models of different shapes.

    It covers the names and shapes in `state`, which by default is the model's `state_dict`.
    """
    entries = model.state_dict() if state is None else state
    shapes = [(name, getattr(value, "shape", None)) for name, value in entries.items()]
    digest = hashlib.blake2b(to_json(shapes).encode(), digest_size=4).hexdigest()
    return f"{sum(p.numel() for p in model.parameters()):,} parameters (shapes {digest})"


def set_data(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or buffer new storage, of any shape, and keep its identity."""
    if tensor.requires_grad and tensor.shape != values.shape:
        # A graph that the user still holds remembers the old shape. A change of dtype is the one
        # thing that makes autograd forget it.
        other = torch.float16 if tensor.dtype == torch.float32 else torch.float32
        tensor.data = values.new_empty(0, dtype=other)
    tensor.data = values
    tensor.grad = None


@contextmanager
def training_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put a model on `device` in train mode, apart from the layers that the user has frozen.

    However the block ends, each layer gets its mode back, and each tensor its device, memory format
    and `requires_grad`.
    """
    home, _ = device_and_dtype(model)
    before = {
        name: (tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)
        for name, tensor in tensors(model).items()
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    }
    try:
        with modes_preserved(model), torch.enable_grad():
            enter_train_mode(model)
            model.to(device)
            yield
    finally:
        model.zero_grad()
        model.to(home)
        for name, tensor in tensors(model).items():
            if name in before:
                _put_back(tensor, *before[name])


@contextmanager
def moved_to(module: object, device: torch.device) -> Iterator[None]:
    """Have a loss or a step on `device` for a while, if it is a module."""
    first = next(iter(tensors(module).values()), None) if isinstance(module, nn.Module) else None
    if first is None or not isinstance(module, nn.Module):
        yield
        return
    home = first.device
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


def _put_back(
    tensor: Tensor, device: torch.device, shape: torch.Size, strides: Strides, requires_grad: bool
) -> None:
    if tensor.shape == shape and tensor.stride() != strides and 0 not in strides:
        values = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=device)
        set_data(tensor, values.copy_(tensor.detach()))
    elif tensor.device != device:
        set_data(tensor, tensor.detach().to(device))
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


@contextmanager
def state_preserved(model: nn.Module) -> Iterator[None]:
    """On exit, restore the buffers, extra state and train or eval modes, and drop the gradients."""
    buffers = [
        (module, name, buffer, buffer.data, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    with modes_preserved(model), extra_state_preserved(model):
        try:
            yield
        finally:
            for module, name, buffer, storage, values in buffers:
                # Where it can be, the storage is kept, since a CUDA graph holds its address.
                is_plain = storage.layout == torch.strided and 0 not in storage.stride()
                is_plain = is_plain and not storage.is_inference()
                set_data(buffer, storage.copy_(values) if is_plain else values)
                setattr(module, name, buffer)
            model.zero_grad()


@contextmanager
def gradients_preserved(model: nn.Module) -> Iterator[None]:
    """On exit, give the parameters the gradients that they had."""
    device_and_dtype(model)  # It refuses what is no model.
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextmanager
def values_preserved(kept: Iterable[Tensor]) -> Iterator[None]:
    """On exit, give the tensors their values again, unless they have been resized."""
    saved = [(x, x.detach().clone()) for x in kept if not nn.parameter.is_lazy(x)]
    try:
        yield
    finally:
        for tensor, values in saved:
            if tensor.shape == values.shape and not tensor.equal(values):
                tensor.data.copy_(values)


@contextmanager
def saved_for_backward(weights: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """Yield a dict of the bytes that autograd saves, by storage. `weights` leave it on exit."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield kept
    for weight in weights:
        kept.pop(weight.untyped_storage().data_ptr(), None)
