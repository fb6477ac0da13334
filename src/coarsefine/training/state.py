"""The objects that a run consists of. Their states together are its checkpoint."""

from dataclasses import asdict, dataclass, field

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


@dataclass
class TrainingState:
    problem: Problem
    executor: Executor
    evaluator: Evaluator
    lr_schedule: LRSchedule
    controller: StageController
    clock: Clock
    log: Log
    untrained: State = field(init=False)
    """The model as it was given, if a later stage restarts from it."""
    pair: list[State] = field(default_factory=list)
    """The coarse and the dense model of a pair, until they are fused."""
    selection: Selection = field(default_factory=Selection)

    def __post_init__(self) -> None:
        self.untrained = untrained_state(self.executor.replica, self.controller.plan)

    def state_dict(self) -> State:
        return {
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
        self.untrained, self.pair = state["untrained"], state["aside"]
        self.clock.restore(state["seconds"], state["phases"])
        self.log.events = state["events"]
        self.selection, self.log.stop_requested = Selection(**state["selection"]), state["stop"]
