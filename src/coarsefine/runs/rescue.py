"""What a run that has failed may change when it is resumed, so that its error's remedy works."""

from collections.abc import Mapping
from typing import Any

from coarsefine.errors import warn
from coarsefine.training.state import TrainingState

DATA = "training data", "validation data"


def allowed_changes(
    failure: str | None, stored: Mapping[str, Any], identity: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the new values in a run's identity that answer the event which ended the run."""
    if failure == "diverged" and identity["lr"] < stored["lr"]:
        return {"lr": identity["lr"]}
    if failure == "damaged":
        changed = (name for name in DATA if identity[name] != stored[name])
        return {n: identity[n] for n in changed if _shape_in(identity[n]) == _shape_in(stored[n])}
    return {}


def apply_changes(
    state: TrainingState, stored: Mapping[str, Any], changes: Mapping[str, Any], seeded_split: bool
) -> None:
    """Make a state that has just been loaded suit the `changes`, and say what they are."""
    position = state.controller.position
    if "lr" in changes:
        # The default schedule follows the new peak. A scheduler has stored its own rates.
        has_scheduler = state.problem.config.scheduler is not None
        position.lr_scale = changes["lr"] / stored["lr"] if has_scheduler else 1.0
        position.recoveries = 0
    step = state.controller.total_steps
    for name, value in changes.items():
        text = f"The run goes on with the {name} {value}, in place of {stored[name]}."
        if seeded_split and name in DATA:
            text += " If a sample was removed, the split is new, and the metrics may flatter."
        state.log.emit("decision", seconds=state.clock.read(), step=step, text=text)
        if name in DATA and state.problem.group.is_leader:
            warn(text)


def _shape_in(data_identity: str) -> str:
    return data_identity.partition(" samples of ")[2].partition(" (")[0]
