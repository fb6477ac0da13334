"""A coarse and a dense model that are to be fused: trained in turn, or at once by two groups."""

from collections.abc import Callable

from coarsefine.errors import DivergedError
from coarsefine.runtime.distributed import ProcessGroup, subgroup
from coarsefine.surgery.state import State, cpu_copy
from coarsefine.training.checkpointer import Checkpointer
from coarsefine.training.handover import fuse, hand_over
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState

COARSE, DENSE = 0, 1
TrainStage = Callable[[StageState, ProcessGroup, Callable[[], None]], None]
"""The trainer's loop over one stage. Its last argument writes a checkpoint."""


def group_sizes(efforts: tuple[float, float], count: int) -> tuple[int, int]:
    """Return the division of `count` ranks under which the later of two stages ends soonest."""
    first = min(range(1, count), key=lambda n: max(efforts[0] / n, efforts[1] / (count - n)))
    return first, count - first


class FusionPair:
    """Both models wait in `TrainingState.pair`, so a checkpoint resumes on any number of ranks."""

    def __init__(
        self, state: TrainingState, checkpointer: Checkpointer, train_stage: TrainStage
    ) -> None:
        self._state, self._checkpointer, self._train_stage = state, checkpointer, train_stage
        self._world, self._clock, self._controller = (
            state.problem.group,
            state.clock,
            state.controller,
        )
        self._progress = state.controller.position.current
        self._stages = [state.controller.plan[progress.stage] for progress in self._progress]
        self._model = COARSE
        """The one that this rank is training."""
        self._events_sent = len(state.log.events)

    def run(self) -> None:
        """Train both models, and leave the fused one in the executor."""
        state = self._state
        if not state.pair:
            with self._clock.phase("handover"):
                self._fork()
        coarse, dense = (stage.effort for stage in self._stages)
        neither_ended = not any(progress.ended for progress in self._progress)
        # A group could not reach the samples that a loader's sampler has given to the other.
        divisible = self._world.size > 1 and state.problem.train.replicas == 1
        if divisible and coarse and dense and neither_ended:
            self._train_at_once(group_sizes((coarse, dense), self._world.size)[COARSE])
        else:
            for model in (COARSE, DENSE):
                self._train(model, self._world)
        with self._clock.phase("handover"):
            self._load(state.pair[COARSE])
            fuse(state.executor.replica, state.pair[DENSE]["executor"], self._stages[DENSE])
            state.pair = []

    def _fork(self) -> None:
        state, start = self._state, self._snapshot()
        for stage in self._stages:
            state.executor.load_state_dict(cpu_copy(start["executor"]))
            hand_over(state.executor.replica, stage, state.untrained)
            state.pair.append(self._snapshot())

    def _train(self, model: int, group: ProcessGroup) -> None:
        self._model = model
        if self._progress[model].ended:
            return
        with self._clock.phase("handover"):
            self._load(self._state.pair[model])
        self._train_stage(self._progress[model], group, self._save)
        with self._clock.phase("handover"):
            self._state.pair[model] = self._snapshot()

    def _train_at_once(self, coarse_ranks: int) -> None:
        members = self._world.members
        self._leaders = 0, coarse_ranks
        group = subgroup([members[:coarse_ranks], members[coarse_ranks:]])
        self._controller.concurrent = True
        try:
            self._train(COARSE if self._world.rank < coarse_ranks else DENSE, group)
        except DivergedError as error:
            if not self._controller.concurrent:  # Both groups have heard of it.
                raise
            self._exchange(error)
        self._exchange()
        while not all(progress.ended for progress in self._progress):
            self._checkpointer.write()
            self._exchange()

    def _save(self) -> None:
        self._checkpointer.check_finite()
        with self._clock.phase("checkpoints"):
            self._state.pair[self._model] = self._snapshot()
        if self._controller.concurrent:
            self._exchange()
        self._checkpointer.write()

    def _exchange(self, failure: DivergedError | None = None) -> None:
        """Swap progress, weights and events with the other group, once it has come here too."""
        pair, log, own = self._state.pair, self._state.log, self._model
        message = failure, self._progress[own], pair[own], log.events[self._events_sent :]
        failures = []
        with self._clock.phase("waiting"):
            for model, leader in enumerate(self._leaders):
                failed, progress, snapshot, events = self._world.broadcast(message, leader)
                if failed:
                    failures.append(failed)
                if model != own:
                    self._progress[model], pair[model] = progress, snapshot
                    if self._world.is_leader:
                        for event in events:
                            log.emit(event.pop("event"), **event)
        self._events_sent = len(log.events)
        if failures:
            self._controller.concurrent = False
            raise failures[0]

    def _snapshot(self) -> State:
        executor, lr_schedule = self._state.executor, self._state.lr_schedule
        return cpu_copy({"executor": executor.state_dict(), "schedule": lr_schedule.state_dict()})

    def _load(self, snapshot: State) -> None:
        copy = cpu_copy(snapshot)
        self._state.executor.load_state_dict(copy["executor"])
        self._state.lr_schedule.load_state_dict(copy["schedule"])
