"""Process groups and their collective calls. A single process is a group of one."""

import atexit
import json
import math
import os
import socket
import sys
import time  # noqa: TID251 (It only sleeps.)
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError, DamagedSampleError, describe
from coarsefine.runtime.torch_compat import (
    abort_nccl,
    abort_process_groups,
    job_store,
    nccl_backend,
    set_nccl_timeout,
)

T = TypeVar("T")
HOST_TIMEOUT = timedelta(hours=12)
"""A rank may wait this long on the CPU, as for another to decode the data. A rank that fails closes
its connections, which is noticed at once."""
NCCL_TIMEOUT = timedelta(minutes=10)
"""A GPU that waits for a failed rank may notice nothing, so its process is ended after this."""
TRANSFER_TAG, TRANSFER_VALUES = 2, 2**26
UNUSED_TAG = 999
GRACE_POLLS, POLL_SECONDS = 200, 0.01


class LostRankError(CoarsefineError):
    """Another rank has ended, so there is no point in telling it anything more."""


@dataclass(frozen=True)
class ProcessGroup:
    """Ranks that must make the same calls in the same order. The first is the leader."""

    members: tuple[int, ...] = (0,)
    """Their ranks in the whole job."""
    rank: int = 0
    """This process's place among them."""
    handle: Any = None
    """torch's own group, if there is more than one member."""

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> slice:
        """Return this rank's part of `count` things. Parts differ in size by at most one."""
        return slice(
            self.largest_shard(count * self.rank), self.largest_shard(count * (self.rank + 1))
        )

    def largest_shard(self, count: int) -> int:
        """Return the size of the first rank's part of `count` things."""
        return math.ceil(count / self.size)

    def broadcast_numbers(self, *values: float) -> list[float]:
        """Return the leader's numbers. They are sent from CPU memory, so no GPU has to wait."""
        if self.size == 1:
            return list(values)
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        with reporting_lost_rank():
            dist.broadcast(numbers, self.members[0], self.handle)
        return numbers.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the `value` of the rank `source`."""
        box = [value if self.rank == source else None]
        if self.size > 1:
            with reporting_lost_rank():
                dist.broadcast_object_list(box, self.members[source], self.handle)
        return box[0]  # type: ignore[return-value]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            with reporting_lost_rank():
                dist.all_gather_object(values, value, self.handle)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on the leader, and nothing on the others."""
        values = [value] * (self.size if self.is_leader else 0)
        if self.size > 1:
            with reporting_lost_rank():
                dist.gather_object(value, values or None, self.members[0], self.handle)
        return values

    def scatter(self, values: Sequence[Any] = ()) -> Any:
        """Return this rank's entry of the leader's `values`."""
        box = [None]
        with reporting_lost_rank():
            dist.scatter_object_list(box, list(values) or None, self.members[0], self.handle)
        return box[0]

    def transfer(self, tensor: Tensor, source: int, target: int) -> Tensor:
        """Fill the target's `tensor` from the source's. No other member takes part."""
        move, peer = (dist.send, target) if self.rank == source else (dist.recv, source)
        with reporting_lost_rank():
            for chunk in tensor.view(-1).split(TRANSFER_VALUES):
                move(chunk, self.members[peer], self.handle, TRANSFER_TAG)
        return tensor

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader alone. All ranks get its result, or its `CoarsefineError`."""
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
        """Raise on all ranks if their `facts` differ."""
        first, *others = self.all_gather(facts)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other.get(name)):
                raise CoarsefineError(
                    f"Rank {rank} has the {name} {other.get(name)}, but rank 0 has {first[name]}. "
                    "Give every rank the same model, data and settings: each takes its own part."
                )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the members."""
        if self.size > 1:
            with reporting_lost_rank():
                dist.all_reduce(tensor, group=self.handle)
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        """Begin an `all_reduce`. Call the result before `tensor` is used again."""
        with reporting_lost_rank():
            work = dist.all_reduce(tensor, group=self.handle, async_op=True)

        def finish() -> None:
            with reporting_lost_rank():
                work.wait()

        return finish

    def meet(self) -> None:
        """Wait on the CPU for all members, so that no GPU has to outwait `NCCL_TIMEOUT`."""
        self.all_reduce(torch.zeros(1, device="cpu"))


SINGLE_PROCESS = ProcessGroup()
_groups: dict[tuple[tuple[int, ...], object], ProcessGroup | None] = {}
_failures, _is_watching = 0, False


class Mesh(NamedTuple):
    """This rank's row and column, among ranks that are laid out as copies of a pipeline."""

    stages: ProcessGroup = SINGLE_PROCESS
    """The ranks that divide one copy of the model among them."""
    copies: ProcessGroup = SINGLE_PROCESS
    """The ranks that have the same pipeline stage, and divide each batch among them."""


def pipeline_mesh(group: ProcessGroup, stages: int) -> Mesh:
    """Divide the whole job into pipelines of neighbouring ranks. All ranks must call it."""
    if stages == group.size:
        return Mesh(group)
    shape, names = (group.size // stages, stages), ("copies", "stages")
    keys = {name: ((*shape, names.index(name)), "mesh") for name in names}
    if keys["copies"] not in _groups:
        with reporting_lost_rank():
            backends: Any = dict.fromkeys(names, _backend())
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names, backend_override=backends)
        for name, key in keys.items():
            handle = mesh.get_group(name)
            handle.set_timeout(HOST_TIMEOUT)
            _limit_nccl(handle)
            members = tuple(dist.get_process_group_ranks(handle))
            _groups[key] = ProcessGroup(members, mesh.get_local_rank(name), handle)
    return Mesh(**{name: _groups[key] or SINGLE_PROCESS for name, key in keys.items()})


