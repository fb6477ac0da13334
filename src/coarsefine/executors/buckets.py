"""Sends gradients in buckets while the backward pass is still computing the others."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from coarsefine.errors import CoarsefineError
from coarsefine.executors.exchange import averaged
from coarsefine.runtime.distributed import ProcessGroup

BUCKET_BYTES = 2**24
LAST_BYTES = 2**21
"""The first layers' gradients come last, so nothing hides their exchange. Up to so many bytes of
them go with the loss, and a small model needs no other message."""


class Buckets:
    """Averages the gradients of `parameters` over a group, with each rank counted by its weight.

    What is in a bucket never depends on when a gradient arrives, and all ranks send the buckets in
    one order. So the result is the same whether or not the sending overlaps.
    """

    def __init__(self, group: ProcessGroup, parameters: Sequence[Tensor]) -> None:
        self._group, self._layout = group, _layout(parameters)
        self._last, size = [parameters[0]], parameters[0].nbytes
        lists: list[list[Tensor]] = []
        early: list[Tensor] = []
        for parameter in parameters[1:]:
            size += parameter.nbytes
            is_usual = parameter.dtype == parameters[0].dtype and not parameter.is_complex()
            (early if is_usual and size > LAST_BYTES else self._last).append(parameter)
        for parameter in reversed(early):
            if not lists or sum(one.nbytes for one in lists[-1]) >= BUCKET_BYTES:
                lists.append([])
            lists[-1].append(parameter)
        self._buckets = [_Bucket(some) for some in lists]
        self._expected: Counter[Tensor] | None = None
        """How often a backward pass adds to each gradient. Checkpointing may do so repeatedly."""

    def suit(self, group: ProcessGroup, parameters: Sequence[Tensor]) -> bool:
        return group is self._group and _layout(parameters) == self._layout

    def begin(self, weight: Tensor | int) -> None:
        """Start a step. The sum of the ranks' weights travels during the forward pass."""
        self._weight, self._sent = weight, list[Callable[[], None]]()
        if self._buckets:
            flat = self._buckets[0].flat
            self._total = flat.new_zeros(1, dtype=torch.promote_types(flat.dtype, torch.float32))
            self._await_total = self._group.start_all_reduce(self._total.fill_(weight))

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Surround a step's last backward pass. The first time, it is only watched."""
        seen, expected = Counter[Tensor](), self._expected
        missing = [len(bucket.parameters) for bucket in self._buckets]
        numbers = {p: n for n, bucket in enumerate(self._buckets) for p in bucket.parameters}

        def arrived(parameter: Tensor) -> None:
            seen[parameter] += 1
            if numbers[parameter] < len(self._sent):
                raise CoarsefineError(
                    "A backward pass has added to a gradient more often than in earlier steps, "
                    "after it was sent to the other ranks. Give checkpoint use_reentrant=False."
                )
            if expected is not None and seen[parameter] == max(1, expected[parameter]):
                missing[numbers[parameter]] -= 1
            while len(self._sent) < len(missing) and not missing[len(self._sent)]:
                self._send_next()

        with ExitStack() as hooks:
            for parameter in numbers:
                if parameter.requires_grad:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(arrived).remove)
            yield
        self._expected = seen | (expected or Counter())

    def finish(self, loss: Tensor) -> Tensor:
        """Leave the mean gradients in the parameters, and return the mean of the ranks' losses."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        own = [parameter.grad for parameter in self._last]
        gradients, loss = averaged(self._group, self._last, own, loss, self._weight)
        for parameter, gradient in zip(self._last, gradients, strict=True):
            parameter.grad = gradient
        for bucket, wait in zip(self._buckets, self._sent, strict=True):
            wait()
            bucket.hand_back()
        return loss

    def _send_next(self) -> None:
        if not self._sent:
            self._await_total()
            self._share = self._weight / self._total.masked_fill(self._total == 0, 1)[0]
        bucket = self._buckets[len(self._sent)]
        bucket.fill(self._share)
        self._sent.append(self._group.start_all_reduce(bucket.flat))


class _Bucket:
    """One message: some gradients, and for each a number that is positive if any rank has it."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, sizes = parameters, [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        *parts, self._uses = self.flat.split([*sizes, len(sizes)])
        self._places = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]

    @torch.no_grad()
    def fill(self, share: Tensor) -> None:
        self._uses.fill_(1)
        for number, (parameter, place) in enumerate(
            zip(self.parameters, self._places, strict=True)
        ):
            if parameter.grad is None:
                place.zero_()
                self._uses[number].zero_()
            else:
                parameter.grad = torch.mul(parameter.grad, share, out=place)

    def hand_back(self) -> None:
        """Give the other ranks' gradients to the parameters that had none here."""
        if any(parameter.grad is None for parameter in self.parameters):
            uses = self._uses.tolist()
            for parameter, place, count in zip(self.parameters, self._places, uses, strict=True):
                parameter.grad = place if count else None


def _layout(parameters: Sequence[Tensor]) -> list[object]:
    return [(id(parameter), parameter.shape, parameter.stride()) for parameter in parameters]
