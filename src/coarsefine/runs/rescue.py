"""What a run that has failed may change when it is resumed, so that its error's remedy works."""

from collections.abc import Collection, Mapping
from typing import Any

from coarsefine.errors import warn
from coarsefine.training.recovery import LR_CUT
from coarsefine.training.state import TrainingState

DATA = "training data", "validation data"


def allowed_changes(
    failures: Collection[str], stored: Mapping[str, Any], identity: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the new values in a run's identity that answer the events which ended the run."""
    names = []
    if "diverged" in failures and identity["lr"] < stored["lr"]:
        names.append("lr")
    if "damaged" in failures:
        names += [name for name in DATA if _shape_in(identity[name]) == _shape_in(stored[name])]
    return {name: identity[name] for name in names if identity[name] != stored[name]}


def apply_changes(
    state: TrainingState, stored: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Make a state that has just been loaded suit the `changes`, and say what they are."""
    position = state.controller.position
    if "lr" in changes:
        # The default schedule follows the new peak. A scheduler has stored its own rates.
        position.lr_scale *= LR_CUT**position.recoveries
        position.recoveries = 0
        if state.problem.config.scheduler is not None:
            position.lr_scale *= changes["lr"] / stored["lr"]
    step = state.controller.total_steps
    for name, value in changes.items():
        text = f"The run goes on with the {name} {value}, in place of {stored[name]}."
        state.log.emit("decision", seconds=state.clock.read(), step=step, text=text)
        if name in DATA and state.problem.group.is_leader:
            warn(text)


def _shape_in(data_identity: str) -> str:
    return data_identity.partition(" samples of ")[2].partition(" (")[0]