def launched() -> bool:
    """Return whether a launcher such as torchrun started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "RANK" in os.environ


def world() -> ProcessGroup:
    """Return the group of all ranks. It joins the job, unless the user's script already has."""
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


def process_group(tuning: Tuning) -> ProcessGroup:
    """Return the ranks that train one model together."""
    return world() if tuning.data_parallel else SINGLE_PROCESS


def subgroup(parts: Sequence[Sequence[int]]) -> ProcessGroup:
    """Divide the job into `parts`, and return this rank's group. All ranks must call it."""
    groups = [_group(tuple(part), dist.group.WORLD) for part in parts]
    return next(group for group in groups if group is not None)


def machine_group(group: ProcessGroup) -> ProcessGroup:
    """Return the group of the ranks that can map this process's memory."""
    if group.size == 1:
        return group
    machines = group.all_gather(_machine_id())
    return subgroup(
        [
            [rank for rank, own in enumerate(machines) if own == one]
            for one in dict.fromkeys(machines)
        ]
    )


@contextmanager
def failing_together(tuning: Tuning | None) -> Iterator[None]:
    """Make an error on one rank an error on all, even if that rank's program carries on.

    The rank leaves its reason in the job's store and hangs up. The next call connects anew.
    """
    global _failures, _is_watching
    group = process_group(tuning if isinstance(tuning, Tuning) else Tuning())
    if group.size == 1 or _is_watching:
        yield
        return
    _is_watching = True
    try:
        yield
    except BaseException as error:
        with suppress(RuntimeError):  # The store may have ended with its rank.
            _announce(error, group)
        _abort_nccl()
        for own in filter(None, _groups.values()):
            _hang_up(own)
        _groups.clear()
        _failures += 1
        raise
    finally:
        _is_watching = False


def _announce(error: BaseException, group: ProcessGroup) -> None:
    """Store the first reason. Wait a little for the others, who may be about to raise it too."""
    store, key = job_store(), f"coarsefine/failure {_failures}"
    reason = str(error) if isinstance(error, CoarsefineError) else f"{describe(error)}."
    is_damage = isinstance(error, DamagedSampleError)
    store.compare_set(key, "", json.dumps([f"Rank {group.rank} failed: {reason}", is_damage]))
    store.add(f"{key}/count", 1)
    for _ in range(GRACE_POLLS):
        if isinstance(error, LostRankError) or store.add(f"{key}/count", 0) == group.size:
            return
        time.sleep(POLL_SECONDS)


def _hang_up(group: ProcessGroup) -> None:
    """Close a group's connections. Gloo does that when a wait times out."""
    for peer in group.members:
        if peer != dist.get_rank():
            with suppress(RuntimeError):
                waiting = dist.irecv(torch.zeros(1, device="cpu"), peer, group.handle, UNUSED_TAG)
                assert waiting is not None
                waiting.wait(timedelta(milliseconds=1))


def _abort_nccl() -> None:
    """Free this rank's GPU from collectives that another rank will never join."""
    handles = [group.handle for group in _groups.values() if group and group.size > 1]
    with suppress(RuntimeError):  # The error that led here is the one to report.
        abort_nccl([backend for backend in map(nccl_backend, handles) if backend is not None])


def _limit_nccl(handle: Any) -> None:
    if (backend := nccl_backend(handle)) is not None:
        set_nccl_timeout(backend, NCCL_TIMEOUT)


def _group(members: tuple[int, ...], job: object) -> ProcessGroup | None:
    if (members, job) not in _groups:
        _groups[members, job] = _new_group(members)
    return _groups[members, job]


def _new_group(members: tuple[int, ...]) -> ProcessGroup | None:
    group, rank = None, dist.get_rank()
    if len(members) > 1:
        with reporting_lost_rank():
            group = dist.new_group(members, HOST_TIMEOUT, _backend())
        if rank in members:
            _limit_nccl(group)
    return ProcessGroup(members, members.index(rank), group) if rank in members else None


def _backend() -> str:
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_nccl else "gloo"


def _machine_id() -> object:
    """Return a value that is equal on ranks that can open each other's files through /proc."""
    try:
        processes = Path("/proc/self/ns/pid").readlink()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return dist.get_rank()
    return socket.gethostname(), boot, str(processes), os.environ.get("GROUP_RANK")


def _leave() -> None:
    """Under NCCL an orderly end waits for the other ranks, so a rank that has failed aborts."""
    _groups.clear()
    if not dist.is_initialized():
        return
    has_failed = _failures > 0 or hasattr(
        sys, "last_value"
    )  # Python sets it for an uncaught error.
    if has_failed and "nccl" in _backend():
        abort_process_groups()
    else:
        dist.destroy_process_group()


@contextmanager
def reporting_lost_rank(who: str = "another") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _abort_nccl()  # Or moving the model off the GPU would wait for them.
        with suppress(RuntimeError):
            if job_store().check([key := f"coarsefine/failure {_failures}"]):
                reason, is_damage = json.loads(job_store().get(key))
                raise (DamagedSampleError if is_damage else LostRankError)(reason) from error
        raise LostRankError(
            f"Rank {dist.get_rank()} lost contact with {who} ({describe(error)}). The launcher's "
            "log names the rank that ended. Resume the run to go on from its checkpoint."
        ) from error
