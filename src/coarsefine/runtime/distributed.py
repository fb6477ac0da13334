"""The processes of a job, and what they tell each other. One process is a team of one."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from coarsefine.errors import CoarsefineError, describe

T = TypeVar("T")
PATIENCE = timedelta(hours=12)
"""A rank may wait this long, as for another to decode the data. A rank that dies closes its
connections, which is noticed at once."""
PASSING_TAG, PASSING_CELLS = 2, 2**26


class LostRankError(CoarsefineError):
    """Another rank has ended, so there is no point in telling it anything more."""


@dataclass(frozen=True)
class ProcessGroup:
    """Every member must make the same calls in the same order. The first member leads."""

    members: tuple[int, ...] = (0,)
    """Their ranks in the whole job."""
    rank: int = 0
    """This process's place among them."""
    handle: Any = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> slice:
        """This member's part of `count` things. Parts differ by at most one, the first largest."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def broadcast_numbers(self, *values: float) -> list[float]:
        """The leader's numbers. They travel between hosts, so no accelerator has to wait."""
        if self.size == 1:
            return list(values)
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        with reporting_lost_rank():
            dist.broadcast(numbers, self.members[0], self.handle)
        return numbers.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `value` of the member `source`."""
        box = [value if self.rank == source else None]
        if self.size > 1:
            with reporting_lost_rank():
                dist.broadcast_object_list(box, self.members[source], self.handle)
        return box[0]  # type: ignore[return-value]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with reporting_lost_rank():
                dist.all_gather_object(values, value, self.handle)
        return values

    def gather(self, value: T) -> list[T]:
        """Like `all_gather`, but only the leader is given the others' values."""
        values = [value] * (self.size if self.is_leader else 0)
        if self.size > 1:
            with reporting_lost_rank():
                dist.gather_object(value, values or None, self.members[0], self.handle)
        return values

    def scatter(self, values: Sequence[Any] = ()) -> Any:
        """This member's own of the leader's `values`."""
        box = [None]
        with reporting_lost_rank():
            dist.scatter_object_list(box, list(values) or None, self.members[0], self.handle)
        return box[0]

    def pass_on(self, tensor: Tensor, source: int, target: int) -> Tensor:
        """Fills the target's `tensor` from the source's. No other member takes part."""
        move, peer = (dist.send, target) if self.rank == source else (dist.recv, source)
        with reporting_lost_rank():
            for chunk in tensor.view(-1).split(PASSING_CELLS):
                move(chunk, self.members[peer], self.handle, PASSING_TAG)
        return tensor

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """The result of `work`, which the leader alone does. If it is refused, all raise."""
        if self.size == 1:
            return work()
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = work()
            except CoarsefineError as error:
                outcome = error
        if isinstance(outcome := self.broadcast(outcome), CoarsefineError):
            raise outcome
        return outcome

    def check_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.all_gather(facts)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other.get(name)):
                raise CoarsefineError(
                    f"Rank {rank} has the {name} {other.get(name)}, but rank 0 has {first[name]}. "
                    "Give every rank the same model, data and settings: each takes its own part."
                )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces `tensor` with its sum over the members."""
        if self.size > 1:
            with reporting_lost_rank():
                dist.all_reduce(tensor, group=self.handle)
        return tensor


SINGLE_PROCESS = ProcessGroup()


def launched() -> bool:
    """Whether a launcher such as torchrun started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "RANK" in os.environ


def world() -> ProcessGroup:
    """All ranks. It joins the job on first use, unless the user's script already has."""
    if not dist.is_available() or not (dist.is_initialized() or launched()):
        return SINGLE_PROCESS
    if not dist.is_initialized():
        try:
            dist.init_process_group("gloo")
        except (RuntimeError, ValueError) as error:
            raise CoarsefineError(
                f"Cannot join the other ranks: {describe(error)}. Start the job with torchrun, and "
                "name the network between its machines in GLOO_SOCKET_IFNAME."
            ) from error
        atexit.register(_leave)
    return subgroup([range(dist.get_world_size())])


def subgroup(parts: Sequence[Sequence[int]]) -> ProcessGroup:
    """This process's team, when the whole job divides into `parts`. All ranks must call it."""
    teams = [_group(tuple(part), dist.group.WORLD) for part in parts]
    return next(group for group in teams if group is not None)


def machine(group: ProcessGroup) -> ProcessGroup:
    """Those ranks of the whole job that can map this process's memory."""
    if group.size == 1:
        return group
    homes = group.all_gather(_home())
    return subgroup([[r for r, at in enumerate(homes) if at == h] for h in dict.fromkeys(homes)])


@cache
def _group(members: tuple[int, ...], job: object) -> ProcessGroup | None:
    group = None
    if len(members) > 1:
        cuda = torch.cuda.is_available() and dist.is_nccl_available()
        with reporting_lost_rank():
            group = dist.new_group(members, PATIENCE, "cpu:gloo,cuda:nccl" if cuda else "gloo")
    rank = dist.get_rank()
    return ProcessGroup(members, members.index(rank), group) if rank in members else None


def _home() -> object:
    """Ranks open each other's files through /proc. Without it, each has a cache of its own."""
    try:
        processes = Path("/proc/self/ns/pid").readlink()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return dist.get_rank()
    return socket.gethostname(), boot, str(processes), os.environ.get("GROUP_RANK")


def _leave() -> None:
    _group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def reporting_lost_rank(who: str = "another") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            f"Rank {dist.get_rank()} lost contact with {who} ({describe(error)}). The launcher's "
            "log names the rank that ended. Resume the run to go on from its checkpoint."
        ) from error
