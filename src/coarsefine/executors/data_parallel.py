"""The data-parallel executor: each rank takes part of a batch, and their gradients are averaged."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError
from coarsefine.estimators.one_level import Term
from coarsefine.executors.replica import SingleDevice
from coarsefine.runtime.devices import synchronise
from coarsefine.tasks.problem import Problem
from coarsefine.training.handover import copied


class DataParallel(SingleDevice):
    """One all-reduce a step carries the gradients, the loss and their weight.

    torch's DistributedDataParallel would overlap it with the backward pass. It is not used because
    it fixes the parameters' shapes, which change at every handover and every evaluation, and it
    weights all ranks alike, which is wrong for uneven parts and for ignored labels.
    """

    def __init__(self, model: nn.Module, problem: Problem) -> None:
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm | nn.parallel.DistributedDataParallel):
                raise CoarsefineError(
                    f"The model holds a {type(module).__name__}, whose own messages between ranks "
                    "would block the probe. Pass the plain model: fit keeps the ranks in step."
                )
        if (device := problem.feed.device).type == "cuda":
            cards = problem.group.all_gather(str(torch.cuda.get_device_properties(device).uuid))
            if len(set(cards)) < len(cards):
                raise CoarsefineError(
                    "Two ranks are on one card. Start one rank for each card, and leave the model "
                    "on the CPU or give each rank its own device."
                )
        super().__init__(model, problem.objective, problem.feed, problem.train.peek(2)[0])
        self.assign(problem.group, None)
        start = problem.group.run_on_leader(lambda: copied(model.state_dict()))
        model.load_state_dict(start)

    def time_exchange(self) -> float:
        flat = torch.cat([torch.zeros_like(_real(p)).flatten() for p in self.trained])
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self.group.all_reduce(flat)
            synchronise(self.device)
            times.append(time.perf_counter() - start)
        return min(times)

    def _whole_gradient(self, terms: Sequence[Term]) -> Tensor:
        loss = self.gradient(terms)
        if self.group.size == 1:
            return loss
        start = time.perf_counter()
        parameters = self.trained
        missing = [parameter.grad is None for parameter in parameters]
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [_real(parameter.grad) for parameter in parameters]
        # After the gradients come the loss, the weight, and whether each parameter was used.
        tail = torch.ones(2 + len(parameters), device=loss.device)
        tail[0] = loss
        if any(missing):
            tail[2:] = ~torch.tensor(missing)
        flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), tail])
        self.group.all_reduce(flat.mul_(self.objective.weight(terms[0].targets)))
        *parts, tail = flat.split([*(gradient.numel() for gradient in gradients), len(tail)])
        weight = tail[1].clamp(min=1)
        for gradient, part in zip(gradients, parts, strict=True):
            torch.div(part.view(gradient.shape), weight, out=gradient)
        if any(missing):
            for parameter, used, unused in zip(parameters, tail[2:].tolist(), missing, strict=True):
                if unused and not used:
                    parameter.grad = None
        self.exchange_seconds += time.perf_counter() - start
        return tail[0] / weight


def _real(gradient: Tensor | None) -> Tensor:
    assert gradient is not None
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient
