"""torch's own ways to use two ranks. They repeat one ready batch, which is in their favour."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks.internals import process_tuned, split_model, world
from coarsefine import Tuning

WARM_UPS = 3


def ddp(model: nn.Module, x: Tensor, y: Tensor, steps: int) -> float:
    own = world().shard(len(x))
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _step_seconds(model, lambda: F.cross_entropy(wrapped(x[own]), y[own]).backward(), steps)


def one_f_one_b(model: nn.Module, x: Tensor, y: Tensor, steps: int, cut: str, micro: int) -> float:
    piece = _ChannelsLast(split_model(model, x, cut)[world().rank])
    stage = PipelineStage(piece, world().rank, world().size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, micro, loss_fn=F.cross_entropy)
    if world().is_leader:
        return _step_seconds(piece, lambda: schedule.step(x.movedim(1, -1)), steps)
    return _step_seconds(piece, lambda: schedule.step(target=y), steps)


class _ChannelsLast(nn.Module):
    """The pipeline sends only contiguous tensors, so they cross with their channels at the end."""

    def __init__(self, piece: nn.Module) -> None:
        super().__init__()
        self.piece = piece

    def forward(self, x: Tensor) -> Tensor:
        return self.piece(x.movedim(-1, 1).clone()).movedim(1, -1).contiguous()


def _step_seconds(model: nn.Module, gradient: Callable[[], object], steps: int) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with process_tuned(Tuning(), cuda=False):
        for step in range(-WARM_UPS, steps):
            if step == 0:
                start = time.perf_counter()
            optimizer.zero_grad()
            gradient()
            optimizer.step()
    return (time.perf_counter() - start) / steps
