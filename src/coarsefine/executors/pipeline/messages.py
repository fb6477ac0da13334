"""What neighbouring pipeline stages send each other: for each batch, one buffer each way.

Buffers have a fixed size, so that each can be awaited before it is sent and travel while both
stages compute. They lie in CPU memory.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from coarsefine.data.batch import Batch, Entry
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.runtime.distributed import ProcessGroup, reporting_lost_rank
from coarsefine.surgery.cuts import Cut

ALIGNMENT, TAG = 64, 1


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

    def empty(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device="cpu")

    def pack(
        self, command: Command, numbers: Sequence[float] = (), tensors: Sequence[Tensor] = ()
    ) -> Tensor:
        head, *slots = self._views(buffer := self.empty())
        count = len(tensors[0]) if tensors else 0
        head.zero_().numpy()[: 2 + len(numbers)] = [command, count, *numbers]
        for slot, tensor in zip(slots, tensors, strict=False):
            if tensor.shape != slot[:count].shape:
                raise CoarsefineError(
                    f"A batch gave a tensor of {format_shape(tensor.shape)} where the first gave "
                    f"{format_shape(slot.shape)}. Layer-parallel training needs batches of one "
                    "shape, of which only the last may be shorter. Check the loader and augment."
                )
            slot[:count].copy_(tensor.detach())
        return buffer

    def unpack(self, buffer: Tensor) -> tuple[Command, list[float], list[Tensor]]:
        head, *slots = self._views(buffer)
        command, count, *numbers = head.tolist()
        # Views of one buffer would share a version counter, and a loss may change its targets.
        return Command(int(command)), numbers, [slot[: int(count)].data for slot in slots]

    def _views(self, buffer: Tensor) -> list[Tensor]:
        return [f.view(buffer[at:]) for f, at in zip(self._specs, self._starts, strict=False)]


class Channel(Protocol):
    """One end of the connection between two pipeline stages. Buffers arrive in order."""

    def send(self, buffer: Tensor) -> None: ...

    def expect(self, expected: BufferFormat) -> None:
        """Make room for the next buffer. Each call is matched by one of `receive`."""

    def receive(self) -> Tensor: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class LocalChannel:
    """A channel within one process, whose stages take turns."""

    outbox: deque[Tensor]
    inbox: deque[Tensor]

    @classmethod
    def pair(cls) -> tuple["LocalChannel", "LocalChannel"]:
        down, up = deque[Tensor](), deque[Tensor]()
        return cls(down, up), cls(up, down)

    def send(self, buffer: Tensor) -> None:
        self.outbox.append(buffer)

    def expect(self, expected: BufferFormat) -> None:
        pass

    def receive(self) -> Tensor:
        return self.inbox.popleft()

    def flush(self) -> None:
        pass


class RemoteChannel:
    """A channel to another rank. Sending returns at once, unless `depth` buffers are under way."""

    def __init__(self, group: ProcessGroup, peer: int, depth: int) -> None:
        self._address: dict[str, Any] = {"group": group.handle, "tag": TAG}
        self._rank, self._depth = group.members[peer], depth
        self._who = f"rank {self._rank}, which has layer stage {peer + 1} of {group.size}"
        self._sent: deque[tuple[Any, Tensor]] = deque()
        self._expected: deque[tuple[Any, Tensor]] = deque()

    def send(self, buffer: Tensor) -> None:
        with reporting_lost_rank(self._who):
            self._sent.append((dist.isend(buffer, self._rank, **self._address), buffer))
            if len(self._sent) > self._depth:
                self._sent.popleft()[0].wait()

    def expect(self, expected: BufferFormat) -> None:
        buffer = expected.empty()
        with reporting_lost_rank(self._who):
            self._expected.append((dist.irecv(buffer, self._rank, **self._address), buffer))

    def receive(self) -> Tensor:
        work, buffer = self._expected.popleft()
        with reporting_lost_rank(self._who):
            work.wait()
        return buffer

    def flush(self) -> None:
        with reporting_lost_rank(self._who):
            while self._sent:
                self._sent.popleft()[0].wait()


class Link(NamedTuple):
    """A cut, as one of the two pipeline stages beside it sees it."""

    cut: Cut
    shape: tuple[int, ...]
    """Of one sample's activations as they are sent."""
    entries: tuple[Entry, ...]
    channel: Channel
    forward: BufferFormat
    backward: BufferFormat
