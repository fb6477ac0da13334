"""The data-parallel executor: each rank takes part of a batch, and their gradients are averaged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.executors.base import Emit, Executor
from coarsefine.executors.buckets import Buckets
from coarsefine.executors.exchange import as_real
from coarsefine.executors.replica import Replica, Term
from coarsefine.plans import Stage
from coarsefine.runtime.clock import Stopwatch, seconds_of
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.messages import norms_synchronised, shared_norms
from coarsefine.surgery.state_dicts import copy_of_state, load_state


def check_data_parallel(device: torch.device, group: ProcessGroup) -> None:
    """Refuse ranks that share a GPU."""
    if device.type == "cuda":
        gpus = group.all_gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < len(gpus):
            raise CoarsefineError(
                "Two ranks are on one GPU. Start one rank for each GPU, and leave the model "
                "on the CPU or give each rank its own device."
            )


class DataParallel(Executor):
    """The gradients are exchanged in buckets during the backward pass.

    torch's DistributedDataParallel does likewise. It is not used because a forward pass has to go
    through its wrapper, once for each backward pass, which neither a user's step nor a CUDA graph
    does. It also weights all ranks alike, which is wrong for uneven shards and for ignored labels.
    """

    def __init__(self, replica: Replica, group: ProcessGroup) -> None:
        """Every rank starts from the leader's weights."""
        self.replica, self._group = replica, group
        self._buckets: Buckets | None = None
        model = replica.model
        self._shares_norms = bool(shared_norms(model))
        load_state(model, group.run_on_leader(lambda: copy_of_state(model)))
        if replica.outside:
            replica.load_outside(group.broadcast([x.detach().cpu() for x in replica.outside]))

    @contextmanager
    def running(self, stage: Stage, group: ProcessGroup, emit: Emit) -> Iterator[None]:
        self._group, self._buckets = group, None
        yield

    def step(self, terms: Sequence[Term]) -> Tensor:
        return self.replica.updater.step(lambda: self._mean_gradient(terms))

    def time_exchange(self) -> float:
        self._group.meet()
        flat = torch.cat([torch.zeros_like(as_real(p)).flatten() for p in self.replica.trained])
        return seconds_of(lambda: self._group.all_reduce(flat), self.replica.device, repeats=3)

    def _mean_gradient(self, terms: Sequence[Term]) -> Tensor:
        replica, group = self.replica, self._group
        if group.size == 1:
            return replica.gradient(terms)
        if self._buckets is None or not self._buckets.suit(group, replica.trained):
            group.meet()  # A rank may have been compiling.
            self._buckets = Buckets(group, replica.trained)
        weight = replica.objective.weight(terms[0].batch)
        if self._shares_norms:
            loss = self._gradient_with_shared_norms(terms, weight)
            self._buckets.begin(1)
        else:
            self._buckets.begin(weight)
            loss = replica.gradient(terms, self._buckets.sending)
        with Stopwatch() as exchange:
            loss = self._buckets.finish(loss)
        self.exchange_seconds += exchange.seconds
        return loss

    def _gradient_with_shared_norms(self, terms: Sequence[Term], weight: Tensor | int) -> Tensor:
        """The ranks' gradients mix in the backward pass, so each loss is weighted before it."""
        replica, group = self.replica, self._group
        facts = float(weight), len(replica.passes(terms))
        weights, passes = zip(*group.all_gather(facts), strict=True)
        if len(set(passes)) > 1:
            raise CoarsefineError(
                "SyncBatchNorm needs all ranks to divide a step into as many passes. Give each "
                "rank the same number of samples, or use a batch that needs no accumulation."
            )
        factor = group.size * weights[group.rank] / (sum(weights) or 1)
        with norms_synchronised(replica.model, group):
            return replica.gradient([term._replace(weight=term.weight * factor) for term in terms])
