"""After a divergence: back to the last checkpoint, with a lower learning rate."""

from typing import Any

from coarsefine.errors import DivergedError, warn
from coarsefine.surgery.state import State, cpu_copy
from coarsefine.training.checkpointer import CheckpointStore
from coarsefine.training.state import TrainingState
from coarsefine.training.trainer import Trainer

MOST_RECOVERIES, LR_CUT = 3, 4


class InMemoryStore:
    """The last checkpoint of a run that has no folder."""

    path = None

    def save(self, state: State) -> None:
        self._state, self._events = cpu_copy(state | {"events": []}), list(state["events"])

    def load(self) -> State:
        return cpu_copy(self._state) | {"events": list(self._events)}


def train_with_recovery(
    state: TrainingState, store: CheckpointStore | None, recovers: bool
) -> dict[str, Any]:
    """Train to the end, and return the trainer's summary. All ranks call it together."""
    stores_variables = any(
        s.pipeline and s.pipeline.stores_variables for s in state.controller.plan
    )
    if store is None and recovers and not stores_variables:  # Those may not fit in memory.
        store = InMemoryStore()
    trainer = Trainer(state, store)
    trainer.checkpointer.write()
    notes: list[str] = []
    while True:
        try:
            summary = trainer.run()
            break
        except DivergedError as error:
            position, now = state.controller.position, state.clock.broadcast(state.problem.group)
            has_tries = recovers and position.recoveries < MOST_RECOVERIES
            if store is None or not has_tries or state.controller.is_out_of_time(now):
                message = f"{error} {_advice(position.recoveries, store)}"
                trainer.monitor.emit("diverged", message=message)
                raise DivergedError(message) from None
            _go_back(state, state.problem.group.run_on_leader(store.load), now)
            trainer = Trainer(state, store)
            trainer.checkpointer.wait_for_next()
            text = (
                f"{error} Going back to step {state.controller.total_steps}, with "
                f"1/{1 / state.controller.position.lr_scale:.0f} of the learning rate."
            )
            trainer.monitor.emit("decision", text=text)
            notes.append(text)
    for text in notes if state.problem.group.is_leader else ():
        warn(text)
    return summary


def _go_back(state: TrainingState, checkpoint: State, now: float) -> None:
    """Take up a checkpoint. The time that was lost still counts."""
    failed, phases = state.controller.position, dict(state.clock.phases)
    state.load_state_dict(checkpoint | {"seconds": now, "phases": phases})
    state.log.record_again()
    position = state.controller.position
    position.recoveries, position.lr_scale = failed.recoveries + 1, failed.lr_scale / LR_CUT
    state.controller.fit_into_time_left(now)


def _advice(recoveries: int, store: CheckpointStore | None) -> str:
    tried = f"1/{LR_CUT**recoveries} of the learning rate did not help. " if recoveries else ""
    if store is None or store.path is None:
        return f"{tried}Lower lr, or scale the inputs and targets."
    return (
        f"{tried}Lower lr and resume, from the last good checkpoint in {store.path}. Or scale the "
        "inputs and targets, and start a new run."
    )
