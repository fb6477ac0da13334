"""The objects that a run consists of. Their states together are its checkpoint."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from coarsefine.executors.base import Executor
from coarsefine.optim.schedule import LRSchedule
from coarsefine.runtime.clock import Clock
from coarsefine.surgery.state import State
from coarsefine.tasks.problem import Problem
from coarsefine.training.evaluation import Evaluator
from coarsefine.training.events import Log
from coarsefine.training.handover import untrained_state
from coarsefine.training.selection import Selection
from coarsefine.training.stages import Position, StageController


class Learner(NamedTuple):
    """What takes a stage's steps: for the model, or for its refiner."""

    executor: Executor
    lr_schedule: LRSchedule


@dataclass
class TrainingState:
    problem: Problem
    executor: Executor
    evaluator: Evaluator
    lr_schedule: LRSchedule
    controller: StageController
    clock: Clock
    log: Log
    refiner: Learner | None = None
    untrained: State = field(init=False)
    """The model as it was given, if a later stage restarts from it."""
    pair: list[State] = field(default_factory=list)
    """The coarse and the dense model of a pair, until they are fused."""
    selection: Selection = field(default_factory=Selection)

    def __post_init__(self) -> None:
        self.untrained = untrained_state(self.executor.replica, self.controller.plan)

    @property
    def learner(self) -> Learner:
        """That of the current stage."""
        if self.refiner is not None and self.controller.refines:
            return self.refiner
        return Learner(self.executor, self.lr_schedule)

    def state_dict(self) -> State:
        return {
            "refiner": self.refiner and [part.state_dict() for part in self.refiner],
            "course": self.controller.schedule.to_dict(),
            "position": asdict(self.controller.position),
            "executor": self.executor.state_dict(),
            "schedule": self.lr_schedule.state_dict(),
            "untrained": self.untrained,
            "aside": self.pair,
            "selection": vars(self.selection),
            "stop": self.log.stop_requested,
            "seconds": self.clock.read(),
            "phases": dict(self.clock.phases),
            "events": self.log.events,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore everything but the schedule, from which the controller has been made."""
        self.controller.position = Position.from_dict(state["position"])
        self.executor.load_state_dict(state["executor"])
        self.lr_schedule.load_state_dict(state["schedule"])
        if self.refiner is not None:
            self.refiner.executor.load_state_dict(state["refiner"][0])
            self.refiner.lr_schedule.load_state_dict(state["refiner"][1])
        self.untrained, self.pair = state["untrained"], state["aside"]
        self.clock.restore(state["seconds"], state["phases"])
        self.log.events = state["events"]
        self.selection, self.log.stop_requested = Selection(**state["selection"]), state["stop"]
