"""Every use of torch's private API. Check this module when a new torch is released."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves, tree_map_only, tree_map_with_path
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

# The base classes that cover 1D, 2D and 3D. NormWithStatistics also covers instance norm.
BatchNorm = _BatchNorm
NormWithStatistics = _NormBase
Conv = _ConvNd
Dropout = _DropoutNd

# Each treats lists of tensors, and on a GPU launches one kernel for all that have like strides.
foreach_copy_: Any = torch._foreach_copy_
foreach_lerp: Any = torch._foreach_lerp
foreach_lerp_: Any = torch._foreach_lerp_
foreach_mul_: Any = torch._foreach_mul_

COMPILED_CHILD = "_orig_mod"
"""The name under which the wrapper of `torch.compile` holds the model."""


def map_leaves(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """Apply `function` to each value of type `kind` in nested tuples, lists and dicts."""
    return tree_map_only(kind, function, nested)


def map_with_keys(function: Callable[[list[Any], Tensor], Any], nested: Any) -> Any:
    """Apply `function` to each tensor, after the keys and positions that lead to it."""

    def apply(path: Any, leaf: Any) -> Any:
        keys = [astuple(key)[0] for key in path]
        return function(keys, leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map_with_path(apply, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def is_compiled(model: nn.Module) -> bool:
    """Return whether the model came from `torch.compile` or `Module.compile`."""
    return hasattr(model, COMPILED_CHILD) or model._compiled_call_impl is not None


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    """Let `torch.compile` keep up to `limit` graphs of one function."""
    from torch._dynamo import config  # It is slow to import.

    return config.patch(recompile_limit=limit)


def import_optimizer_dependencies() -> None:
    """Spend now the seconds of imports that a process's first optimizer would take."""
    import_module("torch._dynamo")


def forget_parameter_count(optimizer: torch.optim.LBFGS) -> None:
    """Make LBFGS count its parameters again, after some have been resized."""
    optimizer._numel_cache = None


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's own parameters. It accepts plain tensors too."""
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's own buffers."""
    return module._buffers


def child_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's children."""
    return module._modules


def child_names(module: nn.Module) -> list[str]:
    """Return the names of a module's children, including a child that is registered twice."""
    return list(module._modules)


def with_child(module: nn.Module, name: str, child: nn.Module) -> nn.Module:
    """Return a shallow copy of a module that has another child under `name`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=module._modules | {name: child})
    return copy


def own_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Return these modules' parameters and buffers, several times faster than torch's iterators."""
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def has_hooks(module: nn.Module) -> bool:
    """Return whether a module has forward or backward hooks."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def job_store() -> Any:
    """Return the key-value store through which the job's ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def nccl_backend(group: Any) -> Any:
    """Return the part of a process group that carries CUDA tensors through NCCL, if it has one."""
    has_nccl = "nccl" in torch.distributed.get_backend_config(group)
    return group._get_backend(torch.device("cuda")) if has_nccl else None


def set_nccl_timeout(backend: Any, timeout: timedelta) -> None:
    """Set the timeout of one `nccl_backend`, and leave that of its group's CPU tensors."""
    backend._set_default_timeout(timeout)


def abort_nccl(backends: Sequence[Any]) -> None:
    """End the kernels and communicators of all `backends` at once. In turn they could deadlock."""
    if backends:
        backends[0]._group_start()
        for backend in backends:
            backend.abort()
        backends[0]._group_end()


def abort_process_groups() -> None:
    """Do as `destroy_process_group` does, without waiting for any other rank."""
    torch.distributed.distributed_c10d._abort_process_group()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer calls hooks before or after its step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def saved_tensor_hooks() -> object:
    """Return autograd's current saved-tensor hooks, which activation checkpointing sets."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def asks_for_its_worker(dataset: Any) -> bool:
    """Return whether an iterable dataset looks up which of a loader's workers is reading it."""

    class Asked(BaseException):
        pass

    class Worker:
        def __getattr__(self, name: str) -> Any:
            if name in ("id", "num_workers"):
                raise Asked
            return {"dataset": dataset, "seed": 0}[name]

    worker._worker_info = Worker()  # type: ignore[assignment]
    try:
        next(iter(dataset), None)
    except Asked:
        return True
    finally:
        worker._worker_info = None
    return False


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Return a changed copy of a loader, with its own workers. A loader refuses most changes."""
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), _iterator=None, **changes)
    return copy
