"""What neighbouring parts tell each other: one buffer down and one back up for each batch.

Buffers have a fixed size, so that each can be awaited before it is sent and travel while both
parts compute. They lie in the host's memory.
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

from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.runtime.distributed import ProcessGroup, reporting_lost_rank

ALIGNMENT, TAG = 64, 1


class Command(IntEnum):
    TRAIN = 0
    DRAIN = 1
    """Finish the backward passes of all batches under way."""
    WEIGHTS = 2
    STATE = 3
    """Drain, and send the first rank the weights, or all that a checkpoint needs."""
    END = 4


class Parcel(NamedTuple):
    """A batch on its way down."""

    values: Tensor
    targets: Tensor
    rows: Tensor
    """The samples' numbers, where something is stored for each."""
    seed: int
    settings: list[float]
    """The optimizer's scheduled settings for this batch's gradient."""


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, room: Tensor) -> Tensor:
        values = room[: self.size].view(self.dtype)
        if not self.channels_last or len(self.shape) not in (4, 5):
            return values.view(self.shape)
        return values.view(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)


class Form:
    """A buffer with some numbers, and then one tensor for each field, of up to its length."""

    def __init__(self, numbers: int, *fields: Field) -> None:
        self._fields = Field((2 + numbers,), torch.float64), *fields
        self._sizes = [-(-field.size // ALIGNMENT) * ALIGNMENT for field in self._fields]
        self._starts = [0, *accumulate(self._sizes)]
        self.size = self._starts[-1]

    def blank(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device="cpu")

    def pack(
        self, command: Command, numbers: Sequence[float] = (), tensors: Sequence[Tensor] = ()
    ) -> Tensor:
        head, *rooms = self._views(buffer := self.blank())
        count = len(tensors[0]) if tensors else 0
        head.zero_().numpy()[: 2 + len(numbers)] = [command, count, *numbers]
        for room, tensor in zip(rooms, tensors, strict=False):
            if tensor.shape != room[:count].shape:
                raise CoarsefineError(
                    f"A batch gave a tensor of {format_shape(tensor.shape)} where the first gave "
                    f"{format_shape(room.shape)}. Layer-parallel training needs batches of one "
                    "shape, of which only the last may be shorter. Check the loader and augment."
                )
            room[:count].copy_(tensor.detach())
        return buffer

    def unpack(self, buffer: Tensor) -> tuple[Command, list[float], list[Tensor]]:
        head, *rooms = self._views(buffer)
        command, count, *numbers = head.tolist()
        # Views of one buffer would share a version counter, and a loss may change its targets.
        return Command(int(command)), numbers, [room[: int(count)].data for room in rooms]

    def _views(self, buffer: Tensor) -> list[Tensor]:
        return [f.view(buffer[at:]) for f, at in zip(self._fields, self._starts, strict=False)]


class Line(Protocol):
    """One end of the connection between two parts. Buffers arrive in the order of sending."""

    def send(self, buffer: Tensor) -> None: ...

    def expect(self, form: Form) -> None:
        """Make room for the next buffer. Each call is matched by one of `receive`."""

    def receive(self) -> Tensor: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class Local:
    """A line within one process, whose parts take turns."""

    outbox: deque[Tensor]
    inbox: deque[Tensor]

    @classmethod
    def pair(cls) -> tuple["Local", "Local"]:
        down, up = deque[Tensor](), deque[Tensor]()
        return cls(down, up), cls(up, down)

    def send(self, buffer: Tensor) -> None:
        self.outbox.append(buffer)

    def expect(self, form: Form) -> None:
        pass

    def receive(self) -> Tensor:
        return self.inbox.popleft()

    def flush(self) -> None:
        pass


class Remote:
    """A line to another rank. Sending returns at once, unless `depth` buffers are under way."""

    def __init__(self, pipeline_group: ProcessGroup, peer: int, depth: int) -> None:
        self._address: dict[str, Any] = {"group": pipeline_group.handle, "tag": TAG}
        self._rank, self._depth = pipeline_group.members[peer], depth
        self._who = f"rank {self._rank}, which has layer stage {peer + 1} of {pipeline_group.size}"
        self._sent: deque[tuple[Any, Tensor]] = deque()
        self._expected: deque[tuple[Any, Tensor]] = deque()

    def send(self, buffer: Tensor) -> None:
        with reporting_lost_rank(self._who):
            self._sent.append((dist.isend(buffer, self._rank, **self._address), buffer))
            if len(self._sent) > self._depth:
                self._sent.popleft()[0].wait()

    def expect(self, form: Form) -> None:
        buffer = form.blank()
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
