"""A coarse and a dense model that are to be fused: trained in turn, or at once by two groups."""

from typing import TYPE_CHECKING

from coarsefine.errors import DivergedError
from coarsefine.runtime import distributed
from coarsefine.training.handover import State, copied

if TYPE_CHECKING:
    from coarsefine.training.trainer import Loop


def group_sizes(efforts: tuple[float, float], count: int) -> tuple[int, int]:
    """The division of `count` ranks under which the later of two stages ends soonest."""
    first = min(range(1, count), key=lambda n: max(efforts[0] / n, efforts[1] / (count - n)))
    return first, count - first


class Pair:
    """Both models' states wait in `loop.aside`, so a checkpoint resumes on any ranks."""

    def __init__(self, loop: "Loop") -> None:
        self._loop, self._world = loop, loop.problem.group
        self._stints = loop.pace.position.current
        self._stages = [loop.pace.plan[stint.stage] for stint in self._stints]
        self._member = 0
        self._sent = len(loop.log.events)

    def run(self) -> None:
        loop = self._loop
        if not loop.aside:
            with loop.clock.phase("handover"):
                self._fork()
        coarse, dense = (stage.effort for stage in self._stages)
        unfinished = not any(stint.ended for stint in self._stints)
        # A group could not reach the samples that a loader's sampler has given to the other.
        divisible = self._world.size > 1 and loop.problem.train.replicas == 1
        if divisible and coarse and dense and unfinished:
            self._run_at_once(group_sizes((coarse, dense), self._world.size)[0])
        else:
            for self._member in (0, 1):
                self._train(self._world)
        with loop.clock.phase("handover"):
            self._load(0)
            loop.handovers.fuse(loop.aside[1]["executor"], self._stages[1])
            loop.aside = []

    def _fork(self) -> None:
        loop = self._loop
        start = self._state()
        for stage in self._stages:
            loop.executor.load_state_dict(copied(start["executor"]))
            loop.handovers.enter(stage)
            loop.aside.append(self._state())

    def _train(self, group: distributed.ProcessGroup) -> None:
        loop, stint = self._loop, self._stints[self._member]
        if not stint.ended:
            with loop.clock.phase("handover"):
                self._load(self._member)
            loop.train(stint, group, self._pause)
            with loop.clock.phase("handover"):
                loop.aside[self._member] = self._state()

    def _run_at_once(self, first: int) -> None:
        loop, world = self._loop, self._world
        self._leaders, self._member = (0, first), int(world.rank >= first)
        group = distributed.subgroup([world.members[:first], world.members[first:]])
        loop.pace.together = True
        try:
            self._train(group)
        except DivergedError as error:
            if not loop.pace.together:
                raise
            self._meet(error)
        self._meet()
        while not all(stint.ended for stint in self._stints):
            loop.save()
            self._meet()

    def _pause(self) -> None:
        loop = self._loop
        loop.check_weights()
        with loop.clock.phase("checkpoints"):
            loop.aside[self._member] = self._state()
        if loop.pace.together:
            self._meet()
        loop.save()

    def _meet(self, failure: DivergedError | None = None) -> None:
        """The groups tell each other where they are. One that has ended waits for the other."""
        loop, mine = self._loop, self._member
        news = failure, self._stints[mine], loop.aside[mine], loop.log.events[self._sent :]
        failures = []
        with loop.clock.phase("waiting"):
            for member, leader in enumerate(self._leaders):
                failed, stint, state, events = self._world.broadcast(news, leader)
                failures += [failed] if failed else []
                if member != mine:
                    self._stints[member], loop.aside[member] = stint, state
                    for event in events if self._world.is_leader else []:
                        loop.log.emit(event.pop("event"), **event)
        self._sent = len(loop.log.events)
        if failures:
            loop.pace.together = False
            raise failures[0]

    def _state(self) -> State:
        loop = self._loop
        return copied(
            {"executor": loop.executor.state_dict(), "schedule": loop.schedule.state_dict()}
        )

    def _load(self, member: int) -> None:
        state = copied(self._loop.aside[member])
        self._loop.executor.load_state_dict(state["executor"])
        self._loop.schedule.load_state_dict(state["schedule"])
