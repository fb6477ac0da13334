"""Modules that send messages between ranks themselves: DistributedDataParallel and SyncBatchNorm.

One rank probes the model while the others wait, and two groups may train two models at once. So
these modules stay silent during a run, and batch norm is synchronised only where all ranks of a
group are known to make the same passes.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.runtime.torch_compat import BatchNorm


def shared_norms(model: nn.Module) -> list[nn.SyncBatchNorm]:
    return [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]


def without_own_messages(model: nn.Module) -> AbstractContextManager[None]:
    """Have each wrapper just call its module, and each norm see only this rank's samples."""
    wrappers = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    forwards: dict[nn.Module, Callable[..., Any]] = {w: partial(w.module) for w in wrappers}
    forwards |= {norm: partial(BatchNorm.forward, norm) for norm in shared_norms(model)}
    return _replacing(forwards)


def norms_synchronised(model: nn.Module, group: ProcessGroup) -> AbstractContextManager[None]:
    """Have each SyncBatchNorm in train mode use the statistics of the whole group's samples.

    The backward pass then gives each rank its part of the gradient of the sum of all ranks' losses.
    """
    norms = [norm for norm in shared_norms(model) if norm.training and group.size > 1]
    return _replacing({norm: partial(_normalised_together, norm, group) for norm in norms})


@contextmanager
def _replacing(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in forwards.items():
            own = vars(module)
            if "forward" in own:
                undo.callback(own.update, forward=own["forward"])
            else:
                undo.callback(own.pop, "forward")
            own["forward"] = forward
        yield


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_reduce(values.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.all_reduce(gradient.contiguous().clone()), None


def _normalised_together(norm: nn.SyncBatchNorm, group: ProcessGroup, x: Tensor) -> Tensor:
    """torch's own synchronisation runs only on GPUs, and only among the ranks it was made for."""
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, x.ndim)], correction=0)
    table = values.new_zeros(group.size, 3, len(mean))
    table[group.rank] = torch.stack([torch.full_like(mean, x[:, 0].numel()), mean, variance])
    counts, means, variances = _Sum.apply(table, group).unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    _track(norm, mean, variance * count / (count - 1))
    shape = -1, *[1] * (x.ndim - 2)
    scale = (variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    output = (values - mean.view(shape)) * scale.view(shape)
    return (output if norm.bias is None else output + norm.bias.view(shape)).to(x.dtype)


@torch.no_grad()
def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    if norm.track_running_stats:
        norm.num_batches_tracked.add_(1)
        share = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
        for running, values in (norm.running_mean, mean), (norm.running_var, variance):
            running.lerp_(values.to(running.dtype), share)
