"""Normalisation layers' running statistics, which depend on the resolution."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from coarsefine.data.batch import Batch
from coarsefine.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coarsefine.runtime.torch_compat import BatchNorm, NormWithStatistics
from coarsefine.surgery.messages import norms_synchronised
from coarsefine.surgery.modes import modes_preserved


def mixes_samples(model: nn.Module) -> bool:
    """Return whether one sample's output depends on the others in its batch."""
    norms = (m for m in model.modules() if isinstance(m, BatchNorm))
    return any(norm.training or not norm.track_running_stats for norm in norms)


def tracking_norms(model: nn.Module) -> list[NormWithStatistics]:
    """Return the layers that update running statistics. Those in eval mode are frozen."""
    norms = (m for m in model.modules() if isinstance(m, NormWithStatistics))
    return [norm for norm in norms if norm.training and norm.track_running_stats]


@contextmanager
def on_batch_statistics(model: nn.Module) -> Iterator[None]:
    """Use eval mode, but with batch statistics: the running ones may be another grid's."""
    norms = tracking_norms(model)
    with modes_preserved(model):
        model.eval()
        for norm in norms:
            norm.training = True
        yield


@contextmanager
def frozen(norms: Sequence[NormWithStatistics]) -> Iterator[Callable[[], None]]:
    """Have `norms` use their running statistics in training too.

    It yields a function that freezes them again, for when the model's `train` may have been called.
    """

    def freeze() -> None:
        for norm in norms:
            norm.eval()

    with modes_preserved(nn.ModuleList(norms)):
        freeze()
        yield freeze


def recalibrate(
    model: nn.Module,
    forward: Callable[[Batch], object],
    batches: Iterable[Batch],
    group: ProcessGroup = SINGLE_PROCESS,
) -> None:
    """Set the running statistics to their mean over all ranks' `batches`, with dropout off."""
    if not (norms := tracking_norms(model)):
        return
    momenta = [norm.momentum for norm in norms]
    if group.size > 1 and any(isinstance(norm, nn.SyncBatchNorm) for norm in norms):
        batches = _while_all_have_one(batches, group)
    group.meet()
    with on_batch_statistics(model), norms_synchronised(model, group), torch.no_grad():
        try:
            for done, batch in enumerate(batches):
                for norm in norms:
                    norm.momentum = 1 / (done + 1)
                forward(batch)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
    if group.size > 1:
        for values in (x for norm in norms for x in (norm.running_mean, norm.running_var)):
            if values is not None:
                group.all_reduce(values).div_(group.size)


def _while_all_have_one(batches: Iterable[Batch], group: ProcessGroup) -> Iterator[Batch]:
    """Each pass exchanges statistics, so no rank may take more batches than another."""
    for batch in chain(batches, [None]):
        if not all(group.all_gather(batch is not None)) or batch is None:
            return
        yield batch
