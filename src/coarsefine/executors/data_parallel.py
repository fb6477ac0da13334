"""The data-parallel executor: each rank takes part of a batch, and their gradients are averaged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError
from coarsefine.executors.base import Emit, Executor
from coarsefine.executors.replica import Replica, Term
from coarsefine.plan import Stage
from coarsefine.runtime.clock import Stopwatch, seconds_of
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.state import cpu_copy


def check_data_parallel(model: nn.Module, device: torch.device, group: ProcessGroup) -> None:
    """Refuse a model that sends messages of its own, and ranks that share a GPU."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm | nn.parallel.DistributedDataParallel):
            raise CoarsefineError(
                f"The model holds a {type(module).__name__}, whose own messages between ranks "
                "would block the probe. Pass the plain model: fit keeps the ranks in step."
            )
    if device.type == "cuda":
        gpus = group.all_gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < len(gpus):
            raise CoarsefineError(
                "Two ranks are on one GPU. Start one rank for each GPU, and leave the model "
                "on the CPU or give each rank its own device."
            )


class DataParallel(Executor):
    """One all-reduce a step carries the gradients, the loss and their weight.

    torch's DistributedDataParallel would overlap it with the backward pass. It is not used because
    it fixes the parameters' shapes, which change at every handover and every evaluation, and it
    weights all ranks alike, which is wrong for uneven shards and for ignored labels.
    """

    def __init__(self, replica: Replica, group: ProcessGroup) -> None:
        """Every rank starts from the leader's weights."""
        self.replica, self._group = replica, group
        model = replica.model
        model.load_state_dict(group.run_on_leader(lambda: cpu_copy(model.state_dict())))

    @contextmanager
    def running(self, stage: Stage, group: ProcessGroup, emit: Emit) -> Iterator[None]:
        self._group = group
        yield

    def step(self, terms: Sequence[Term]) -> Tensor:
        return self.replica.updater.step(lambda: self._mean_gradient(terms))

    def time_exchange(self) -> float:
        flat = torch.cat([torch.zeros_like(_real(p)).flatten() for p in self.replica.trained])
        return seconds_of(lambda: self._group.all_reduce(flat), self.replica.device, repeats=3)

    def _mean_gradient(self, terms: Sequence[Term]) -> Tensor:
        loss = self.replica.gradient(terms)
        if self._group.size == 1:
            return loss
        with Stopwatch() as exchange:
            loss = self._all_reduce(loss, self.replica.objective.weight(terms[0].batch))
        self.exchange_seconds += exchange.seconds
        return loss

    def _all_reduce(self, loss: Tensor, weight: Tensor | int) -> Tensor:
        """Replace each gradient with its weighted mean over the ranks. Return that of the loss."""
        parameters = self.replica.trained
        used_here = [parameter.grad is not None for parameter in parameters]
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [_real(parameter.grad) for parameter in parameters]
        # After the gradients come the loss, the weight, and a 1 for each parameter that was used.
        tail = torch.ones(2 + len(parameters), device=loss.device)
        tail[0] = loss
        if not all(used_here):
            tail[2:] = torch.tensor([1.0 if used else 0.0 for used in used_here])
        flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), tail])
        self._group.all_reduce(flat.mul_(weight))
        *parts, tail = flat.split([*(gradient.numel() for gradient in gradients), len(tail)])
        total = tail[1].masked_fill(tail[1] == 0, 1)
        for gradient, part in zip(gradients, parts, strict=True):
            torch.div(part.view(gradient.shape), total, out=gradient)
        if not all(used_here):
            for parameter, here, uses in zip(parameters, used_here, tail[2:].tolist(), strict=True):
                if not here and uses == 0:
                    parameter.grad = None
        return tail[0] / total


def _real(gradient: Tensor | None) -> Tensor:
    assert gradient is not None
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient
