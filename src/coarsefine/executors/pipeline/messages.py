"""What neighbouring pipeline stages send each other: for each batch, one buffer each way.

Buffers have a fixed size, so that each can be awaited before it is sent and travel while both
stages compute.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.runtime.devices import host_buffer

ALIGNMENT = 64
Number = float | Tensor
"""A tensor where it is on an accelerator, since reading it would make the host wait."""


class Command(IntEnum):
    TRAIN = 0
    DRAIN = 1
    """Finish the backward passes of all batches under way."""
    WEIGHTS = 2
    """Drain, and send the first rank the weights."""
    STATE = 3
    """Drain, and send it all that a checkpoint needs."""
    END = 4
    """Drain, apply every waiting gradient, and send it the weights and the optimizer's state."""


class Message(NamedTuple):
    """A batch on its way forward."""

    batch: Batch
    """Its inputs are the activations at the last cut."""
    rows: Tensor
    """The samples' numbers, where something is stored for each."""
    seed: int
    scheduled_values: list[float]
    """The learning rates and momenta with which this batch's gradient is to be applied."""


class Contents(NamedTuple):
    command: Command
    numbers: list[Number]
    tensors: list[Tensor]


def as_number(value: Tensor) -> Number:
    return value.item() if value.is_cpu else value.detach()


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, slot: Tensor) -> Tensor:
        values = slot[: self.size].view(self.dtype)
        if not self.channels_last or len(self.shape) not in (4, 5):
            return values.view(self.shape)
        return values.view(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)


class BufferFormat:
    """A buffer with some numbers, and then one tensor for each spec, of up to its length."""

    def __init__(self, numbers: int, *specs: TensorSpec) -> None:
        self._specs = TensorSpec((2 + numbers,), torch.float64), *specs
        self._sizes = [math.ceil(spec.size / ALIGNMENT) * ALIGNMENT for spec in self._specs]
        self._starts = [0, *accumulate(self._sizes)]
        self.size = self._starts[-1]

    def empty(self, device: torch.device) -> Tensor:
        """Return a buffer in main memory, for a rank that computes on `device`."""
        return host_buffer(self.size, torch.uint8, device)

    def pack(
        self,
        device: torch.device,
        command: Command,
        numbers: Sequence[Number],
        tensors: Sequence[Tensor],
    ) -> Tensor:
        """Return a buffer, which is whole once `device` has done what it has been given."""
        head, *slots = self._views(buffer := self.empty(device))
        count = len(tensors[0]) if tensors else 0
        plain = [0.0 if isinstance(number, Tensor) else number for number in numbers]
        head.zero_().numpy()[: 2 + len(numbers)] = [command, count, *plain]
        for place, number in enumerate(numbers, 2):
            if isinstance(number, Tensor):
                head[place].copy_(number, non_blocking=True)
        for slot, tensor in zip(slots, tensors, strict=False):
            _fill(slot, tensor, count)
        return buffer

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return `tensors` as they would be unpacked, but each on its own device."""
        return [
            _fill(
                spec.view(tensor.new_empty(spec.size, dtype=torch.uint8)), tensor, len(tensors[0])
            )
            for spec, tensor in zip(self._specs[1:], tensors, strict=False)
        ]

    def unpack(self, buffer: Tensor) -> Contents:
        head, *slots = self._views(buffer)
        command, count, *numbers = head.tolist()
        # Views of one buffer would share a version counter, and a loss may change its targets.
        return Contents(Command(int(command)), numbers, [slot[: int(count)].data for slot in slots])

    def _views(self, buffer: Tensor) -> list[Tensor]:
        return [f.view(buffer[at:]) for f, at in zip(self._specs, self._starts, strict=False)]


def _fill(slot: Tensor, tensor: Tensor, count: int) -> Tensor:
    if tensor.shape != slot[:count].shape:
        raise CoarsefineError(
            f"A batch gave a tensor of {format_shape(tensor.shape)} where the first gave "
            f"{format_shape(slot.shape)}. Layer-parallel training needs batches of one "
            "shape, of which only the last may be shorter. Check the loader and augment."
        )
    place, tensor = slot[:count], tensor.detach()
    if place.device != tensor.device:  # Only a copy between equal layouts goes on without the host.
        tensor = torch.empty_like(place, device=tensor.device).copy_(tensor)
    return place.copy_(tensor, non_blocking=True).data
