"""The data-parallel executor: each rank takes part of a batch, and their gradients are averaged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError
from coarsefine.executors.base import Emit, Executor
from coarsefine.executors.exchange import as_real, averaged
from coarsefine.executors.replica import Replica, Term
from coarsefine.plans import Stage
from coarsefine.runtime.clock import Stopwatch, seconds_of
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.state_dicts import copy_of_state, load_state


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
        load_state(model, group.run_on_leader(lambda: copy_of_state(model)))
        if replica.outside:
            replica.load_outside(group.broadcast([x.detach().cpu() for x in replica.outside]))

    @contextmanager
    def running(self, stage: Stage, group: ProcessGroup, emit: Emit) -> Iterator[None]:
        self._group = group
        yield

    def step(self, terms: Sequence[Term]) -> Tensor:
        return self.replica.updater.step(lambda: self._mean_gradient(terms))

    def time_exchange(self) -> float:
        flat = torch.cat([torch.zeros_like(as_real(p)).flatten() for p in self.replica.trained])
        return seconds_of(lambda: self._group.all_reduce(flat), self.replica.device, repeats=3)

    def _mean_gradient(self, terms: Sequence[Term]) -> Tensor:
        loss = self.replica.gradient(terms)
        if self._group.size == 1:
            return loss
        with Stopwatch() as exchange:
            parameters, weight = self.replica.trained, self.replica.objective.weight(terms[0].batch)
            own = [parameter.grad for parameter in parameters]
            gradients, loss = averaged(self._group, parameters, own, loss, weight)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        self.exchange_seconds += exchange.seconds
        return loss
