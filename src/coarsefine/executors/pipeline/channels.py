"""The connection between two pipeline stages. Sending and receiving never wait for a device."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from coarsefine.data.entry import Entry
from coarsefine.executors.pipeline.messages import BufferFormat, Command, Contents, Number
from coarsefine.runtime.devices import recorded_event
from coarsefine.runtime.distributed import ProcessGroup, reporting_lost_rank
from coarsefine.surgery.cuts import Cut

TAG = 1


class Channel(Protocol):
    """One end of the connection. What is sent arrives in order."""

    def send(
        self,
        form: BufferFormat,
        command: Command,
        numbers: Sequence[Number] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None: ...

    def expect(self, form: BufferFormat) -> None:
        """Make room for the next buffer. Each call is matched by one of `receive`."""

    def receive(self) -> Contents: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class LocalChannel:
    """A channel within one process, whose stages take turns. Tensors stay on their device."""

    outbox: deque[Contents]
    inbox: deque[Contents]

    @classmethod
    def pair(cls) -> tuple["LocalChannel", "LocalChannel"]:
        down, up = deque[Contents](), deque[Contents]()
        return cls(down, up), cls(up, down)

    def send(
        self,
        form: BufferFormat,
        command: Command,
        numbers: Sequence[Number] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        self.outbox.append(Contents(command, list(numbers), form.copies(tensors)))

    def expect(self, form: BufferFormat) -> None:
        pass

    def receive(self) -> Contents:
        return self.inbox.popleft()

    def flush(self) -> None:
        pass


class RemoteChannel:
    """A channel to another rank. Sending returns at once, unless `depth` buffers are under way.

    Buffers lie in main memory. With an accelerator, a thread sends each once it has been filled.
    """

    def __init__(self, group: ProcessGroup, peer: int, depth: int, device: torch.device) -> None:
        self._address: dict[str, Any] = {"group": group.handle, "tag": TAG}
        self._rank, self._depth, self._device = group.members[peer], depth, device
        self._who = f"rank {self._rank}, which has layer stage {peer + 1} of {group.size}"
        self._sender = None if device.type == "cpu" else ThreadPoolExecutor(1)
        self._sent: deque[tuple[Any, Tensor]] = deque()
        self._expected: deque[tuple[Any, BufferFormat, Tensor]] = deque()

    def send(
        self,
        form: BufferFormat,
        command: Command,
        numbers: Sequence[Number] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        buffer = form.pack(self._device, command, numbers, tensors)
        with reporting_lost_rank(self._who):
            if self._sender is None:
                work: Any = dist.isend(buffer, self._rank, **self._address)
            else:
                work = self._sender.submit(self._send_after, recorded_event(self._device), buffer)
            self._sent.append((work, buffer))
            if len(self._sent) > self._depth:
                self._finish_oldest()

    def expect(self, form: BufferFormat) -> None:
        buffer = form.empty(self._device)
        with reporting_lost_rank(self._who):
            self._expected.append((dist.irecv(buffer, self._rank, **self._address), form, buffer))

    def receive(self) -> Contents:
        work, form, buffer = self._expected.popleft()
        with reporting_lost_rank(self._who):
            work.wait()
        return form.unpack(buffer)

    def flush(self) -> None:
        with reporting_lost_rank(self._who):
            while self._sent:
                self._finish_oldest()

    def _send_after(self, event: Any, buffer: Tensor) -> Any:
        event.synchronize()
        return dist.isend(buffer, self._rank, **self._address)

    def _finish_oldest(self) -> None:
        work, _ = self._sent[0]
        (work.result() if isinstance(work, Future) else work).wait()
        self._sent.popleft()


class Link(NamedTuple):
    """A cut, as one of the two pipeline stages beside it sees it."""

    cut: Cut
    shape: tuple[int, ...]
    """Of one sample's activations as they are sent."""
    entries: tuple[Entry, ...]
    channel: Channel
    forward: BufferFormat
    backward: BufferFormat
